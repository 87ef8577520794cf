//! Pieces and layouts. Their comments are the docstrings that Python's users read.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyType;
use ray_ascend::weights::{self, LocalTensor, ModelConfig};

use crate::error::invalid;

/// A box of a checkpoint's tensor, and where it lies in a local tensor.
///
/// `Piece(name, shape)` is all of that tensor. Each method gives a changed copy.
#[pyclass(frozen, eq, from_py_object, module = "ray_ascend")]
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Piece(weights::Piece);

#[pymethods]
impl Piece {
    #[new]
    fn new(name: String, shape: Vec<usize>) -> Self {
        Self(weights::Piece::of(name, shape))
    }

    /// Takes only `start:stop` along one axis of the checkpoint's tensor.
    fn narrow(&self, axis: usize, start: usize, stop: usize) -> Self {
        Self(self.0.clone().narrow(axis, start..stop))
    }

    /// Takes only `index` along one axis, which the local tensor then need not have. The other axes
    /// keep their numbers.
    fn select(&self, axis: usize, index: usize) -> Self {
        Self(self.0.clone().select(axis, index))
    }

    /// Says where its first element lies in the local tensor.
    fn at(&self, position: Vec<usize>) -> Self {
        Self(self.0.clone().at(position))
    }

    /// For each axis that it keeps, the local axis that it runs along: `[1, 0]` transposes a matrix.
    fn axes(&self, local_axes: Vec<usize>) -> Self {
        Self(self.0.clone().axes(local_axes))
    }

    /// The same piece of a checkpoint's tensor of another name.
    fn renamed(&self, name: String) -> Self {
        Self(self.0.clone().renamed(name))
    }

    /// The same piece under a second name, whose values must be the same.
    fn tied(&self, name: String) -> Self {
        Self(self.0.clone().tied(name))
    }

    fn __repr__(&self) -> String {
        format!("<Piece {}>", self.0)
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        let packed = serde_json::to_string(&this.get().0).map_err(invalid)?;
        Ok((this.get_type().getattr("_unpack")?, (packed,)))
    }

    #[classmethod]
    fn _unpack(_class: &Bound<'_, PyType>, packed: &str) -> PyResult<Self> {
        serde_json::from_str(packed).map(Self).map_err(invalid)
    }
}

type Entry = (String, Vec<usize>, Vec<Piece>);

/// The native half of `ray_ascend.Layout`: these give and take each tensor's name, shape and pieces.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Layout(pub(crate) weights::Layout);

#[pymethods]
impl Layout {
    #[new]
    fn new(entries: Vec<Entry>) -> PyResult<Self> {
        let tensors = entries.into_iter().map(|(name, shape, pieces)| {
            LocalTensor::new(name, shape, pieces.into_iter().map(|piece| piece.0))
        });
        let tensors = tensors.collect::<Result<_, _>>();
        tensors.and_then(weights::Layout::from_tensors).map(Self).map_err(invalid)
    }

    #[staticmethod]
    fn fsdp2(
        shapes: BTreeMap<String, Vec<usize>>,
        rank: usize,
        size: usize,
    ) -> PyResult<Vec<Entry>> {
        weights::Layout::fsdp2(shapes, rank, size).map(entries).map_err(invalid)
    }

    #[staticmethod]
    fn vllm(
        config: &str,
        rank: usize,
        size: usize,
        layers: Option<(usize, usize)>,
    ) -> PyResult<Vec<Entry>> {
        let mut model = ModelConfig::from_json(config).map_err(invalid)?;
        if let Some((start, stop)) = layers {
            model = model.stage(start..stop).map_err(invalid)?;
        }
        model.vllm(rank, size).map(entries).map_err(invalid)
    }
}

fn entries(layout: weights::Layout) -> Vec<Entry> {
    let entry = |tensor: &LocalTensor| {
        let pieces = tensor.pieces().iter().cloned().map(Piece).collect();
        (tensor.name().to_owned(), tensor.shape().to_vec(), pieces)
    };
    layout.tensors().iter().map(entry).collect()
}
