//! Watches the *head*, which is the worker that knows where every object of the cluster is.
//!
//! A head that dies forgets all that. The other workers would keep their objects for ever, since
//! their times to live are forgotten too, and would serve values that have since been overwritten on
//! another host. So they restart, empty, and do so before the head is back.

use std::net::SocketAddr;

use super::election::Voter;
use super::options::{Cluster, WorkerOptions};
use crate::Result;
use crate::greeting::is_down;

#[derive(Debug)]
pub(super) enum Head {
    /// This worker is the head, or the cluster is not ours to arrange.
    Unwatched,
    /// A worker that was cut off meanwhile finds out by itself. See `membership.cc`.
    WithMetastore(SocketAddr),
    Elected(Voter),
}

impl Head {
    /// For the worker that is about to start at `own`.
    pub(super) fn find(options: &WorkerOptions, own: SocketAddr) -> Result<Self> {
        match options.cluster {
            Cluster::Joiner { metastore } => Ok(Self::WithMetastore(metastore)),
            _ => Ok(Voter::join(options, own)?.map_or(Self::Unwatched, Self::Elected)),
        }
    }

    pub(super) fn elected(&self) -> Option<SocketAddr> {
        let Self::Elected(voter) = self else { return None };
        Some(voter.master())
    }

    /// Call it often. It says whether the worker must restart.
    pub(super) fn has_lost_index(&mut self, is_ready: bool) -> bool {
        match self {
            Self::Unwatched => false,
            Self::WithMetastore(metastore) => is_ready && is_down(*metastore),
            Self::Elected(voter) => voter.finds_new_term(),
        }
    }

    /// Call it when the worker has died. It says whether the others will learn of that.
    pub(super) fn report_death(&mut self) -> bool {
        let Self::Elected(voter) = self else { return true };
        voter.report_death().is_ok()
    }
}
