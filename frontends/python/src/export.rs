//! Hands received tensors to torch and numpy, without a copy.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::CStr;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyList, PyTuple};
use ray_ascend::{DType, Tensor, yr};

use crate::error::{OrRaise, invalid};
use crate::import::Batch;

const CAPSULE_NAME: &CStr = c"dltensor";

/// An object's tensors, which are writable and on the CPU. Each can be taken once.
#[pyclass]
#[derive(Debug)]
pub(crate) struct Received {
    #[pyo3(get)]
    names: Py<PyList>,
    #[pyo3(get)]
    metadata: BTreeMap<String, String>,
    tensors: Vec<Option<Tensor>>,
}

impl Received {
    pub(crate) fn new(py: Python<'_>, tensors: yr::Tensors) -> PyResult<Self> {
        let names = PyList::new(py, tensors.iter().map(|(name, _)| name))?.unbind();
        let metadata = tensors.metadata().clone();
        Ok(Self { names, metadata, tensors: tensors.into_vec().into_iter().map(Some).collect() })
    }

    /// Takes these tensors, or all.
    fn take(&mut self, indices: Option<Vec<usize>>) -> impl Iterator<Item = PyResult<Tensor>> {
        let indices = indices.unwrap_or_else(|| (0..self.tensors.len()).collect());
        indices.into_iter().map(|index| present(self.tensors.get_mut(index).and_then(Option::take)))
    }
}

fn present<T>(tensor: Option<T>) -> PyResult<T> {
    tensor.ok_or_else(|| invalid("there is no such tensor, or it has been taken"))
}

#[pymethods]
impl Received {
    /// One tensor's dtype and shape.
    fn layout(&self, index: usize) -> PyResult<(&'static str, Vec<usize>)> {
        let tensor = present(self.tensors.get(index).and_then(Option::as_ref))?;
        Ok((tensor.dtype().name(), tensor.shape().to_vec()))
    }

    /// Copies these tensors into those of the batch.
    fn copy_to(&mut self, indices: Vec<usize>, mut batch: PyRefMut<'_, Batch>) -> PyResult<()> {
        let sources = self.take(Some(indices)).collect::<PyResult<Vec<_>>>()?;
        let mut targets = batch.take();
        let mut pairs = targets.iter_mut().zip(&sources);
        let copy = || pairs.try_for_each(|(target, source)| target.copy_from(source));
        batch.py().detach(copy).or_raise()
    }

    /// Takes these tensors, or all, as torch's.
    fn take_torch<'py>(
        &mut self,
        torch: &Bound<'py, PyModule>,
        indices: Option<Vec<usize>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = torch.py();
        // The public `from_dlpack` only adds checks, which take as long again.
        let from_dlpack = torch.getattr("_C")?.getattr("_from_dlpack")?;
        let convert = |tensor: Tensor| {
            let dtype = tensor.dtype();
            let torch_dtype = || torch.getattr(dtype.name()).map_err(|_| too_new(dtype));
            if tensor.is_empty() {
                let options = PyDict::new(py);
                options.set_item("dtype", torch_dtype()?)?;
                options.set_item("device", "cpu")?;
                return torch.call_method("empty", (tensor.shape(),), Some(&options));
            }
            let Some(bits) = stand_in(dtype) else {
                return from_dlpack.call1((capsule(py, tensor)?,));
            };
            let shape = tensor.shape().to_vec();
            let tensor = tensor.split([(0, bits, shape)]).or_raise()?.pop();
            from_dlpack
                .call1((capsule(py, present(tensor)?)?,))?
                .call_method1("view", (torch_dtype()?,))
        };
        self.take(indices).map(|tensor| tensor.and_then(convert)).collect()
    }

    /// Takes these tensors, or all, as numpy's.
    fn take_numpy<'py>(
        &mut self,
        numpy: &Bound<'py, PyModule>,
        indices: Option<Vec<usize>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (array, as_array) = (numpy.getattr("ndarray")?, numpy.getattr("asarray")?);
        let (mut dtypes, mut arrays) = (BTreeMap::new(), Vec::new());
        let taken = self.take(indices).collect::<PyResult<Vec<_>>>()?;
        for run in taken
            .chunk_by(|a, b| a.allocation_id() == b.allocation_id() && a.as_ptr() <= b.as_ptr())
        {
            let (start, bytes) = (run[0].as_ptr().addr(), as_array.call1((Bytes(run.to_vec()),))?);
            for tensor in run {
                let dtype = match dtypes.entry(tensor.dtype()) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(numpy_dtype(numpy, tensor.dtype())?),
                };
                let shape = PyTuple::new(numpy.py(), tensor.shape())?;
                let offset = tensor.as_ptr().addr() - start;
                arrays.push(array.call1((shape, &*dtype, &bytes, offset))?);
            }
        }
        Ok(arrays)
    }
}

fn numpy_dtype<'py>(numpy: &Bound<'py, PyModule>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
    numpy.call_method1("dtype", (dtype.name(),)).map_err(|_| {
        invalid(format!(
            "a tensor is {dtype}, which numpy lacks. Get it with torch, or import ml_dtypes"
        ))
    })
}

fn too_new(dtype: DType) -> PyErr {
    invalid(format!("this version of torch has no {dtype}. Upgrade it"))
}

/// An integer of the same size, for a dtype that some torch versions' DLPack lacks.
fn stand_in(dtype: DType) -> Option<DType> {
    use DType::*;
    match dtype {
        Bool | I8 | I16 | I32 | I64 | U8 | F16 | BF16 | F32 | F64 | Complex64 | Complex128 => None,
        _ => [U8, I16, I32, I64].into_iter().find(|bits| bits.size() == dtype.size()),
    }
}

fn capsule(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyCapsule>> {
    /// A consumer renames the capsule, and then calls the tensor's deleter itself.
    unsafe extern "C" fn free_unless_used(capsule: *mut ffi::PyObject) {
        // SAFETY: Python passes a live capsule. Under this name it still owns what `capsule` put
        // there, and importing that to drop it calls its deleter.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, CAPSULE_NAME.as_ptr()) == 1
                && let Some(managed) =
                    NonNull::new(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()))
            {
                drop(Tensor::from_legacy_dlpack(managed.cast()));
            }
        }
    }
    let managed = tensor.into_legacy_dlpack().or_raise()?.cast();
    // SAFETY: the pointer is valid until its deleter is called, which may be on any thread.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            managed,
            CAPSULE_NAME,
            Some(free_unless_used),
        )
    }
}

/// Tensors of one allocation in the order of their addresses, which numpy reads as one row of bytes.
/// Nothing on the Rust side reads them again.
#[pyclass(frozen)]
#[derive(Debug)]
struct Bytes(Vec<Tensor>);

#[pymethods]
impl Bytes {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, is_read_only) = (PyDict::new(py), false);
        let start = self.0.first().map_or(0, |first| first.as_ptr().expose_provenance());
        let end = self.0.iter().map(|one| one.as_ptr().addr() + one.byte_len()).max();
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (end.unwrap_or(start) - start,))?;
        interface.set_item("data", (start, is_read_only))?;
        Ok(interface)
    }
}
