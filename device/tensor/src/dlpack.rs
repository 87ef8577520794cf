//! Exchanging tensors with other libraries through DLPack, without a copy.
//!
//! Both of its structs are supported: [`ManagedTensorVersioned`], and the older [`ManagedTensor`]
//! that torch_npu uses. An NPU is device type 12 (`kDLExtDev`) with its visible index, as in torch.
//!
//! # Tensors from torch_npu
//!
//! Its export waits for nothing, and says nothing of the format. So before an import:
//!
//! - Check that `torch_npu.get_npu_format(tensor)` is a row-major one, such as ND (2) or NCHW (0).
//!   An internal format, such as FRACTAL_NZ (29), would be read scrambled, with no error. Convert
//!   it with `torch_npu.npu_format_cast(tensor, 2)`.
//! - Call `torch.npu.current_stream().synchronize()`, and again whenever torch has used the tensor
//!   since. torch_npu launches from a thread of its own, so a wait on a stream handle that you kept
//!   misses what that thread still holds. To use the handle, read the stream's `npu_stream` anew
//!   each time, which waits for that thread.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use crate::{DType, Device, DeviceIndex, Error, Result, Tensor};

const CPU: i32 = 1;
const NPU: i32 = 12;
const READ_ONLY: u64 = 1;
const VERSION: [u32; 2] = [1, 1];

/// `DLTensor`, with its nested structs spelled out.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
struct Description {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    element: ElementType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLDataType`: a kind of number, its bits, and its lanes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
struct ElementType(u8, u8, u16);

/// DLPack's `DLManagedTensor`. Cast pointers to and from your own declaration of it.
#[repr(C)]
#[derive(Debug)]
pub struct ManagedTensor {
    tensor: Description,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// DLPack's `DLManagedTensorVersioned`. Cast pointers to and from your own declaration of it.
#[repr(C)]
#[derive(Debug)]
pub struct ManagedTensorVersioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Description,
}

fn element_type(dtype: DType) -> ElementType {
    let kind = match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Complex32 | DType::Complex64 | DType::Complex128 => 5,
        DType::Bool => 6,
        DType::F8E4M3Fn => 10,
        DType::F8E4M3Fnuz => 11,
        DType::F8E5M2 => 12,
        DType::F8E5M2Fnuz => 13,
        DType::F8E8M0Fnu => 14,
        DType::F4E2M1FnX2 => return ElementType(17, 4, 2),
    };
    ElementType(kind, dtype.size() as u8 * 8, 1)
}

fn row_major_strides(shape: &[usize]) -> Vec<i64> {
    (1..=shape.len()).map(|inner| shape[inner..].iter().product::<usize>() as i64).collect()
}

/// What an exported struct's `context` points to.
struct Exported {
    _tensor: Tensor,
    _dimensions: [Vec<i64>; 2],
}

/// Calls an imported struct's deleter when dropped.
struct Imported<T>(NonNull<T>, Option<unsafe extern "C" fn(*mut T)>);

// SAFETY: whoever imports a tensor promises that its deleter may run on any thread.
unsafe impl<T> Send for Imported<T> {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl<T> Sync for Imported<T> {}

impl<T> Drop for Imported<T> {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: we own the struct, and this is its last use.
            unsafe { deleter(self.0.as_ptr()) }
        }
    }
}

impl Tensor {
    /// Hands the tensor over, once queued work is done with it. The receiver calls its deleter.
    ///
    /// It is flagged as read-only unless it is [writable](Self::is_writable).
    pub fn into_dlpack(self) -> Result<NonNull<ManagedTensorVersioned>> {
        unsafe extern "C" fn delete(managed: *mut ManagedTensorVersioned) {
            // SAFETY: both boxes were made for this export, whose deleter is called once.
            drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Exported>()) });
        }
        let (tensor, context, writable) = self.export()?;
        let flags = if writable { 0 } else { READ_ONLY };
        let managed = ManagedTensorVersioned {
            version: VERSION,
            context,
            deleter: Some(delete),
            flags,
            tensor,
        };
        Ok(Box::leak(Box::new(managed)).into())
    }

    /// Like [`into_dlpack`](Self::into_dlpack), in the older struct. That has no read-only flag, so
    /// the tensor must be [writable](Self::is_writable).
    pub fn into_legacy_dlpack(self) -> Result<NonNull<ManagedTensor>> {
        unsafe extern "C" fn delete(managed: *mut ManagedTensor) {
            // SAFETY: both boxes were made for this export, whose deleter is called once.
            drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Exported>()) });
        }
        self.check_writable()?;
        let (tensor, context, _) = self.export()?;
        Ok(Box::leak(Box::new(ManagedTensor { tensor, context, deleter: Some(delete) })).into())
    }

    /// Takes over a contiguous tensor. Its deleter is called even if it is refused.
    /// One from torch_npu needs [two steps](crate::dlpack#tensors-from-torch_npu) first.
    ///
    /// # Safety
    /// `managed` is a valid struct that the caller owns, and its deleter may run on any thread.
    /// Its memory meets the terms of [`from_raw_parts`](Self::from_raw_parts).
    pub unsafe fn from_dlpack(managed: NonNull<ManagedTensorVersioned>) -> Result<Self> {
        let fields = managed.as_ptr();
        // SAFETY: the caller's promise. These fields are the same in every version.
        let ([major, _], owner) =
            unsafe { ((*fields).version, Imported(managed, (*fields).deleter)) };
        if major != VERSION[0] {
            return Err(refusal(format!("DLPack {major}.x is not supported: export it as 1.x")));
        }
        // SAFETY: the caller's promise, and the version has this layout.
        let (flags, tensor) = unsafe { ((*fields).flags, import((*fields).tensor, owner)?) };
        Ok(if flags & READ_ONLY == 0 { tensor } else { tensor.into_read_only() })
    }

    /// Like [`from_dlpack`](Self::from_dlpack), from the older struct.
    ///
    /// # Safety
    /// As for [`from_dlpack`](Self::from_dlpack).
    pub unsafe fn from_legacy_dlpack(managed: NonNull<ManagedTensor>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let ManagedTensor { tensor, deleter, .. } = managed.read();
            import(tensor, Imported(managed, deleter))
        }
    }

    fn export(mut self) -> Result<(Description, *mut c_void, bool)> {
        let data = self.ptr_for_reading()?.cast_mut();
        let writable = self.ptr_for_writing().is_ok();
        let shape: Vec<_> = self.shape().iter().map(|&size| size as i64).collect();
        let strides = row_major_strides(self.shape());
        let (device_type, device_id) =
            self.device().map_or((CPU, 0), |device| (NPU, device.index().0.cast_signed()));
        let description = Description {
            data: if self.is_empty() { ptr::null_mut() } else { data },
            device_type,
            device_id,
            ndim: i32::try_from(shape.len())
                .map_err(|_| refusal("the tensor has too many dimensions"))?,
            element: element_type(self.dtype()),
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        };
        let context = Box::new(Exported { _tensor: self, _dimensions: [shape, strides] });
        Ok((description, Box::into_raw(context).cast(), writable))
    }
}

/// # Safety
/// `tensor` is valid until `owner` is dropped, on the terms of [`Tensor::from_raw_parts`].
unsafe fn import<T: 'static>(tensor: Description, owner: Imported<T>) -> Result<Tensor> {
    let Description { device_type, device_id, element, .. } = tensor;
    let device = match device_type {
        CPU => None,
        NPU => Some(Device::open(DeviceIndex(device_id.cast_unsigned()))?),
        _ => {
            return Err(refusal(format!(
                "device type {device_type} is neither the CPU nor an NPU: copy the tensor to one"
            )));
        }
    };
    let dtype = DType::ALL.iter().copied().find(|&dtype| element_type(dtype) == element);
    let dtype = dtype.ok_or_else(|| {
        refusal(format!("{element:?} is none of torch's dtypes: view it as uint8"))
    })?;
    let bad_shape = || refusal("the shape is missing or negative");
    let rank = usize::try_from(tensor.ndim).map_err(|_| bad_shape())?;
    let array = |array: *const i64| match rank {
        0 => Some(&[][..]),
        // SAFETY: an array that is there has `ndim` entries.
        _ => (!array.is_null()).then(|| unsafe { slice::from_raw_parts(array, rank) }),
    };
    let shape =
        array(tensor.shape).ok_or_else(bad_shape)?.iter().map(|&size| usize::try_from(size));
    let shape = shape.collect::<Result<Vec<_>, _>>().map_err(|_| bad_shape())?;
    if dtype.byte_len(&shape)? > 0
        && let Some(strides) = array(tensor.strides)
    {
        let mut dimensions = shape.iter().zip(strides).zip(row_major_strides(&shape));
        if dimensions.any(|((&size, &stride), expected)| size > 1 && stride != expected) {
            return Err(refusal(format!(
                "strides {strides:?} are not contiguous for shape {shape:?}: call `contiguous()` first"
            )));
        }
    }
    let offset = if tensor.data.is_null() { 0 } else { tensor.byte_offset as usize };
    let data = tensor.data.wrapping_add(offset);
    // SAFETY: the caller's promise.
    unsafe { Tensor::from_raw_parts(data, dtype, &shape, device, owner) }
}

fn refusal(problem: impl Into<String>) -> Error {
    Error::invalid("DLPack", problem)
}
