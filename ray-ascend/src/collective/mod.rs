//! HCCL groups of actors.
//!
//! The driver [creates](Group::create) a group over a list of actors, or each actor [joins](join)
//! it. Either way a member [gets](get) its [`Communicator`] by the group's name.
//!
//! When a member dies, the others' operations fail within seconds. The group can then be made
//! again under the same name.

mod group;
mod member;
mod rendezvous;
mod watch;

use std::time::Duration;

pub use group::Group;
pub(crate) use group::check_distinct;
pub use hccl::{Communicator, ReduceOp};
pub(crate) use member::{Joined, groups_with};
pub use member::{Membership, get, join};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Result, Tensor};

/// Held while the steps of one transfer or sync are submitted. They are then queued in one order
/// on every actor, so none waits for a later one, though HCCL buffers nothing.
pub(crate) static SUBMISSION_ORDER: Mutex<()> = Mutex::new(());

/// HCCL pairs operations by position alone. So each of ours carries its id, and ends here if the
/// one that arrived was another's.
pub(crate) fn check_pairing(group: &Communicator, expected: Uuid, arrived: &Tensor) -> Result<()> {
    if arrived.to_bytes()? != expected.as_bytes() {
        group.poison(
            "two transfers were mixed up. Make a group's transfers from one process, between \
             actors that run one call at a time",
        );
    }
    Ok(group.health_check()?)
}

/// The settings of a new group. Give every member the same ones. They serialize, for other
/// processes of the same build.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct GroupOptions {
    timeout: Duration,
    check: bool,
    buffer_size_mb: Option<u32>,
    deterministic: Option<bool>,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            check: false,
            buffer_size_mb: None,
            deterministic: None,
        }
    }
}

impl GroupOptions {
    /// A timeout of five minutes, and HCCL's own defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The time allowed for the members to meet, and for each operation.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// See [`hccl::Options::check`].
    pub fn check(self, check: bool) -> Self {
        Self { check, ..self }
    }

    /// See [`hccl::Options::buffer_size_mb`].
    pub fn buffer_size_mb(self, megabytes: u32) -> Self {
        Self { buffer_size_mb: Some(megabytes), ..self }
    }

    /// See [`hccl::Options::deterministic`].
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic: Some(deterministic), ..self }
    }

    fn for_hccl(&self, name: &str) -> hccl::Options {
        let mut options = hccl::Options::new().name(name).timeout(self.timeout).check(self.check);
        if let Some(megabytes) = self.buffer_size_mb {
            options = options.buffer_size_mb(megabytes);
        }
        if let Some(deterministic) = self.deterministic {
            options = options.deterministic(deterministic);
        }
        options
    }
}
