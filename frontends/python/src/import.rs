//! Borrows the memory of Python's tensors.
//!
//! Python has no borrow checker, so nothing here can keep another thread from changing a tensor
//! during a call. As with torch's own operators, the manual forbids that.

use std::ffi::CStr;
use std::{mem, ptr};

use cann::HcclReservation;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyType};
use ray_ascend::tensor::DeviceIndex;
use ray_ascend::{DType, Device, Tensor};

use crate::error::{OrRaise, invalid};
use crate::plain::{self, Plain, TorchReader};

/// Borrowed tensors, for one call.
#[pyclass]
#[derive(Debug, Default)]
pub(crate) struct Batch {
    tensors: Vec<Tensor>,
}

#[pymethods]
impl Batch {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __len__(&self) -> usize {
        self.tensors.len()
    }

    /// Adds the items from its own length on, for as long as they are plain torch tensors on the
    /// CPU. That is the common case, and a loop in Python would take longer than copying them.
    fn add_plain_torch(
        &mut self,
        items: &Bound<'_, PyList>,
        torch: &Bound<'_, PyModule>,
    ) -> PyResult<()> {
        let mut reader = TorchReader::new(torch)?;
        self.add_while(items, |item| reader.plain(item))
    }

    /// The same for numpy's arrays. Those at `inputs` and later must be writable.
    fn add_plain_numpy(
        &mut self,
        items: &Bound<'_, PyList>,
        class: &Bound<'_, PyType>,
        inputs: usize,
    ) -> PyResult<()> {
        let mut index = self.tensors.len();
        self.add_while(items, |item| {
            index += 1;
            if item.get_type().is(class) { plain::numpy(item, index > inputs) } else { Ok(None) }
        })
    }

    /// Adds contiguous memory that `owner` keeps. The package's Python half vouches for it.
    fn add_memory(
        &mut self,
        owner: Py<PyAny>,
        address: usize,
        dtype: &str,
        shape: Vec<usize>,
        npu: Option<u32>,
    ) -> PyResult<()> {
        let (dtype, device) = (dtype.parse::<DType>().or_raise()?, npu.map(open).transpose()?);
        // SAFETY: the caller's promise.
        self.tensors.push(unsafe { borrow(owner, address, dtype, &shape, device) }?);
        Ok(())
    }

    /// Takes over what `__dlpack__` gave. Says whether it is on an NPU.
    fn add_dlpack(&mut self, capsule: &Bound<'_, PyCapsule>) -> PyResult<bool> {
        let take = |name: &CStr, used: &'static CStr| {
            let managed = capsule.pointer_checked(Some(name))?;
            // SAFETY: the capsule is live, and the name lives for good.
            unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
            PyResult::Ok(managed)
        };
        // SAFETY: by DLPack's protocol a capsule of either name holds that struct, whose deleter
        // may run on any thread, and renaming the capsule makes the struct ours.
        let tensor = unsafe {
            match take(c"dltensor_versioned", c"used_dltensor_versioned") {
                Ok(managed) => Tensor::from_dlpack(managed.cast()),
                Err(_) => Tensor::from_legacy_dlpack(take(c"dltensor", c"used_dltensor")?.cast()),
            }
        };
        let tensor = tensor.or_raise()?;
        let is_on_npu = tensor.device().map(|device| open(device.index().0)).transpose()?.is_some();
        self.tensors.push(tensor);
        Ok(is_on_npu)
    }
}

impl Batch {
    fn add_while<'py>(
        &mut self,
        items: &Bound<'py, PyList>,
        mut plain: impl FnMut(&Bound<'py, PyAny>) -> PyResult<Option<Plain>>,
    ) -> PyResult<()> {
        for index in self.tensors.len()..items.len() {
            let item = items.get_item(index)?;
            let Some(Plain { address, dtype, shape }) = plain(&item)? else { break };
            // SAFETY: the tensor's library says that it is contiguous host memory at this address.
            self.tensors.push(unsafe { borrow(item.unbind(), address, dtype, &shape, None) }?);
        }
        Ok(())
    }

    pub(crate) fn take(&mut self) -> Vec<Tensor> {
        mem::take(&mut self.tensors)
    }
}

/// # Safety
/// `owner` keeps a contiguous tensor of this dtype and shape at `address`.
unsafe fn borrow(
    owner: Py<PyAny>,
    address: usize,
    dtype: DType,
    shape: &[usize],
    device: Option<Device>,
) -> PyResult<Tensor> {
    let data = ptr::with_exposed_provenance_mut(address);
    // SAFETY: the caller's promise, and the module's comment.
    unsafe { Tensor::from_raw_parts(data, dtype, shape, device, owner) }.map_err(invalid)
}

/// Opens a device, and keeps the datasystem from calling HCCL on it. torch may have communicators
/// there that we know nothing of, and HCCL takes one call at a time.
pub(crate) fn open(index: u32) -> PyResult<Device> {
    static RESERVED: parking_lot::Mutex<Vec<(u32, HcclReservation)>> =
        parking_lot::Mutex::new(Vec::new());
    let device = Device::open(DeviceIndex(index)).or_raise()?;
    let mut reserved = RESERVED.lock();
    if reserved.iter().all(|(known, _)| *known != index) {
        reserved.push((index, HcclReservation::new(index)));
    }
    Ok(device)
}
