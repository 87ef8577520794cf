//! Publishing and pulling. The Python half makes one call at a time.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ray_ascend::DType;
use ray_ascend::weights::{self, PublishOptions, Publisher, PullOptions, Puller};

use crate::error::OrRaise;
use crate::import::Batch;
use crate::layout::Layout;
use crate::store::Client;
use crate::waiting::{on_store, seconds};

#[pyclass]
#[derive(Debug)]
pub(crate) struct Weights {
    publisher: Publisher,
    puller: Puller,
}

/// The choices of a publish, as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Publishing {
    version: u64,
    rank: usize,
    world_size: usize,
    dtype: Option<String>,
    keep_float32: Vec<String>,
    deltas: bool,
    attempt: Option<u64>,
}

/// The choices of a pull, as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Pulling {
    version: Option<u64>,
    timeout: f64,
    dtype: Option<String>,
}

fn parse(dtype: Option<String>) -> PyResult<Option<DType>> {
    dtype.as_deref().map(str::parse::<DType>).transpose().or_raise()
}

#[pymethods]
impl Weights {
    #[new]
    fn new(name: &str, layout: &Layout) -> Self {
        let publisher = Publisher::new(name, layout.0.clone());
        Self { publisher, puller: Puller::new(name, layout.0.clone()) }
    }

    fn publish(
        &mut self,
        client: &Client,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
        how: Publishing,
    ) -> PyResult<()> {
        let mut options = PublishOptions::new(how.rank, how.world_size);
        options = options.keep_float32(how.keep_float32).deltas(how.deltas);
        options = parse(how.dtype)?.into_iter().fold(options, PublishOptions::cast);
        options = how.attempt.into_iter().fold(options, PublishOptions::attempt);
        let tensors = batch.take();
        let named = names.iter().zip(&tensors);
        on_store(batch.py(), || self.publisher.publish(&client.0, how.version, named, &options))
    }

    fn pull(
        &mut self,
        client: &Client,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
        how: Pulling,
    ) -> PyResult<u64> {
        let mut options = PullOptions::new().wait(seconds("timeout", how.timeout)?);
        options = how.version.into_iter().fold(options, PullOptions::version);
        options = parse(how.dtype)?.into_iter().fold(options, PullOptions::cast);
        let mut tensors = batch.take();
        let named = names.iter().zip(&mut tensors);
        on_store(batch.py(), || self.puller.pull(&client.0, named, &options))
    }

    /// How many pulls have begun to write the tensors.
    fn writes(&self) -> u64 {
        self.puller.stats().writes
    }

    /// Makes the next pull read everything.
    fn forget(&mut self) {
        self.puller.forget();
    }

    fn bytes_read(&self) -> u64 {
        self.puller.stats().bytes_read
    }

    #[staticmethod]
    fn withdraw(py: Python<'_>, client: &Client, name: &str) -> PyResult<()> {
        on_store(py, || weights::withdraw(&client.0, name))
    }
}
