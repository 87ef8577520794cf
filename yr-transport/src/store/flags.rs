//! Which flags of a worker that somebody else started cost safety or speed.

use super::local::LocalWorker;
use crate::Client;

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

#[doc(hidden)]
impl Client {
    /// Each flag that its worker should have, with what it costs to go without. `None` if that
    /// worker's process can't be seen from here. For `ray-ascend doctor`; not a stable API.
    pub fn missing_worker_flags(&self) -> Option<Vec<(String, &'static str)>> {
        let worker = LocalWorker::at(self.connection.address())?;
        let missing = FLAGS.into_iter().filter(|&(name, default, wanted, _)| {
            !worker.flag(name).unwrap_or(default).eq_ignore_ascii_case(wanted)
        });
        Some(missing.map(|(name, _, wanted, cost)| (format!("--{name}={wanted}"), cost)).collect())
    }
}
