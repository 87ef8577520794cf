//! Notices a member's death, which HCCL would only do at its timeout.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use ray_actor::{ActorId, ActorState, Ray};
use serde::{Deserialize, Serialize};

use super::member::Joined;
use crate::{Error, Result};

const INTERVAL: Duration = Duration::from_millis(500);
/// Bounds each member's load on the cluster's head. In a larger group, each round checks the next
/// peers.
const PEERS_PER_INTERVAL: usize = 16;

/// An actor, between two of its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub(crate) actor: ActorId,
    pub(super) restarts: u64,
}

impl Peer {
    pub(super) fn is_alive(&self, ray: &Ray) -> bool {
        ray.actor_status(self.actor).map_or(true, |status| {
            // An actor that joins in its `new` is still starting, or restarting.
            status.state != ActorState::Dead && status.restarts == self.restarts
        })
    }
}

impl Joined {
    /// Poisons the communicator if one of these ranks has died.
    pub(super) fn check_ranks(&self, ray: &Ray, mut ranks: impl Iterator<Item = usize>) {
        if let Some(rank) = ranks.find(|&rank| !self.peers[rank].is_alive(ray)) {
            let actor = self.peers[rank].actor;
            self.communicator.poison(&format!("rank {rank} (actor {actor}) died"));
        }
    }
}

/// Watches until the group is left or has failed.
pub(super) fn start(ray: Ray, joined: &Arc<Joined>) -> Result<()> {
    let (rank, world_size) = (joined.communicator.rank(), joined.peers.len());
    let mut others = (1..world_size).map(move |step| (rank + step) % world_size).cycle();
    let joined: Weak<_> = Arc::downgrade(joined);
    let watch = move || {
        while let Some(joined) =
            joined.upgrade().filter(|joined| joined.communicator.health_check().is_ok())
        {
            joined.check_ranks(&ray, others.by_ref().take(PEERS_PER_INTERVAL.min(world_size - 1)));
            drop(joined);
            thread::sleep(INTERVAL);
        }
    };
    deadline::spawn("group-watch", watch).map(drop).map_err(|error| Error::Other(error.to_string()))
}
