use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};

use ascend_tensor::{DType, Error, Stream, Tensor};

use crate::{filled, simulated};

#[repr(C)]
#[derive(Debug, PartialEq)]
struct ElementType(u8, u8, u16);

/// `DLManagedTensor` as another library would declare it.
#[repr(C)]
struct Foreign {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: ElementType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    deletions: *const AtomicUsize,
    deleter: unsafe extern "C" fn(*mut Foreign),
}

/// Imports `int16` elements 1 to 6 of a buffer, after `change`, and checks that it is deleted once.
fn import(shape: &[i64], change: impl FnOnce(&mut Foreign)) -> Result<Vec<i16>, Error> {
    unsafe extern "C" fn count(foreign: *mut Foreign) {
        // SAFETY: `import` keeps both alive.
        unsafe { (*(*foreign).deletions).fetch_add(1, Ordering::Relaxed) };
    }
    let (mut data, deletions) = ([0i16, 1, 2, 3, 4, 5, 6], AtomicUsize::new(0));
    let mut foreign = Foreign {
        data: data.as_mut_ptr().cast(),
        device: [1, 0],
        ndim: shape.len() as i32,
        dtype: ElementType(0, 16, 1),
        shape: shape.as_ptr(),
        strides: ptr::null(),
        byte_offset: 2,
        deletions: &deletions,
        deleter: count,
    };
    change(&mut foreign);
    // SAFETY: all that the struct points to outlives the tensor.
    let elements = unsafe { Tensor::from_legacy_dlpack(NonNull::from(&mut foreign).cast()) }
        .and_then(|tensor| tensor.to_vec());
    assert_eq!(deletions.into_inner(), 1);
    elements
}

#[test]
fn contiguous_foreign_tensors_are_taken_and_others_refused() {
    assert_eq!(import(&[2, 3], |_| {}).unwrap(), [1, 2, 3, 4, 5, 6]);
    assert_eq!(import(&[], |foreign| foreign.shape = ptr::null()).unwrap(), [1]);
    let (loose, transposed) = ([3, 99, 1], [1, 2]);
    assert_eq!(import(&[2, 1, 3], |foreign| foreign.strides = loose.as_ptr()).unwrap().len(), 6);
    for (refused, phrase) in [
        (import(&[2, 3], |foreign| foreign.strides = transposed.as_ptr()), "not contiguous"),
        (import(&[-1], |_| {}), "negative"),
        (import(&[6], |foreign| foreign.device = [2, 0]), "device type 2"),
        (import(&[6], |foreign| foreign.dtype = ElementType(0, 16, 4)), "none of torch's dtypes"),
        (import(&[6], |foreign| foreign.data = ptr::null_mut()), "cannot lie at"),
    ] {
        assert!(refused.unwrap_err().to_string().contains(phrase), "{phrase}");
    }
}

#[test]
fn an_export_has_dlpacks_layout() {
    let tensor = Tensor::zeros(DType::BF16, &[2, 3]).unwrap();
    let address = tensor.as_ptr();
    let exported = tensor.into_legacy_dlpack().unwrap().cast::<Foreign>().as_ptr();
    // SAFETY: the struct lives until its deleter is called.
    unsafe {
        let Foreign { data, device, ndim, dtype, shape, strides, deleter, .. } = exported.read();
        assert_eq!(
            (data.cast_const().cast(), device, ndim, dtype),
            (address, [1, 0], 2, ElementType(4, 16, 1))
        );
        assert_eq!([shape, strides].map(|array| array.cast::<[i64; 2]>().read()), [[2, 3], [3, 1]]);
        deleter(exported);
    }
}

#[test]
fn every_dtype_comes_back_and_a_shared_tensor_stays_read_only() {
    for &dtype in DType::ALL {
        let original = Tensor::zeros(dtype, &[2, 1]).unwrap();
        assert!(matches!(original.clone().into_legacy_dlpack(), Err(Error::Shared)));
        // SAFETY: the struct is fresh from an export.
        let back = unsafe { Tensor::from_dlpack(original.clone().into_dlpack().unwrap()) }.unwrap();
        assert_eq!(
            (back.dtype(), back.shape(), back.as_ptr()),
            (dtype, &[2, 1][..], original.as_ptr())
        );
        assert!(!back.is_writable() && !original.is_writable());
        drop(back);
        assert!(original.is_writable());
    }
}

#[test]
fn an_export_waits_for_queued_work() {
    simulated(|device| {
        let (stream, mut tensor) = (Stream::new(device).unwrap(), filled(device, 0));
        stream.copy(&mut tensor, &filled(device, 8)).unwrap();
        // SAFETY: the struct is fresh from an export.
        let back = unsafe { Tensor::from_dlpack(tensor.into_dlpack().unwrap()) }.unwrap();
        assert_eq!(
            (back.device(), back.is_writable(), back.to_bytes().unwrap()),
            (Some(device), true, vec![8; 256])
        );
    });
}
