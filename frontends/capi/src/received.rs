//! What a get returns.

use std::ffi::{CString, c_char};

use yr_transport::Tensors;

use crate::arguments::{answer, create, required};
use crate::status::{Error, RAY_ASCEND_ERROR_UNSUPPORTED, Result, free, ray_ascend_status};
use crate::tensor::ray_ascend_tensor;

/// The named tensors of an object, in the order of the put.
pub struct ray_ascend_tensors(Vec<(CString, ray_ascend_tensor)>);

impl ray_ascend_tensors {
    pub(crate) fn new(tensors: Tensors) -> Result<Self> {
        let entry = |(name, tensor): (String, _)| {
            let name = CString::new(name).map_err(|_| {
                let text = "a tensor's name has a NUL, which C cannot hold: rename it in the put";
                Error::new(RAY_ASCEND_ERROR_UNSUPPORTED, text)
            })?;
            Ok((name, ray_ascend_tensor::new(tensor)?))
        };
        tensors.into_named::<Vec<_>>().into_iter().map(entry).collect::<Result<_>>().map(Self)
    }
}

fn entry(
    tensors: Option<&ray_ascend_tensors>,
    index: usize,
) -> Result<&(CString, ray_ascend_tensor)> {
    let entries = &required("tensors", tensors)?.0;
    entries.get(index).ok_or_else(|| {
        Error::invalid(format!("there is no tensor {index}: the object has {}", entries.len()))
    })
}

/// How many there are.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensors_count(
    tensors: Option<&ray_ascend_tensors>,
    out: Option<&mut usize>,
) -> ray_ascend_status {
    answer(out, || Ok(required("tensors", tensors)?.0.len()))
}

/// The name of one, valid until `tensors` is freed.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensors_name(
    tensors: Option<&ray_ascend_tensors>,
    index: usize,
    out: Option<&mut *const c_char>,
) -> ray_ascend_status {
    answer(out, || Ok(entry(tensors, index)?.0.as_ptr()))
}

/// A new pointer to one, without a copy. It may outlive `tensors`.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensors_at(
    tensors: Option<&ray_ascend_tensors>,
    index: usize,
    out: Option<&mut *mut ray_ascend_tensor>,
) -> ray_ascend_status {
    create(out, || Ok(entry(tensors, index)?.1.clone()))
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_tensors_free(tensors: Option<Box<ray_ascend_tensors>>) {
    free(tensors);
}
