//! Taking a version in steps, for vLLM's workers. What they have found goes between them as JSON.

use std::collections::HashMap;

use pyo3::prelude::*;
use ray_ascend::DType;
use ray_ascend::weights::ReceiveOptions;
use ray_ascend_weights::internals::{self, Found};

use crate::error::{OrRaise, invalid};
use crate::import::Batch;
use crate::layout::Layout;
use crate::store::Client;
use crate::waiting::{on_store, seconds};

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Step(internals::Step);

#[pyclass]
#[derive(Debug)]
pub(crate) struct Intake(internals::Intake);

#[pymethods]
impl Step {
    #[new]
    fn new(layout: &Layout, dtypes: HashMap<String, String>, cast: Option<&str>) -> PyResult<Self> {
        let dtypes = layout.0.tensors().iter().filter_map(|tensor| dtypes.get(tensor.name()));
        let dtypes = dtypes.map(|name| name.parse::<DType>()).collect::<Result<_, _>>();
        let cast = cast.map(str::parse::<DType>).transpose().or_raise()?;
        internals::Step::new(&layout.0, dtypes.or_raise()?, cast).map(Self).or_raise()
    }
}

#[pymethods]
impl Intake {
    #[new]
    fn new(name: String) -> PyResult<Self> {
        internals::Intake::new(name).map(Self).or_raise()
    }

    fn find(
        &self,
        py: Python<'_>,
        client: &Client,
        version: Option<u64>,
        timeout: f64,
    ) -> PyResult<String> {
        let wait = seconds("timeout", timeout)?;
        encode(&on_store(py, || self.0.find(&client.0, version, wait))?)
    }

    fn meet(
        &mut self,
        py: Python<'_>,
        client: &Client,
        rank: usize,
        workers: usize,
        timeout: f64,
    ) -> PyResult<String> {
        let options = ReceiveOptions::new(rank, workers).wait(seconds("timeout", timeout)?);
        encode(&on_store(py, || self.0.meet(&client.0, &options))?)
    }

    /// Gives the version's number, and its fingerprint.
    fn choose(&mut self, found: &str) -> PyResult<(u64, u64)> {
        let found: Found = serde_json::from_str(found).map_err(invalid)?;
        let numbers = (found.version, found.fingerprint);
        self.0.choose(found).map(|()| numbers).or_raise()
    }

    fn checkpoint(
        &mut self,
        py: Python<'_>,
        client: &Client,
    ) -> PyResult<Vec<(String, &'static str, Vec<usize>)>> {
        let tensors = on_store(py, || self.0.checkpoint(&client.0))?.into_iter();
        Ok(tensors.map(|(name, (dtype, shape))| (name, dtype.name(), shape)).collect())
    }

    fn check(&mut self, py: Python<'_>, client: &Client, step: &Step) -> PyResult<()> {
        on_store(py, || self.0.check(&client.0, &step.0))
    }

    fn take(
        &mut self,
        client: &Client,
        step: &Step,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<()> {
        let mut tensors = batch.take();
        on_store(batch.py(), || self.0.take(&client.0, &step.0, &mut tensors))
    }

    fn end(&mut self, py: Python<'_>, refusal: Option<&str>) {
        py.detach(|| self.0.end(refusal));
    }

    /// How many steps have begun to write their tensors.
    fn writes(&self) -> u64 {
        self.0.stats.writes
    }

    fn bytes_read(&self) -> u64 {
        self.0.stats.bytes_read
    }
}

fn encode(found: &Found) -> PyResult<String> {
    serde_json::to_string(found).map_err(invalid)
}
