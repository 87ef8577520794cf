//! Publishing and pulling, sending and receiving. The Python half makes one call at a time.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ray_ascend::DType;
use ray_ascend::weights::{
    self, PublishOptions, Publisher, PullOptions, Puller, ReceiveOptions, Route, SendOptions,
};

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

/// A rank among those that make a call together, as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Who {
    rank: usize,
    world_size: usize,
    job: Option<String>,
    timeout: f64,
    #[pyo3(default)]
    attempt: Option<u64>,
    #[pyo3(default)]
    team: Option<String>,
    #[pyo3(default)]
    workers: usize,
}

/// The other choices of a publish. They are read apart, so that a bad one can be told to the others.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Publishing {
    version: u64,
    dtype: Option<DType>,
    keep_float32: Vec<String>,
    deltas: bool,
    keep: Option<usize>,
}

/// The same for a pull.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Pulling {
    version: Option<u64>,
    dtype: Option<DType>,
    strict: bool,
}

/// See [`weights::Prefetch`].
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Prefetch(weights::Prefetch);

#[pymethods]
impl Prefetch {
    fn wait(&self, py: Python<'_>) -> PyResult<u64> {
        on_store(py, || self.0.wait())
    }
}

/// The same for a send.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Sending {
    version: u64,
    dtype: Option<DType>,
    avoid: Vec<Route>,
}

#[pymethods]
impl Sending {
    #[new]
    fn new(version: u64, dtype: Option<&str>, avoid: Vec<String>) -> PyResult<Self> {
        let avoid =
            avoid.iter().map(|name| name.parse::<Route>().or_raise()).collect::<PyResult<_>>()?;
        Ok(Self { version, dtype: parse(dtype)?, avoid })
    }
}

#[pymethods]
impl Publishing {
    #[new]
    fn new(
        version: u64,
        dtype: Option<&str>,
        keep_float32: Vec<String>,
        deltas: bool,
        keep: Option<usize>,
    ) -> PyResult<Self> {
        Ok(Self { version, dtype: parse(dtype)?, keep_float32, deltas, keep })
    }
}

#[pymethods]
impl Pulling {
    #[new]
    fn new(version: Option<u64>, dtype: Option<&str>, strict: bool) -> PyResult<Self> {
        Ok(Self { version, dtype: parse(dtype)?, strict })
    }
}

impl Pulling {
    fn options(&self, who: Who) -> PyResult<PullOptions> {
        let mut options = who.pulls()?.strict(self.strict);
        if let Some(version) = self.version {
            options = options.version(version);
        }
        if let Some(dtype) = self.dtype {
            options = options.cast(dtype);
        }
        Ok(options)
    }
}

fn parse(dtype: Option<&str>) -> PyResult<Option<DType>> {
    dtype.map(str::parse::<DType>).transpose().or_raise()
}

impl Who {
    fn publishes(self) -> PyResult<PublishOptions> {
        let mut options = PublishOptions::new(self.rank, self.world_size);
        if let Some(attempt) = self.attempt {
            options = options.attempt(attempt);
        }
        if let Some(job) = self.job {
            options = options.job(job);
        }
        Ok(options.wait(seconds("timeout", self.timeout)?))
    }

    fn sends(self) -> PyResult<SendOptions> {
        let mut options = SendOptions::new(self.rank, self.world_size, self.workers);
        if let Some(job) = self.job {
            options = options.job(job);
        }
        Ok(options.wait(seconds("timeout", self.timeout)?))
    }

    fn receives(self) -> PyResult<ReceiveOptions> {
        Ok(ReceiveOptions::new(self.rank, self.world_size).wait(seconds("timeout", self.timeout)?))
    }

    fn pulls(self) -> PyResult<PullOptions> {
        let mut options = PullOptions::new();
        if let Some(team) = self.team {
            options = options.team(team, self.rank, self.world_size);
        }
        if let Some(job) = self.job {
            options = options.job(job);
        }
        Ok(options.wait(seconds("timeout", self.timeout)?))
    }
}

#[pymethods]
impl Weights {
    #[new]
    fn new(name: &str, layout: &Layout) -> Self {
        let publisher = Publisher::new(name, layout.0.clone());
        Self { publisher, puller: Puller::new(name, layout.0.clone()) }
    }

    fn set_layout(&mut self, layout: &Layout) {
        self.publisher.set_layout(layout.0.clone());
        self.puller.set_layout(layout.0.clone());
    }

    fn publish(
        &mut self,
        client: &Client,
        who: Who,
        call: &Publishing,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<()> {
        let mut options = who.publishes()?.keep_float32(&call.keep_float32).deltas(call.deltas);
        if let Some(versions) = call.keep {
            options = options.keep(versions);
        }
        if let Some(dtype) = call.dtype {
            options = options.cast(dtype);
        }
        let tensors = batch.take();
        let named = names.iter().zip(&tensors);
        on_store(batch.py(), || self.publisher.publish(&client.0, call.version, named, &options))
    }

    fn refuse_publish(
        &mut self,
        py: Python<'_>,
        client: &Client,
        who: Who,
        version: Option<u64>,
        why: &str,
    ) -> PyResult<()> {
        let options = who.publishes()?;
        py.detach(|| self.publisher.refuse(&client.0, version, why, &options));
        Ok(())
    }

    fn pull(
        &mut self,
        client: &Client,
        who: Who,
        call: &Pulling,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<u64> {
        let (options, mut tensors) = (call.options(who)?, batch.take());
        let named = names.iter().zip(&mut tensors);
        on_store(batch.py(), || self.puller.pull(&client.0, named, &options))
    }

    fn prefetch(
        &mut self,
        client: &Client,
        who: Who,
        call: &Pulling,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<Prefetch> {
        let (options, tensors) = (call.options(who)?, batch.take());
        self.puller
            .prefetch(&client.0, names.iter().zip(&tensors), &options)
            .map(Prefetch)
            .or_raise()
    }

    fn prefetch_as_before(
        &mut self,
        client: &Client,
        who: Who,
        call: &Pulling,
    ) -> PyResult<Option<Prefetch>> {
        Ok(self.puller.prefetch_as_before(&client.0, &call.options(who)?).or_raise()?.map(Prefetch))
    }

    fn not_taken(&self, py: Python<'_>, client: &Client) -> PyResult<Vec<String>> {
        on_store(py, || self.puller.not_taken(&client.0))
    }

    /// How many those are, and the first few, if that takes no request.
    fn some_not_taken(&self) -> Option<(usize, Vec<&str>)> {
        let names = self.puller.not_taken_if_known()?;
        Some((names.len(), names.iter().take(5).map(String::as_str).collect()))
    }

    #[staticmethod]
    fn newest(py: Python<'_>, client: &Client, name: &str) -> PyResult<Option<u64>> {
        on_store(py, || weights::newest(&client.0, name))
    }

    #[staticmethod]
    fn published(
        py: Python<'_>,
        client: &Client,
        name: &str,
        who: Who,
        call: &Pulling,
    ) -> PyResult<Vec<(String, &'static str, Vec<usize>)>> {
        let options = call.options(who)?;
        let found = on_store(py, || weights::Published::find(&client.0, name, &options))?;
        Ok(found
            .tensors()
            .map(|(name, dtype, shape)| (name.to_owned(), dtype.name(), shape.to_vec()))
            .collect())
    }

    #[staticmethod]
    fn names_like(names: Vec<PyBackedStr>, sought: Vec<PyBackedStr>) -> Vec<String> {
        ray_ascend_weights::internals::names_like(&names, &sought)
    }

    fn refuse_pull(
        &mut self,
        py: Python<'_>,
        client: &Client,
        who: Who,
        why: &str,
    ) -> PyResult<()> {
        let options = who.pulls()?;
        py.detach(|| self.puller.refuse(&client.0, why, &options));
        Ok(())
    }

    fn send(
        &mut self,
        client: &Client,
        who: Who,
        call: &Sending,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<()> {
        let mut options = call.avoid.iter().copied().fold(who.sends()?, SendOptions::avoid);
        if let Some(dtype) = call.dtype {
            options = options.cast(dtype);
        }
        let tensors = batch.take();
        let named = names.iter().zip(&tensors);
        on_store(batch.py(), || self.publisher.send(&client.0, call.version, named, &options))
    }

    fn refuse_send(
        &mut self,
        py: Python<'_>,
        client: &Client,
        who: Who,
        version: Option<u64>,
        why: &str,
    ) -> PyResult<()> {
        let options = who.sends()?;
        py.detach(|| self.publisher.refuse_send(&client.0, version, why, &options));
        Ok(())
    }

    fn receive(
        &mut self,
        client: &Client,
        who: Who,
        names: Vec<PyBackedStr>,
        mut batch: PyRefMut<'_, Batch>,
    ) -> PyResult<u64> {
        let (options, mut tensors) = (who.receives()?, batch.take());
        let named = names.iter().zip(&mut tensors);
        on_store(batch.py(), || self.puller.receive(&client.0, named, &options))
    }

    fn refuse_receive(
        &mut self,
        py: Python<'_>,
        client: &Client,
        who: Who,
        why: &str,
    ) -> PyResult<()> {
        let options = who.receives()?;
        py.detach(|| self.puller.refuse_receive(&client.0, why, &options));
        Ok(())
    }

    /// Ends all that it keeps on an NPU, and is of no more use.
    fn close(&mut self) {
        *self = Self::new("", &Layout(weights::Layout::new()));
    }

    fn bytes_by_route(&self) -> [(&'static str, u64); 4] {
        let mut bytes = self.publisher.bytes_sent();
        bytes += self.puller.stats().bytes_by_route;
        [("ipc", bytes.ipc), ("hccl", bytes.hccl), ("ring", bytes.ring), ("store", bytes.store)]
    }

    /// How many calls have begun to write the tensors.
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
