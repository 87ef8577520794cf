//! Datasystem workers that this process starts and looks after.

mod election;
mod etcd;
mod head;
mod launch;
mod memory;
mod options;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deadline::{Background, Stop};
use parking_lot::Mutex;
use tether::Tether;

use self::head::Head;
use self::launch::{Launch, failed, is_ready};
pub use self::options::WorkerOptions;
use crate::store::local::{self, LocalWorker};
use crate::store::shared::MOST_PREFAULTED;
use crate::{Client, Result, StoreStats};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// Between two looks at the head. It is less than a restart takes.
const LOOK_PERIOD: Duration = Duration::from_millis(500);
/// Clients that wait for a dead worker must find its port closed, or they would blame a full store.
const DOWNTIME: Duration = Duration::from_millis(750);
/// Keeps a worker that can't start from spinning.
const LEAST_BETWEEN_RESTARTS: Duration = Duration::from_secs(2);

/// A running `datasystem_worker`, which holds one host's store.
///
/// It is restarted, empty and at the same address, if it or its cluster's head dies. It ends, and its
/// files go, when this value is dropped or this process dies.
#[derive(Debug)]
pub struct Worker {
    /// Dropped first, so that it has let go of the other two when they are dropped.
    _supervisor: Background,
    launch: Arc<Launch>,
    process: Arc<Mutex<Process>>,
}

#[derive(Debug)]
struct Process {
    tether: Tether,
    restarts: u64,
}

/// The state of a [`Worker`] and its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct WorkerStats {
    /// The worker's process id, while it runs and is ready.
    pub pid: Option<u32>,
    /// How often it has been restarted.
    pub restarts: u64,
    /// The most that the store's objects may take, in bytes.
    pub capacity_bytes: u64,
    /// The memory that the store takes now: its objects, and freed room that it keeps for reuse.
    pub resident_bytes: u64,
}

impl WorkerOptions {
    /// Starts the worker, and waits until it is ready.
    pub fn start(&self) -> Result<Worker> {
        let sdk = yr_datasystem_sys::SDK.find()?;
        let started = Tether::on_free_ports("yr-", self.host, |tether, ports| {
            let launch = Launch::new(self, &sdk, ports).map_err(io::Error::other)?;
            let head = Head::find(self, launch.address).map_err(io::Error::other)?;
            launch.spawn(tether, head.elected())?;
            tether.wait_until(START_TIMEOUT, || is_ready(tether).then_some(()))?;
            Ok((Arc::new(launch), head))
        });
        let (tether, (launch, head)) =
            started.map_err(|error| error.downcast().unwrap_or_else(failed))?;

        let process = Arc::new(Mutex::new(Process { tether, restarts: 0 }));
        let shared = (Arc::clone(&launch), Arc::clone(&process));
        let supervise = move |stop: &Stop| supervise(&shared.0, &shared.1, head, stop);
        let _supervisor = Background::start("yr-worker", supervise).map_err(failed)?;
        Ok(Worker { _supervisor, launch, process })
    }
}

impl Worker {
    /// Starts a private worker on loopback, with free ports. It takes about a second.
    pub fn start() -> Result<Self> {
        WorkerOptions::new().start()
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.launch.address
    }

    /// What other workers [join](WorkerOptions::join). There is none in etcd mode.
    pub fn metastore(&self) -> Option<SocketAddr> {
        self.launch.metastore
    }

    /// Connects with the default options.
    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.address())
    }

    /// Whether the worker last reported no client and no object. Without a report this is false.
    pub fn is_unused(&self) -> bool {
        self.store_stats().is_some_and(|stats| (stats.clients, stats.buffers) == (Some(0), Some(0)))
    }

    /// How full its store is, while the worker runs.
    pub fn store_stats(&self) -> Option<StoreStats> {
        LocalWorker::with_pid(self.stats().pid?)?.stats()
    }

    /// The state of the worker and its store.
    pub fn stats(&self) -> WorkerStats {
        let Process { tether, restarts } = &*self.process.lock();
        let pid = tether.id().filter(|_| tether.is_running() && is_ready(tether));
        WorkerStats {
            pid,
            restarts: *restarts,
            capacity_bytes: self.launch.capacity_bytes(),
            resident_bytes: pid.map_or(0, local::resident_bytes),
        }
    }
}

fn supervise(launch: &Launch, process: &Mutex<Process>, mut head: Head, stop: &Stop) {
    let pid = process.lock().tether.id();
    let bytes = (launch.capacity_bytes() as usize / 4).min(MOST_PREFAULTED);
    pid.inspect(|&pid| memory::prefault(pid, bytes, || !stop.comes_within(Duration::ZERO)));

    let (mut not_before, mut next_look, mut dead_since) = (Instant::now(), Instant::now(), None);
    while !stop.comes_within(WATCH_PERIOD) {
        if Instant::now() >= next_look {
            let was_ready = is_ready(&process.lock().tether);
            if head.has_lost_index(was_ready) {
                tracing::warn!(address = %launch.address, "the head has lost the index of all objects");
                // Only its watchdog can fail, and the next start then says so.
                let _ = process.lock().tether.stop();
            }
            next_look = Instant::now() + LOOK_PERIOD;
        }
        if dead_since.is_none() && !process.lock().tether.is_running() && head.report_death() {
            dead_since = Some(Instant::now());
        }
        if dead_since.is_none_or(|since| Instant::now() < not_before.max(since + DOWNTIME)) {
            continue;
        }
        let Process { tether, restarts } = &mut *process.lock();
        let output = tether.log_tail();
        tracing::warn!(address = %launch.address, output, "restarting a dead datasystem worker");
        (not_before, dead_since) = (Instant::now() + LEAST_BETWEEN_RESTARTS, None);
        // Clients and other workers know its ports, so it waits for one that is taken.
        match launch.spawn(tether, head.elected()) {
            Ok(()) => *restarts += 1,
            Err(error) => tracing::warn!(%error, "the datasystem worker did not restart"),
        }
    }
}
