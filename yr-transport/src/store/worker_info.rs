//! What a client can tell of its worker, and which flags of that cost safety or speed.

use std::net::SocketAddr;

use super::Connection;
use super::local::LocalWorker;

/// A flag, the datasystem's default, the value that we want, and what any other costs.
const FLAGS: [(&str, &str, &str, &str); 5] = [
    (
        "enable_data_replication",
        "true",
        "false",
        "a lost reader holds up publishes and releases, and a head's restart leaves stale copies",
    ),
    (
        "enable_distributed_master",
        "true",
        "false",
        "any host that is lost fails some calls on the others for up to a minute",
    ),
    ("arena_per_tenant", "16", "1", "puts keep touching new memory, which is slower"),
    ("enable_fallocate", "true", "false", "a large put waits for one thread to take its pages"),
    ("io_thread_nice", "-15", "0", "some threads can starve the others on a busy host"),
];
/// For so long after a host is lost, what it had stored can't be replaced. See `membership.cc`.
pub(crate) const MEMBERSHIP_LEASE_S: u32 = 10;
const LONG_LEASE_COST: &str = "a job waits longer after it has lost a host, a minute by default";

/// What a client can tell of its worker without asking it. [`Client::worker`](crate::Client::worker)
/// gives one.
#[derive(Clone, Copy, Debug)]
pub struct WorkerInfo<'a>(pub(crate) &'a Connection);

impl WorkerInfo<'_> {
    /// Where it listens.
    pub fn address(self) -> SocketAddr {
        self.0.address()
    }

    /// Whether it is seen to be a [`Worker`](crate::Worker) of this library. Such a one keeps a
    /// frozen client's views as they are, and restarts when its head has lost the index.
    pub fn is_managed(self) -> bool {
        self.0.worker().waits_for_frozen_clients
    }

    /// The most that its store holds. `None` if its process can't be seen from here.
    pub fn capacity_bytes(self) -> Option<u64> {
        self.0.worker().capacity_bytes
    }

    /// Each flag that it should have, with what it costs to go without. `None` if its process
    /// can't be seen from here.
    pub fn missing_flags(self) -> Option<Vec<(String, &'static str)>> {
        let worker = LocalWorker::at(self.address())?;
        let missing = FLAGS.into_iter().filter(|&(name, default, wanted, _)| {
            !worker.flag(name).unwrap_or(default).eq_ignore_ascii_case(wanted)
        });
        let missing = missing.map(|(name, _, wanted, cost)| (format!("--{name}={wanted}"), cost));
        // A managed worker that is not given the flag has the short lease by a mend.
        let lease = worker.flag("node_timeout_s").and_then(|seconds| seconds.parse::<u32>().ok());
        let is_slow = lease.map_or(!self.is_managed(), |seconds| seconds > MEMBERSHIP_LEASE_S);
        let short_lease = (format!("--node_timeout_s={MEMBERSHIP_LEASE_S}"), LONG_LEASE_COST);
        Some(missing.chain(is_slow.then_some(short_lease)).collect())
    }
}
