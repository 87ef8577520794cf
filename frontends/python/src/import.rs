//! Borrows the memory of Python's tensors.
//!
//! Python has no borrow checker, so nothing here can keep another thread from changing a tensor
//! during a call. As with torch's own operators, the manual forbids that.

use std::ffi::CStr;
use std::{mem, ptr};

use cann::HcclReservation;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyList, PyTuple};
use pyo3::{ffi, intern};
use ray_ascend::tensor::DeviceIndex;
use ray_ascend::{DType, Device, Tensor};

use crate::error::{OrRaise, invalid};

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
    fn add_plain(
        &mut self,
        items: &Bound<'_, PyList>,
        torch: &Bound<'_, PyModule>,
    ) -> PyResult<()> {
        let py = items.py();
        let class = torch.getattr(intern!(py, "Tensor"))?;
        let parameter = torch.getattr(intern!(py, "nn"))?.getattr(intern!(py, "Parameter"))?;
        let (strided, mut dtypes) = (torch.getattr(intern!(py, "strided"))?, Vec::new());
        // Looked up once, and not through each tensor.
        let method = |name| class.getattr(name);
        let (is_contiguous, is_conj, is_neg, data_ptr) =
            (method("is_contiguous")?, method("is_conj")?, method("is_neg")?, method("data_ptr")?);
        let mut shape = Vec::new();
        for index in self.tensors.len()..items.len() {
            let item = items.get_item(index)?;
            let ask = |method: &Bound<'_, PyAny>| method.call1((&item,))?.is_truthy();
            let is_plain = (item.get_type().is(&class) || item.get_type().is(&parameter))
                && item.getattr(intern!(py, "is_cpu"))?.is_truthy()?
                && item.getattr(intern!(py, "layout"))?.is(&strided)
                && !item.getattr(intern!(py, "is_nested"))?.is_truthy()?
                && ask(&is_contiguous)?
                && !ask(&is_neg)?;
            if !is_plain {
                break;
            }
            let Some(dtype) = known_dtype(&mut dtypes, item.getattr(intern!(py, "dtype"))?)? else {
                break;
            };
            let is_complex =
                matches!(dtype, DType::Complex32 | DType::Complex64 | DType::Complex128);
            let address: usize = data_ptr.call1((&item,))?.extract()?;
            if (is_complex && ask(&is_conj)?) || !has_memory(&item, address)? {
                break;
            }
            shape.clear();
            for size in item.getattr(intern!(py, "shape"))?.cast::<PyTuple>()?.iter_borrowed() {
                shape.push(size.extract()?);
            }
            // SAFETY: torch says that the tensor is contiguous host memory at this address.
            self.tensors.push(unsafe { borrow(item.unbind(), address, dtype, &shape, None) }?);
        }
        Ok(())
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
    pub(crate) fn take(&mut self) -> Vec<Tensor> {
        mem::take(&mut self.tensors)
    }
}

/// False for a tensor whose storage has been freed, as FSDP does. Its address is then its offset.
fn has_memory(tensor: &Bound<'_, PyAny>, address: usize) -> PyResult<bool> {
    const ABOVE_ANY_OFFSET: usize = 1 << 40;
    if address >= ABOVE_ANY_OFFSET {
        return Ok(true);
    }
    let storage = tensor.call_method0(intern!(tensor.py(), "untyped_storage"))?;
    storage.call_method0(intern!(tensor.py(), "data_ptr"))?.is_truthy()
}

/// Our name for one of torch's dtypes, if we have one.
fn known_dtype<'py>(
    seen: &mut Vec<(Bound<'py, PyAny>, Option<DType>)>,
    dtype: Bound<'py, PyAny>,
) -> PyResult<Option<DType>> {
    if let Some((_, ours)) = seen.iter().find(|(theirs, _)| theirs.is(&dtype)) {
        return Ok(*ours);
    }
    let ours = dtype.str()?.to_str()?.parse().ok();
    seen.push((dtype, ours));
    Ok(ours)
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
