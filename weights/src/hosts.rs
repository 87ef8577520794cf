//! Remembers where the ranks of a group were, since the store's errors don't say which host is lost.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use yr_transport::silent_workers;

use crate::{Error, ErrorKind};

/// The datasystem worker that each rank last used, where that is known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Hosts(pub(crate) Vec<Option<SocketAddr>>);

impl Hosts {
    /// Words to follow the mention of these ranks.
    pub(crate) fn last_seen(&self, ranks: &[usize]) -> String {
        let workers = self.ranks_by_worker().into_iter();
        let workers = workers.filter(|(_, its)| its.iter().any(|rank| ranks.contains(rank)));
        let addresses = Vec::from_iter(workers.map(|(worker, _)| worker.to_string()));
        match addresses.is_empty() {
            true => String::new(),
            false => format!(" (last seen at {})", addresses.join(", ")),
        }
    }

    /// Names the hosts that give no sign of life, if they may be why a call has failed.
    pub(crate) fn explain(&self, group: &str, error: Error) -> Error {
        if ![ErrorKind::WorkerUnavailable, ErrorKind::TimedOut].contains(&error.kind()) {
            return error;
        }
        let (ranks, message) = (self.ranks_by_worker(), error.to_string());
        let unnamed = ranks.keys().copied().filter(|worker| !message.contains(&silence(worker)));
        let describe =
            |worker| format!("{}, where {group} has ranks {:?}", silence(&worker), ranks[&worker]);
        let lost = silent_workers(unnamed);
        let Some(&first) = lost.first() else { return error };
        let lost = Vec::from_iter(lost.into_iter().map(describe)).join(", and ");
        error.at_worker(first).reworded(|error| {
            format!(
                "{lost}. Check that host, or start those ranks on another, and call again. \
                 Meanwhile, {error}"
            )
        })
    }

    fn ranks_by_worker(&self) -> BTreeMap<SocketAddr, Vec<usize>> {
        let mut ranks = BTreeMap::<_, Vec<_>>::new();
        for (rank, worker) in self.0.iter().enumerate() {
            worker.inspect(|&worker| ranks.entry(worker).or_default().push(rank));
        }
        ranks
    }
}

fn silence(worker: &SocketAddr) -> String {
    format!("the store gives no sign of life at {worker}")
}
