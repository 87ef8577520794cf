//! DLPack, in both of its structs.

use std::ptr::NonNull;

use ascend_tensor::Tensor;
use ascend_tensor::dlpack::{ManagedTensor, ManagedTensorVersioned};

use crate::arguments::{answer, create, required};
use crate::status::{Result, guard, ray_ascend_status};
use crate::tensor::{Target, ray_ascend_tensor};

/// A second tensor over the same memory, for an export to own.
fn alias(target: Target) -> Result<Tensor> {
    let keep_alive = required("tensor", target.0)?.clone();
    let mut tensor = target.write("tensor")?;
    let data = tensor.ptr_for_reading()?.cast_mut();
    let is_writable = tensor.ptr_for_writing().is_ok();
    // SAFETY: the clone keeps the memory alive, and it is idle. The alias goes straight to C,
    // which is responsible for ordering its own accesses.
    let alias = unsafe {
        Tensor::from_raw_parts(data, tensor.dtype(), tensor.shape(), tensor.device(), keep_alive)
    }?;
    Ok(if is_writable { alias } else { alias.into_read_only() })
}

/// Imports before looking at `out`, so that the deleter is called whatever fails.
fn import(
    out: Option<&mut *mut ray_ascend_tensor>,
    take: impl FnOnce() -> Result<Tensor>,
) -> ray_ascend_status {
    match out {
        Some(_) => create(out, || ray_ascend_tensor::new(take()?)),
        None => guard(|| take().and(required("out", None))),
    }
}

/// Shares a tensor's memory, once queued work is done with it. The receiver calls the deleter,
/// before or after the tensor is freed. An NPU is `kDLExtDev`, as in torch.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_to_dlpack(
    tensor: Target,
    out: Option<&mut *mut ManagedTensorVersioned>,
) -> ray_ascend_status {
    answer(out, || Ok(alias(tensor)?.into_dlpack()?.as_ptr()))
}

/// The same in DLPack's older struct, which torch_npu uses. A read-only tensor is refused.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_to_legacy_dlpack(
    tensor: Target,
    out: Option<&mut *mut ManagedTensor>,
) -> ray_ascend_status {
    answer(out, || Ok(alias(tensor)?.into_legacy_dlpack()?.as_ptr()))
}

/// Takes over a contiguous tensor. Its deleter is treated as `ray_ascend_tensor_wrap`'s `release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_from_dlpack(
    managed: Option<NonNull<ManagedTensorVersioned>>,
    out: Option<&mut *mut ray_ascend_tensor>,
) -> ray_ascend_status {
    // SAFETY: C hands over a valid struct.
    import(out, || Ok(unsafe { Tensor::from_dlpack(required("managed", managed)?) }?))
}

/// The same from DLPack's older struct.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_from_legacy_dlpack(
    managed: Option<NonNull<ManagedTensor>>,
    out: Option<&mut *mut ray_ascend_tensor>,
) -> ray_ascend_status {
    // SAFETY: C hands over a valid struct.
    import(out, || Ok(unsafe { Tensor::from_legacy_dlpack(required("managed", managed)?) }?))
}
