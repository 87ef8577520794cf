//! The communicator that users hold.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ascend_tensor::{DType, Device, Stream};
use parking_lot::Mutex;
use tracing::field::Empty;

use crate::endpoint::{Endpoint, Identity};
use crate::plan::Plan;
use crate::program::Function;
use crate::raw::RawCommunicator;
use crate::{Blocking, Mode, Options, Queued, ReduceOp, Result, Work};

/// One rank's connection to the other NPUs that take part in its collectives.
///
/// All ranks must call the same collectives in the same order. An operation blocks until it is
/// done; [`queued`](Self::queued) gives the form that does not. Tensors are taken as flat lists of
/// elements, whatever their shape, and data that only moves may have any dtype.
///
/// Clones share one communicator. Any thread may use it, and operations run one after another in
/// the order of their calls.
///
/// # Failure
/// A call that is refused changes nothing. Any other failure, a timeout included, poisons the
/// communicator: its work is aborted, and later calls fail at once. Tensors that were being written
/// cannot be read until they are overwritten. To go on, make a new communicator on every rank.
///
/// # Dropping
/// Dropping the last clone waits for no peer. Queued work goes on in the background, for as long as
/// the process lives. [`destroy`](Self::destroy) waits for it, and reports errors.
///
/// # Aliasing
/// One tensor cannot be both an input and an output. Use the in-place form for that.
///
/// ```compile_fail,E0502
/// fn gather(communicator: &hccl::Communicator, mut tensor: ascend_tensor::Tensor) {
///     let _ = communicator.all_gather(&tensor, &mut tensor);
/// }
/// ```
pub struct Communicator<M = Blocking> {
    pub(crate) guard: Arc<EndpointGuard>,
    pub(crate) timeout: Duration,
    /// Whether a call waits for its check before it queues the operation.
    agrees_first: bool,
    mode: PhantomData<fn() -> M>,
}

/// Shared by all clones of a [`Communicator`]. Dropping the last of them closes the endpoint.
pub(crate) struct EndpointGuard {
    pub(crate) endpoint: Arc<Endpoint>,
    /// Keeps the parent open, because HCCL wants a sub-communicator destroyed first.
    pub(crate) parent: Option<Arc<EndpointGuard>>,
    /// How many sub-communicators have been made of each list of ranks.
    pub(crate) subgroups: Mutex<BTreeMap<Vec<usize>, u64>>,
}

impl Communicator {
    pub(crate) fn from_raw(
        raw: RawCommunicator,
        rank: usize,
        world_size: usize,
        parent: Option<Arc<EndpointGuard>>,
        options: &Options,
    ) -> Result<Self> {
        let identity = Identity { name: options.name.clone(), rank, world_size };
        let endpoint = Arc::new(Endpoint::new(raw, identity, options.check)?);
        let guard = Arc::new(EndpointGuard { endpoint, parent, subgroups: Mutex::default() });
        Ok(Self { guard, timeout: options.timeout, agrees_first: true, mode: PhantomData })
    }

    /// A clone whose operations return a [`Work`] as soon as they are queued.
    ///
    /// The tensors may be used or dropped at once: whatever touches them next waits for the work.
    /// The first call with a given operation, dtype and size may still block until the peers make
    /// theirs, because HCCL sets up its links then. So may a call that finds the device's queue
    /// full.
    ///
    /// The [check](Options::check) is queued too. If the ranks disagree, the `Work` fails, and the
    /// tensors that it was to write cannot be read until they are overwritten.
    ///
    /// ```no_run
    /// # fn step(communicator: &hccl::Communicator, mut gradients: ascend_tensor::Tensor) -> hccl::Result<()> {
    /// let work = communicator.queued().all_reduce(&mut gradients, hccl::ReduceOp::Sum)?;
    /// // Compute something else here.
    /// work.wait()
    /// # }
    /// ```
    pub fn queued(&self) -> Communicator<Queued> {
        let (guard, timeout) = (Arc::clone(&self.guard), self.timeout);
        Communicator { guard, timeout, agrees_first: false, mode: PhantomData }
    }
}

impl Communicator<Queued> {
    /// A clone whose calls wait for earlier work and for their [check](Options::check), and queue
    /// only an operation that the ranks agree on. Use it if the result goes to a foreign stream,
    /// and nobody looks at the [`Work`].
    #[must_use]
    pub fn agreeing_first(&self) -> Self {
        Self { agrees_first: true, ..self.clone() }
    }
}

impl<M: Mode> Communicator<M> {
    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.endpoint().identity.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.endpoint().identity.world_size
    }

    /// Its [name](crate::Options::name).
    pub fn name(&self) -> &str {
        &self.endpoint().identity.name
    }

    /// The device that all tensors must be on.
    pub fn device(&self) -> Device {
        self.stream().device()
    }

    /// The stream that the operations run on, for ordering foreign work around them.
    pub fn stream(&self) -> &Stream {
        &self.endpoint().stream
    }

    /// The time that each operation through this clone has, from its call.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A clone with another [`timeout`](Self::timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Whether this chip can reduce `dtype` with `op` in the even forms.
    pub fn can_reduce(&self, dtype: DType, op: ReduceOp) -> bool {
        self.endpoint().chip.takes(Function::AllReduce { op }, dtype)
    }

    /// Fails the communicator from any thread, as when a peer is known to be dead.
    ///
    /// Unfinished work is aborted, and its waiters and all later calls get an error with `reason`.
    /// This returns once HCCL has let go of that work's tensors, or they have been leaked.
    pub fn poison(&self, reason: &str) {
        self.stream().abort(reason);
    }

    /// Fails with the cause if the communicator is poisoned or destroyed.
    pub fn health_check(&self) -> Result<()> {
        self.endpoint().poll().map_err(|error| self.endpoint().explain("health_check", error))
    }

    /// Blocks until all queued operations are done.
    pub fn synchronize(&self) -> Result<()> {
        let _wait = self.endpoint().identity.begin_wait("synchronize");
        self.stream()
            .synchronize()
            .map_err(|error| self.endpoint().explain("synchronize", error.into()))
    }

    /// Waits for the queued operations, then frees HCCL's resources, for all clones.
    ///
    /// The peers need not call it at the same time. It works on a poisoned communicator, and may be
    /// repeated. Call [`poison`](Self::poison) first to skip the wait.
    pub fn destroy(&self) -> Result<()> {
        self.endpoint()
            .close()
            .map_err(|error| error.during(format_args!("destroy on {}", self.endpoint().identity)))
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.guard.endpoint
    }

    /// Queues the operation that `build` describes, and waits for it unless `M` is [`Queued`].
    pub(crate) fn run<'a>(
        &'a self,
        operation: &'static str,
        build: impl FnOnce(&mut Plan<'a, '_>) -> Result<()>,
    ) -> Result<M::Output> {
        let endpoint = self.endpoint();
        let Identity { name: group, rank, world_size } = &*endpoint.identity;
        let span = tracing::debug_span!(
            "collective",
            operation,
            group,
            rank,
            world_size,
            bytes = Empty,
            peer = Empty
        );
        let build = |plan: &mut Plan<'a, '_>| {
            build(plan)?;
            span.record("bytes", plan.bytes).record("peer", plan.peer);
            Ok(())
        };
        deadline::timed!(span.clone(), {
            let queued = endpoint.submit(operation, self.timeout, self.agrees_first, build);
            queued.map_err(|error| endpoint.explain(operation, error)).and_then(|event| {
                M::finish(Work { event, operation, identity: Arc::clone(&endpoint.identity) })
            })
        })
    }
}

impl<M> Clone for Communicator<M> {
    fn clone(&self) -> Self {
        Self { guard: Arc::clone(&self.guard), ..*self }
    }
}

impl<M: Mode> fmt::Debug for Communicator<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator({} on {})", self.endpoint().identity, self.device())
    }
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        if !matches!(self.endpoint.stream.last_event().is_done(), Ok(false)) {
            return drop(self.endpoint.close());
        }
        // Work is still queued, and may be waiting for a peer. A drop must not.
        let (endpoint, parent) = (Arc::clone(&self.endpoint), self.parent.take());
        let finish = move || drop((endpoint.close(), parent));
        if deadline::spawn("hccl-drain", finish).is_err() {
            self.endpoint.stream.abort("it was dropped");
            let _ = self.endpoint.close();
        }
    }
}
