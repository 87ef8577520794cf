//! HCCL groups of actors.
//!
//! The driver [creates](Group::create) a group over a list of actors, or each actor [joins](join)
//! it. Either way a member [gets](get) its [`Communicator`] by the group's name.
//!
//! When a member dies, the others' operations fail within seconds. The group can then be made
//! again under the same name.

mod ending;
mod group;
mod member;
mod rendezvous;
mod watch;

use std::time::Duration;

pub use group::Group;
pub(crate) use group::{check_distinct, untyped};
pub use hccl::{Communicator, ReduceOp};
pub(crate) use member::groups_with;
pub use member::{Membership, get, join};
use serde::{Deserialize, Serialize};

/// The settings of a new group. Give every member the same ones. They serialize, for other
/// processes of the same build.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct GroupOptions(hccl::Options);

impl GroupOptions {
    /// A timeout of five minutes, and HCCL's own defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time allowed for the members to meet, and for each operation.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// See [`hccl::Options::check`].
    pub fn check(self, check: bool) -> Self {
        Self(self.0.check(check))
    }

    /// See [`hccl::Options::buffer_size_mb`].
    pub fn buffer_size_mb(self, megabytes: u32) -> Self {
        Self(self.0.buffer_size_mb(megabytes))
    }

    /// See [`hccl::Options::deterministic`].
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self(self.0.deterministic(deterministic))
    }
}

/// Held while the steps of one transfer by HCCL, or of one weight sync, are submitted. Every actor then gets the
/// transfers in the same order, so no send waits for a receive that is queued behind another send.
pub(crate) static SUBMISSION_ORDER: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
