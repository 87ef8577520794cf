use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::copy;
use crate::device::DeviceClients;
use crate::device::offers::Offers;
use crate::handle::{Packed, Place};
use crate::store::local::LocalWorker;
use crate::store::marks::Mark;
use crate::store::private::PrivateMappings;
use crate::store::{Connection, shared};
use crate::{
    ClientOptions, Error, ErrorKind, Handle, Owner, Result, Stats, StoreStats, Values, WorkerInfo,
};

/// A connection to a datasystem worker. Clones share it, and any thread may use one.
///
/// It outlasts a restart of its worker, but not a `fork`.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) connection: Connection,
    /// For the direct route, as is `offers`.
    pub(crate) device_clients: Arc<DeviceClients>,
    pub(crate) offers: Arc<Offers>,
    pub(crate) private_mappings: Arc<PrivateMappings>,
}

impl ClientOptions {
    /// Connects. The first connection on a machine also compiles the bridge, unless `setup` has.
    pub fn connect(&self) -> Result<Client> {
        Connection::connect(self).map(Client::new)
    }
}

impl Client {
    fn new(connection: Connection) -> Self {
        let (device_clients, offers, private_mappings) = Default::default();
        Self { connection, device_clients, offers, private_mappings }
    }

    /// Connects to the worker at `host:port`, with the default [`ClientOptions`].
    pub fn connect(address: impl ToString) -> Result<Self> {
        ClientOptions::new(address).connect()
    }

    /// Connects to the worker at `YR_DS_WORKER_HOST` and `YR_DS_WORKER_PORT`.
    pub fn from_env() -> Result<Self> {
        ClientOptions::from_env()?.connect()
    }

    /// Like [`Client::from_env`] if `YR_DS_WORKER_HOST` is set. Otherwise it connects to the one
    /// managed worker that this user has on this host, as a Ray job has on each node that uses its store.
    pub fn find() -> Result<Self> {
        if sdk_loader::variable("YR_DS_WORKER_HOST").is_some() {
            return Self::from_env();
        }
        let problem = match &LocalWorker::all_managed()[..] {
            [address] => return Self::connect(address),
            [] => {
                "no store runs on this host. Call `ray_ascend.start_store()` in the job, on this \
                   node, or run `ray-ascend store serve`. For one in another container, set \
                   YR_DS_WORKER_HOST and YR_DS_WORKER_PORT"
                    .to_owned()
            }
            several => format!(
                "this host has stores at {}. Name one by YR_DS_WORKER_HOST and YR_DS_WORKER_PORT",
                several.join(" and ")
            ),
        };
        Err(ErrorKind::Setup.because(problem))
    }

    /// A clone whose calls stop waiting at `deadline`, and fail with
    /// [`ErrorKind::TimedOut`](crate::ErrorKind::TimedOut). A copy in progress is finished first.
    /// The owners that it returns don't inherit the deadline.
    #[must_use]
    pub fn with_deadline(&self, deadline: Instant) -> Self {
        let mut client = self.clone();
        client.connection.deadline = Some(deadline);
        client
    }

    /// What [`with_deadline`](Self::with_deadline) has set.
    pub fn deadline(&self) -> Option<Instant> {
        self.connection.deadline
    }

    /// A clone with no deadline of a caller's, for work that outlasts the call.
    #[must_use]
    pub fn without_deadline(&self) -> Self {
        Self { connection: self.connection.without_deadline(), ..self.clone() }
    }

    /// A client of another worker of the cluster, with this `timeout`. It has this one's other
    /// options and its deadline.
    pub fn of_worker(&self, worker: SocketAddr, timeout: Duration) -> Result<Self> {
        let mut connection = self.connection.to_other(worker, timeout)?;
        connection.deadline = self.connection.deadline;
        Ok(Self::new(connection))
    }

    /// A clone whose deadline is at most `time` from now.
    #[must_use]
    pub fn within(&self, time: Duration) -> Self {
        Self { connection: self.connection.within(time), ..self.clone() }
    }

    /// The store's small values, by which processes can find each other.
    pub fn values(&self) -> Values<'_> {
        Values(&self.connection)
    }

    /// What it can tell of its worker.
    pub fn worker(&self) -> WorkerInfo<'_> {
        WorkerInfo(&self.connection)
    }

    /// Runs `copy`, which gets objects and reads their views, so that its result is right even if
    /// this process is frozen meanwhile. A worker that is not [managed](WorkerInfo::is_managed) may
    /// then reuse the memory, so there `copy` runs again.
    pub fn without_pause<T, E: From<Error>>(
        &self,
        copy: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        self.connection.without_pause(copy)
    }

    /// Succeeds if the worker answers and can serve.
    pub fn health_check(&self) -> Result<()> {
        self.connection.request("checking the worker", None, |client| client.health_check())
    }

    /// What this client holds and has done. It asks the worker nothing.
    pub fn stats(&self) -> Stats {
        self.connection.counters().read()
    }

    /// How full the store is. Its worker must run on this host, and not in another container.
    pub fn store_stats(&self) -> Result<StoreStats> {
        let address = self.connection.address();
        LocalWorker::at(address).and_then(|worker| worker.stats()).ok_or_else(|| {
            ErrorKind::Setup.because(format!(
                "no process here is the worker at {address}, started with --shared_memory_size_mb. \
                 Ask on its host, and in its container"
            ))
        })
    }

    /// Becomes an owner of objects that another process has put. It gives `None` for one that is
    /// gone, is still on its sender's NPU, or is this client's already.
    pub fn adopt(&self, handles: &[&Handle]) -> Result<Vec<Option<Owner>>> {
        let objects: Vec<_> = handles.iter().map(|handle| handle.keys()).collect();
        let mut exist = &self.connection.exist(&objects.concat())?[..];
        let (mut adoptable, mut adopted) = (Vec::new(), Vec::new());
        for (handle, keys) in handles.iter().zip(objects) {
            let is_there = exist.split_off(..keys.len()).is_some_and(|own| !own.contains(&false));
            let is_foreign = keys.first().is_some_and(|key| !self.connection.renews(key));
            let can_adopt = is_there && is_foreign && !self.is_released(handle);
            adopted.push(can_adopt);
            adoptable.extend(can_adopt.then_some(keys));
        }
        let mut leases = self.connection.adopt(adoptable)?.into_iter();
        let mut own = |handle: &Handle| Owner::new(handle.0.clone(), leases.next());
        Ok(handles.iter().zip(adopted).map(|(handle, is_so)| is_so.then(|| own(handle))).collect())
    }

    /// Whether the whole object is there to get.
    pub fn contains(&self, handle: &Handle) -> Result<bool> {
        let keys = match &handle.0 {
            _ if self.is_released(handle) => return Ok(false),
            // Only its table need be in the store, since the rest may be on the sender's NPU.
            Place::Packed(packed) if packed.npu.is_some() => [packed.key(0)].into(),
            _ => handle.keys(),
        };
        Ok(keys.is_empty() || !self.connection.exist(&keys)?.contains(&false))
    }

    /// Whether each object's first buffer is in the store, in one request.
    pub fn still_stored(&self, handles: &[Handle]) -> Result<Vec<bool>> {
        let first_keys = handles
            .iter()
            .map(|handle| handle.keys().first().filter(|_| !self.is_released(handle)).cloned());
        let first_keys: Vec<_> = first_keys.collect();
        let asked: Vec<_> = first_keys.iter().flatten().cloned().collect();
        let mut exist = self.connection.exist(&asked)?.into_iter();
        Ok(first_keys.iter().map(|key| key.is_some() && exist.next() == Some(true)).collect())
    }

    /// Deletes an object, whoever put it. One that is gone already is no error.
    pub fn delete(&self, handle: &Handle) -> Result<()> {
        if handle.packed().is_some_and(|packed| self.connection.change_mark(packed, Mark::Released))
        {
            self.connection.delete_soon(handle.keys());
            return Ok(());
        }
        self.connection.delete(&handle.keys())
    }

    /// Its key may be there for another moment.
    fn is_released(&self, handle: &Handle) -> bool {
        handle.packed().is_some_and(|packed| self.connection.is_marked_released(packed))
    }

    /// Waits a moment until the store has the room back that this client is done with. Dropping the
    /// client does the same, so call this before a process exits with a client that it never drops.
    pub fn flush(&self) {
        self.connection.flush();
    }

    /// Starts a thread that spares this process's first transfers their page faults. Unlike
    /// [`Client::warm_up`], it takes no room in the store.
    pub fn map_in_background(&self) {
        shared::map_in_background();
    }

    /// Maps `bytes` of the store's free memory into this process. The first put or get of that
    /// much is then as fast as later ones, instead of several times slower.
    pub fn warm_up(&self, bytes: usize) -> Result<()> {
        if bytes > 0 {
            let keys = Packed::new(self.connection.address(), &[bytes]).keys();
            let mut buffers = self.connection.create(&keys, &[bytes])?;
            copy::map_ahead(buffers.iter_mut().map(AsMut::as_mut).collect());
        }
        Ok(())
    }
}

/// Clones of one client are equal, whatever their deadlines.
impl PartialEq for Client {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection.shared, &other.connection.shared)
    }
}
