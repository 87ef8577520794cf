//! Tensors. C has no borrow checker, so each tensor has a lock that every call takes for reading or
//! writing. A call that cannot have the lock is refused, because it may itself be the other holder.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ascend_tensor::Tensor;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::arguments::{
    Extensible, answer, array, array_mut, create, describe, read_numbers, required,
};
use crate::device::{self, ray_ascend_device};
use crate::dtype::{self, ray_ascend_dtype};
use crate::status::{Error, Result, free, guard, ray_ascend_status};

/// Contiguous, row-major elements on the CPU or an NPU. Calls on it wait for its queued work. If
/// two threads' calls on it meet and either writes, one may be refused.
#[derive(Clone)]
pub struct ray_ascend_tensor(Arc<Shared>);

struct Shared {
    tensor: RwLock<Tensor>,
    // The rest never changes, so C may ask for it during another thread's write.
    dtype: ray_ascend_dtype,
    device: ray_ascend_device,
    shape: Box<[i64]>,
    elements: usize,
    bytes: usize,
}

/// What `ray_ascend_tensor_describe` fills in.
#[repr(C)]
pub struct ray_ascend_tensor_info {
    size: usize,
    dtype: ray_ascend_dtype,
    device: ray_ascend_device,
    /// Valid until the tensor is freed.
    shape: *const i64,
    ndim: usize,
    elements: usize,
    bytes: usize,
}

// SAFETY: it is a size, integers and a raw pointer, without padding.
unsafe impl Extensible for ray_ascend_tensor_info {
    const FIRST_SIZE: usize = 48;
}

impl ray_ascend_tensor {
    /// The same for two handles exactly if they share a lock.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn new(tensor: Tensor) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            dtype: dtype::to_number(tensor.dtype())?,
            device: device::to_number(tensor.device()),
            shape: tensor.shape().iter().map(|&length| length as i64).collect(),
            elements: tensor.len(),
            bytes: tensor.byte_len(),
            tensor: RwLock::new(tensor),
        })))
    }
}

/// A `ray_ascend_tensor *` that may be written. It is not a `&mut`, since C may pass it twice.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Target<'a>(pub(crate) Option<&'a ray_ascend_tensor>);

impl<'a> Target<'a> {
    /// # Safety
    /// As for [`array`], and each entry is null or a tensor.
    pub(crate) unsafe fn array(
        name: &str,
        first: *const *mut ray_ascend_tensor,
        length: usize,
    ) -> Result<&'a [Self]> {
        // SAFETY: the caller's promise, and `Self` is laid out as such a pointer.
        unsafe { array(name, first.cast(), length) }
    }

    pub(crate) fn is(self, other: Option<&ray_ascend_tensor>) -> bool {
        self.0.zip(other).is_some_and(|(this, other)| Arc::ptr_eq(&this.0, &other.0))
    }

    pub(crate) fn write(self, name: &str) -> Result<RwLockWriteGuard<'a, Tensor>> {
        required(name, self.0)?.0.tensor.try_write().ok_or_else(|| in_use(name))
    }
}

pub(crate) fn read<'a>(
    name: &str,
    tensor: Option<&'a ray_ascend_tensor>,
) -> Result<RwLockReadGuard<'a, Tensor>> {
    required(name, tensor)?.0.tensor.try_read().ok_or_else(|| in_use(name))
}

pub(crate) fn read_all<'a: 'b, 'b>(
    name: &str,
    tensors: impl IntoIterator<Item = &'b Target<'a>>,
) -> Result<Vec<RwLockReadGuard<'a, Tensor>>> {
    tensors.into_iter().map(|tensor| read(name, tensor.0)).collect()
}

pub(crate) fn write_all<'a: 'b, 'b>(
    name: &str,
    tensors: impl IntoIterator<Item = &'b Target<'a>>,
) -> Result<Vec<RwLockWriteGuard<'a, Tensor>>> {
    let tensors: Vec<_> = tensors.into_iter().map(|one| one.write(name)).collect::<Result<_>>()?;
    // Wrapped tensors can share memory without sharing a lock.
    let filled = tensors.iter().filter(|tensor| !tensor.is_empty());
    let mut spans: Vec<_> = filled
        .map(|tensor| {
            (device::to_number(tensor.device()), tensor.as_ptr().addr(), tensor.byte_len())
        })
        .collect();
    spans.sort_unstable();
    if spans.iter().zip(spans.iter().skip(1)).any(|(a, b)| a.0 == b.0 && a.1 + a.2 > b.1) {
        return Err(Error::invalid(format!("two of `{name}` overlap: give each its own memory")));
    }
    Ok(tensors)
}

fn in_use(name: &str) -> Error {
    Error::invalid(format!(
        "`{name}` is also in use by another argument or thread, and one of them writes it: give \
         each a tensor of its own"
    ))
}

/// Calls C's `release(context)` when dropped.
struct ReleaseOnDrop(Option<unsafe extern "C" fn(*mut c_void)>, *mut c_void);

// SAFETY: the header says that `release` runs on any thread.
unsafe impl Send for ReleaseOnDrop {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for ReleaseOnDrop {}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: C gave us this function for one call with this context.
            unsafe { release(self.1) }
        }
    }
}

/// A tensor of zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_zeros(
    device: ray_ascend_device,
    dtype: ray_ascend_dtype,
    shape: *const i64,
    ndim: usize,
    out: Option<&mut *mut ray_ascend_tensor>,
) -> ray_ascend_status {
    create(out, || {
        let dtype = dtype::from_number(dtype)?;
        // SAFETY: C's promise about arrays.
        let shape = unsafe { read_numbers("shape", shape, ndim) }?;
        ray_ascend_tensor::new(match device::npu_or_cpu(device)? {
            Some(npu) => npu.zeros(dtype, &shape)?,
            None => Tensor::zeros(dtype, &shape)?,
        })
    })
}

/// A tensor over the caller's writable memory on `device`, without a copy.
///
/// `release(context)` is called once, on any thread, when the tensor is freed and no queued work
/// uses the memory, or at once if this call fails. Of this library it may call only
/// `ray_ascend_tensor_free`. If it is NULL, the caller keeps the memory valid for that long.
///
/// After a group has failed, only `release` tells that its work is over. That waits for the group to
/// be freed, and never comes if the device may still use the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_wrap(
    device: ray_ascend_device,
    dtype: ray_ascend_dtype,
    shape: *const i64,
    ndim: usize,
    data: *mut c_void,
    release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    out: Option<&mut *mut ray_ascend_tensor>,
) -> ray_ascend_status {
    let owner = ReleaseOnDrop(release, context);
    create(out, || {
        let dtype = dtype::from_number(dtype)?;
        // SAFETY: C's promise about arrays.
        let shape = unsafe { read_numbers("shape", shape, ndim) }?;
        let device = device::npu_or_cpu(device)?;
        // SAFETY: C promises memory of this size that lasts until `release` is called.
        let tensor = unsafe { Tensor::from_raw_parts(data.cast(), dtype, &shape, device, owner) }?;
        ray_ascend_tensor::new(tensor)
    })
}

/// A tensor's dtype, device and shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_describe(
    tensor: Option<&ray_ascend_tensor>,
    out: *mut ray_ascend_tensor_info,
) -> ray_ascend_status {
    let find = || {
        let Shared { dtype, device, ref shape, elements, bytes, .. } =
            *required("tensor", tensor)?.0;
        let (shape, ndim) = (shape.as_ptr(), shape.len());
        Ok(ray_ascend_tensor_info { size: 0, dtype, device, shape, ndim, elements, bytes })
    };
    // SAFETY: C's promise about sized structs.
    unsafe { describe(out, find) }
}

/// The elements' address on the tensor's device, once queued work has finished writing them.
/// It stays the same until the tensor is freed, and is NULL if there are none.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_data(
    tensor: Option<&ray_ascend_tensor>,
    out: Option<&mut *const c_void>,
) -> ray_ascend_status {
    answer(out, || {
        let tensor = read("tensor", tensor)?;
        Ok(if tensor.is_empty() { ptr::null() } else { tensor.ptr_for_reading()?.cast() })
    })
}

/// The same address for writing, once no queued work uses it. A read-only tensor is refused.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_mutable_data(
    tensor: Target,
    out: Option<&mut *mut c_void>,
) -> ray_ascend_status {
    answer(out, || {
        let mut tensor = tensor.write("tensor")?;
        Ok(if tensor.is_empty() { ptr::null_mut() } else { tensor.ptr_for_writing()?.cast() })
    })
}

/// Copies a tensor on any device to host memory of the same size, which must not overlap it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_read(
    tensor: Option<&ray_ascend_tensor>,
    data: *mut c_void,
    bytes: usize,
) -> ray_ascend_status {
    guard(|| {
        // SAFETY: C promises this much writable memory, which nothing else uses during the call.
        let data = unsafe { array_mut("data", data.cast(), bytes) }?;
        Ok(read("tensor", tensor)?.read_bytes(data)?)
    })
}

/// Overwrites a tensor on any device from host memory of the same size, which must not overlap it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_tensor_write(
    tensor: Target,
    data: *const c_void,
    bytes: usize,
) -> ray_ascend_status {
    guard(|| {
        // SAFETY: C's promise about arrays.
        let data = unsafe { array("data", data.cast(), bytes) }?;
        Ok(tensor.write("tensor")?.write_bytes(data)?)
    })
}

/// Overwrites `output` with `input`, which has the same dtype and shape, between any two devices.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_copy(
    input: Option<&ray_ascend_tensor>,
    output: Target,
) -> ray_ascend_status {
    guard(|| {
        let input = read("input", input)?;
        Ok(output.write("output")?.copy_from(&input)?)
    })
}

/// Frees a tensor without waiting. Work that this library has queued keeps its memory alive.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensor_free(tensor: Option<Box<ray_ascend_tensor>>) {
    free(tensor);
}
