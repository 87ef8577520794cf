//! Recognizes tensors that are plain, contiguous host memory, with as few questions as possible.

use std::ffi::{c_char, c_int};
use std::slice;

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use ray_ascend::DType;

pub(crate) struct Plain {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

pub(crate) struct TorchReader<'py> {
    classes: [Bound<'py, PyAny>; 2],
    /// Each of torch's dtypes that it has met, with ours if we have one.
    dtypes: Vec<(Bound<'py, PyAny>, Option<DType>)>,
}

impl<'py> TorchReader<'py> {
    pub(crate) fn new(torch: &Bound<'py, PyModule>) -> PyResult<Self> {
        let classes = [torch.getattr("Tensor")?, torch.getattr("nn")?.getattr("Parameter")?];
        Ok(Self { classes, dtypes: Vec::new() })
    }

    pub(crate) fn plain(&mut self, item: &Bound<'py, PyAny>) -> PyResult<Option<Plain>> {
        if !self.classes.iter().any(|class| item.get_type().is(class)) {
            return Ok(None);
        }
        match self.read(item) {
            // A sparse or nested tensor has no address, or no shape.
            Err(error) if error.is_instance_of::<PyException>(item.py()) => Ok(None),
            outcome => outcome,
        }
    }

    fn read(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Plain>> {
        let py = tensor.py();
        let Some(dtype) = self.dtype(tensor.getattr(intern!(py, "dtype"))?)? else {
            return Ok(None);
        };
        let is_complex = matches!(dtype, DType::Complex32 | DType::Complex64 | DType::Complex128);
        let is = |name| tensor.call_method0(name)?.is_truthy();
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let is_plain = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && is(intern!(py, "is_contiguous"))?
            && !is(intern!(py, "is_neg"))?
            && !(is_complex && is(intern!(py, "is_conj"))?)
            && has_memory(tensor, address)?;
        let sizes = tensor.getattr(intern!(py, "shape"))?;
        let sizes = sizes.cast::<PyTuple>()?.iter_borrowed().map(|size| size.extract());
        let shape = sizes.collect::<PyResult<_>>()?;
        Ok(is_plain.then_some(Plain { address, dtype, shape }))
    }

    fn dtype(&mut self, theirs: Bound<'py, PyAny>) -> PyResult<Option<DType>> {
        if let Some((_, ours)) = self.dtypes.iter().find(|(known, _)| known.is(&theirs)) {
            return Ok(*ours);
        }
        let ours = theirs.str()?.to_str()?.parse().ok();
        self.dtypes.push((theirs, ours));
        Ok(ours)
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

/// The start of `PyArrayInterface`, in the C part of numpy's array interface protocol.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    axes: c_int,
    kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const usize,
    strides: *const isize,
    data: *mut u8,
}

/// `array` is of numpy's own class.
pub(crate) fn numpy(array: &Bound<'_, PyAny>, is_written: bool) -> PyResult<Option<Plain>> {
    const CONTIGUOUS_ALIGNED_AND_NOT_SWAPPED: c_int = 0x1 | 0x100 | 0x200;
    const WRITABLE: c_int = 0x400;
    let capsule = array.getattr(intern!(array.py(), "__array_struct__"))?;
    let interface = capsule.cast::<PyCapsule>()?.pointer_checked(None)?;
    // SAFETY: the capsule holds that struct for as long as it lives.
    let interface = unsafe { interface.cast::<ArrayInterface>().as_ref() };
    let shape = match usize::try_from(interface.axes) {
        // SAFETY: it has a size for each axis, and none is negative.
        Ok(axes @ 1..) => unsafe { slice::from_raw_parts(interface.shape, axes) }.to_vec(),
        _ => Vec::new(),
    };
    let needed = CONTIGUOUS_ALIGNED_AND_NOT_SWAPPED | if is_written { WRITABLE } else { 0 };
    let candidates = match interface.kind.to_ne_bytes() {
        [b'b'] => &[DType::Bool][..],
        [b'i'] => &[DType::I8, DType::I16, DType::I32, DType::I64],
        [b'u'] => &[DType::U8, DType::U16, DType::U32, DType::U64],
        [b'f'] => &[DType::F16, DType::F32, DType::F64],
        _ => &[],
    };
    let dtype = candidates.iter().find(|dtype| Ok(dtype.size()) == interface.item_size.try_into());
    let plain = |&dtype| Plain { address: interface.data.expose_provenance(), dtype, shape };
    Ok(dtype.filter(|_| interface.flags & needed == needed).map(plain))
}
