//! Watches the *head*, which is the worker that knows where every object of the cluster is.
//!
//! A head that dies forgets all that. The other workers would keep their objects for ever, since
//! their times to live are forgotten too, and would serve values that have since been overwritten on
//! another host. So they restart, empty, and do so before the head is back.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::election::Voter;
use super::options::{Cluster, WorkerOptions};
use crate::Result;
use crate::greeting::is_down;

/// Less than a restart takes.
const LOOK_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Watch {
    head: Head,
    next_look: Instant,
}

#[derive(Debug)]
enum Head {
    /// This worker is the head, or the cluster is not ours to arrange.
    Unwatched,
    /// A worker that was cut off meanwhile finds out by itself. See `membership.cc`.
    WithMetastore(SocketAddr),
    Elected(Voter),
}

impl Watch {
    /// For the worker that is about to start at `own`.
    pub(super) fn new(options: &WorkerOptions, own: SocketAddr) -> Result<Self> {
        let head = match options.cluster {
            Cluster::Joiner { metastore } => Head::WithMetastore(metastore),
            _ => Voter::join(options, own)?.map_or(Head::Unwatched, Head::Elected),
        };
        Ok(Self { head, next_look: Instant::now() + LOOK_PERIOD })
    }

    pub(super) fn elected(&self) -> Option<SocketAddr> {
        let Head::Elected(voter) = &self.head else { return None };
        Some(voter.master())
    }

    /// Call it often. It says whether the worker must restart.
    pub(super) fn has_lost_index(&mut self, is_ready: bool) -> bool {
        if Instant::now() < self.next_look {
            return false;
        }
        let has_lost = match &mut self.head {
            Head::Unwatched => false,
            Head::WithMetastore(metastore) => is_ready && is_down(*metastore),
            Head::Elected(voter) => voter.finds_new_term(),
        };
        self.next_look = Instant::now() + LOOK_PERIOD;
        has_lost
    }

    /// Call it when the worker has died. It says whether the others will learn of that.
    pub(super) fn report_death(&mut self) -> bool {
        let Head::Elected(voter) = &mut self.head else { return true };
        voter.report_death().is_ok()
    }
}
