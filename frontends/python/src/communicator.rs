//! Collectives. Each takes a batch: its inputs first, and then the tensors that it writes.

use std::sync::Arc;
use std::{mem, process};

use deadline::Pool;
use parking_lot::Mutex;
use pyo3::prelude::*;
use ray_ascend::hccl::{self, Options, ReduceOp, TcpRendezvous};
use ray_ascend::{Device, Result, Tensor};

use crate::error::{OrRaise, invalid};
use crate::import::{self, Batch};
use crate::waiting::{abandonable, abortable, seconds};

/// Where the ranks of a new communicator meet. It can be used once.
#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Meeting {
    #[pyo3(get)]
    port: u16,
    rendezvous: Mutex<Option<TcpRendezvous>>,
}

#[pymethods]
impl Meeting {
    #[new]
    fn new(host: &str, port: u16, rank: usize, world_size: usize) -> PyResult<Self> {
        Self::of(TcpRendezvous::new(host, port, rank, world_size))
    }

    #[staticmethod]
    fn on_free_port(host: &str, world_size: usize) -> PyResult<Self> {
        Self::of(TcpRendezvous::on_free_port(host, world_size))
    }

    #[staticmethod]
    fn from_env() -> PyResult<Self> {
        Self::of(TcpRendezvous::from_env())
    }
}

impl Meeting {
    fn of(rendezvous: hccl::Result<TcpRendezvous>) -> PyResult<Self> {
        let rendezvous = rendezvous.or_raise()?;
        Ok(Self { port: rendezvous.port(), rendezvous: Mutex::new(Some(rendezvous)) })
    }
}

#[pyclass(frozen)]
#[derive(Debug)]
pub(crate) struct Communicator {
    group: hccl::Communicator,
    threads: Arc<Pool>,
    /// The process that joined. A forked child has none of its threads.
    process: u32,
}

#[pymethods]
impl Communicator {
    #[new]
    fn new(
        py: Python<'_>,
        meeting: &Meeting,
        device: u32,
        name: String,
        timeout: f64,
    ) -> PyResult<Self> {
        let options = Options::new().name(name).timeout(seconds("timeout", timeout)?);
        let rendezvous = meeting.rendezvous.lock().take();
        let mut rendezvous = rendezvous.ok_or_else(|| invalid("the meeting has been used"))?;
        let device = py.detach(|| import::open(device))?;
        let join = move || hccl::Communicator::new(device, &mut rendezvous, &options);
        let group = abandonable(py, join)?;
        Ok(Self { group, threads: Pool::new("python-call").into(), process: process::id() })
    }

    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.group.world_size()
    }

    fn with_timeout(&self, timeout: f64) -> PyResult<Self> {
        let group = self.group.with_timeout(seconds("timeout", timeout)?);
        Ok(Self { group, threads: Arc::clone(&self.threads), process: self.process })
    }

    /// Runs the operation of this name, with the first `inputs` tensors as its inputs.
    fn run(
        &self,
        operation: String,
        mut batch: PyRefMut<'_, Batch>,
        inputs: usize,
        peer: usize,
        op: &str,
    ) -> PyResult<()> {
        let (op, mut tensors) = (op.parse::<ReduceOp>().or_raise()?, batch.take());
        let work = move |communicator: &hccl::Communicator| {
            let mut staged = stage(communicator.device(), &mut tensors)?;
            let (read, written) = tensors.split_at_mut(inputs.min(staged.len()));
            dispatch(communicator, &operation, read, written, peer, op)?;
            let mut results = staged.iter_mut().zip(&tensors).skip(inputs);
            results.try_for_each(|(host, result)| {
                host.iter_mut().try_for_each(|host| host.copy_from(result))
            })?;
            Ok(())
        };
        self.call(batch.py(), work)
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        py.detach(|| self.group.poison(reason));
    }

    fn destroy(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |group| Ok(group.destroy()?))
    }

    /// Destroys it, and keeps its last drop from calling ACL, which may be finalized by then.
    fn retire(&self, py: Python<'_>) {
        mem::forget(self.group.clone());
        self.abort(py, "the program is ending");
        // Nobody is left to hear of a failure.
        let _ = self.destroy(py);
    }
}

impl Communicator {
    fn call(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&hccl::Communicator) -> Result<()> + Send + 'static,
    ) -> PyResult<()> {
        if self.process != process::id() {
            return Err(invalid(
                "a communicator does not survive fork(). Start a new program instead",
            ));
        }
        let (group, abort) = (self.group.clone(), || self.group.poison("the call was interrupted"));
        abortable(py, &self.threads, move || work(&group), abort)
    }
}

/// Puts a copy on the device in place of each CPU tensor, and gives those that it replaced.
fn stage(device: Device, tensors: &mut [Tensor]) -> Result<Vec<Option<Tensor>>> {
    let replace = |tensor: &mut Tensor| {
        let copy = tensor.is_cpu().then(|| device.upload(tensor)).transpose()?;
        Ok(copy.map(|copy| mem::replace(tensor, copy)))
    };
    tensors.iter_mut().map(replace).collect()
}

fn dispatch(
    group: &hccl::Communicator,
    operation: &str,
    read: &mut [Tensor],
    written: &mut [Tensor],
    peer: usize,
    op: ReduceOp,
) -> Result<()> {
    Ok(match (operation, read, written) {
        ("barrier", [], []) => group.barrier(),
        ("all_reduce", [], [tensor]) => group.all_reduce(tensor, op),
        ("all_reduce", [], tensors) => group.all_reduce_many(tensors, op),
        ("reduce", [], [tensor]) | ("reduce", [tensor], []) => group.reduce(tensor, op, peer),
        ("broadcast", [], [tensor]) | ("broadcast", [tensor], []) => group.broadcast(tensor, peer),
        ("broadcast", [], tensors) | ("broadcast", tensors, []) => {
            group.broadcast_many(tensors, peer)
        }
        ("all_gather", [input], [output]) => group.all_gather(input, output),
        ("all_gather", [input], outputs) => group.all_gather_list(input, outputs),
        ("reduce_scatter", [input], [output]) => group.reduce_scatter(input, output, op),
        ("reduce_scatter", inputs, [output]) => group.reduce_scatter_list(&*inputs, output, op),
        ("all_to_all", [input], [output]) => group.all_to_all(input, output),
        ("send", tensors, []) => tensors.iter().try_for_each(|one| group.send(one, peer)),
        ("recv", [], tensors) => tensors.iter_mut().try_for_each(|one| group.recv(one, peer)),
        _ => {
            let problem = format!("{operation} takes one tensor where it was given a list");
            return Err(ray_ascend::Error::InvalidInput(problem));
        }
    }?)
}
