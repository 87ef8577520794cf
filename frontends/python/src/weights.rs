//! Publishing and pulling, sending and receiving. The Python half makes one call at a time.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ray_ascend::weights::{
    self, PublishOptions, Publisher, PullOptions, Puller, ReceiveOptions, SendOptions,
};

use crate::error::{OrRaise, invalid};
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

/// What is read of the Python half's `Loan`.
#[derive(FromPyObject)]
struct Loan<'py> {
    names: Vec<PyBackedStr>,
    batch: PyRefMut<'py, Batch>,
}

/// The choices of a publish. They are read ahead of it, so that a bad one can be told to the others.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Publishing {
    version: u64,
    options: PublishOptions,
}

/// The same for a send.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Sending {
    version: u64,
    options: SendOptions,
}

/// The same for a pull.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Pulling(PullOptions);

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

#[pymethods]
impl Publishing {
    #[new]
    fn new(
        who: Who,
        version: u64,
        dtype: Option<&str>,
        keep_float32: Vec<String>,
        deltas: bool,
        keep: Option<usize>,
    ) -> PyResult<Self> {
        let mut options = who.publishes()?.keep_float32(keep_float32).deltas(deltas);
        if let Some(versions) = keep {
            options = options.keep(versions);
        }
        if let Some(dtype) = dtype {
            options = options.cast(dtype.parse().or_raise()?);
        }
        Ok(Self { version, options })
    }
}

#[pymethods]
impl Sending {
    #[new]
    fn new(who: Who, version: u64, dtype: Option<&str>, avoid: Vec<String>) -> PyResult<Self> {
        let mut options = who.sends()?;
        for route in avoid {
            options = options.avoid(route.parse().or_raise()?);
        }
        if let Some(dtype) = dtype {
            options = options.cast(dtype.parse().or_raise()?);
        }
        Ok(Self { version, options })
    }
}

#[pymethods]
impl Pulling {
    #[new]
    fn new(who: Who, version: Option<u64>, dtype: Option<&str>, strict: bool) -> PyResult<Self> {
        let mut options = who.pulls()?.strict(strict);
        if let Some(version) = version {
            options = options.version(version);
        }
        if let Some(dtype) = dtype {
            options = options.cast(dtype.parse().or_raise()?);
        }
        Ok(Self(options))
    }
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

    fn publish(&mut self, client: &Client, call: &Publishing, mut loan: Loan<'_>) -> PyResult<()> {
        let (Publishing { version, options }, tensors) = (call, loan.batch.take());
        let named = loan.names.iter().zip(&tensors);
        on_store(loan.batch.py(), || self.publisher.publish(&client.0, *version, named, options))
    }

    fn send(&mut self, client: &Client, call: &Sending, mut loan: Loan<'_>) -> PyResult<()> {
        let (Sending { version, options }, tensors) = (call, loan.batch.take());
        let named = loan.names.iter().zip(&tensors);
        on_store(loan.batch.py(), || self.publisher.send(&client.0, *version, named, options))
    }

    fn pull(&mut self, client: &Client, call: &Pulling, mut loan: Loan<'_>) -> PyResult<u64> {
        let mut tensors = loan.batch.take();
        let named = loan.names.iter().zip(&mut tensors);
        on_store(loan.batch.py(), || self.puller.pull(&client.0, named, &call.0))
    }

    fn receive(&mut self, client: &Client, who: Who, mut loan: Loan<'_>) -> PyResult<u64> {
        let (options, mut tensors) = (who.receives()?, loan.batch.take());
        let named = loan.names.iter().zip(&mut tensors);
        on_store(loan.batch.py(), || self.puller.receive(&client.0, named, &options))
    }

    /// Stands in for the call of this name, which this rank can't make, and tells the others why.
    fn refuse(
        &mut self,
        py: Python<'_>,
        client: &Client,
        call: &str,
        who: Who,
        version: Option<u64>,
        why: &str,
    ) -> PyResult<()> {
        py.detach(|| {
            match call {
                "publish" => self.publisher.refuse(&client.0, version, why, &who.publishes()?),
                "send" => self.publisher.refuse_send(&client.0, version, why, &who.sends()?),
                "pull" => self.puller.refuse(&client.0, why, &who.pulls()?),
                "receive" => self.puller.refuse_receive(&client.0, why, &who.receives()?),
                _ => return Err(invalid(format!("there is no call {call:?}"))),
            }
            Ok(())
        })
    }

    fn prefetch(
        &mut self,
        client: &Client,
        call: &Pulling,
        mut loan: Loan<'_>,
    ) -> PyResult<Prefetch> {
        let tensors = loan.batch.take();
        let named = loan.names.iter().zip(&tensors);
        self.puller.prefetch(&client.0, named, &call.0).map(Prefetch).or_raise()
    }

    fn prefetch_as_before(
        &mut self,
        client: &Client,
        call: &Pulling,
    ) -> PyResult<Option<Prefetch>> {
        Ok(self.puller.prefetch_as_before(&client.0, &call.0).or_raise()?.map(Prefetch))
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
        call: &Pulling,
    ) -> PyResult<Vec<(String, &'static str, Vec<usize>)>> {
        let found = on_store(py, || weights::Published::find(&client.0, name, &call.0))?;
        Ok(found
            .tensors()
            .map(|(name, dtype, shape)| (name.to_owned(), dtype.name(), shape.to_vec()))
            .collect())
    }

    #[staticmethod]
    fn names_like(names: Vec<PyBackedStr>, sought: Vec<PyBackedStr>) -> Vec<String> {
        ray_ascend_weights::internals::names_like(&names, &sought)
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
