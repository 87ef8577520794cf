//! A group, as one of its actors sees it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use hccl::Communicator;
use parking_lot::Mutex;
use ray_actor::ActorId;
use uuid::Uuid;

use super::GroupOptions;
use super::rendezvous::{Meeting, MeetingPointHandle, Participant};
use super::watch::{self, Peer};
use crate::{Error, Result, job};

/// The groups that this actor is in, by name.
static GROUPS: Mutex<BTreeMap<String, Arc<Joined>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub(crate) struct Joined {
    pub(crate) communicator: Communicator,
    /// By rank.
    pub(crate) peers: Vec<Peer>,
    /// Tells groups of one name apart, so that dropping an old one does not destroy its successor.
    pub(super) incarnation: Uuid,
}

/// This actor's place in a group that it [joined](join). Dropping it leaves the group.
#[derive(Debug)]
pub struct Membership(Arc<Joined>);

/// This actor's communicator for the group of this name.
pub fn get(name: &str) -> Result<Communicator> {
    let groups = GROUPS.lock();
    groups.get(name).map(|joined| joined.communicator.clone()).ok_or_else(|| {
        Error::invalid(format!(
            "this actor is in no group named {name:?}, only in {:?}. Create the group, and keep \
             its `Group` or `Membership` while it is in use",
            groups.keys()
        ))
    })
}

/// Joins a group from inside an actor, on the NPU that Ray assigned. Every rank calls this.
pub fn join(
    name: &str,
    rank: usize,
    world_size: usize,
    options: &GroupOptions,
) -> Result<Membership> {
    enter(name, rank, world_size, options, None, Uuid::new_v4()).map(Membership)
}

pub(super) fn enter(
    name: &str,
    rank: usize,
    world_size: usize,
    options: &GroupOptions,
    point: Option<MeetingPointHandle>,
    incarnation: Uuid,
) -> Result<Arc<Joined>> {
    if rank >= world_size {
        return Err(Error::invalid(format!(
            "group {name:?} of {world_size} has no rank {rank}. Ranks count from 0"
        )));
    }
    let (ray, actor, device) = (job::context()?.ray().clone(), job::own_actor()?, job::device()?);

    if let Some(earlier) = named(name) {
        earlier.check_ranks(&ray, 0..earlier.peers.len());
        if earlier.communicator.health_check().is_ok() {
            return Err(Error::invalid(format!(
                "this actor is already in a working group named {name:?}. Drop that one first, \
                 or choose another name"
            )));
        }
        leave(name, earlier.incarnation)?;
    }

    let _wait = deadline::waits::begin(format!("the other ranks to join group {name:?}"));
    let peer = Peer { actor, restarts: ray.actor_status(actor)?.restarts };
    let mut meeting =
        Meeting::new(ray.clone(), Participant { rank, world_size, peer }, name, point);
    let communicator = Communicator::new(device, &mut meeting, &options.0.clone().name(name))?;
    let joined =
        Arc::new(Joined { communicator, peers: std::mem::take(&mut meeting.peers), incarnation });
    watch::start(ray, &joined)?;
    GROUPS.lock().insert(name.to_owned(), Arc::clone(&joined));
    Ok(joined)
}

/// Waits for the group's queued operations, and destroys it. It may be repeated.
pub(super) fn leave(name: &str, incarnation: Uuid) -> Result<()> {
    let mut groups = GROUPS.lock();
    let is_current = groups.get(name).is_some_and(|joined| joined.incarnation == incarnation);
    let left = is_current.then(|| groups.remove(name)).flatten();
    drop(groups);
    Ok(left.map_or(Ok(()), |joined| joined.communicator.destroy())?)
}

pub(super) fn named(name: &str) -> Option<Arc<Joined>> {
    GROUPS.lock().get(name).cloned()
}

/// The working groups that hold both this actor and `other`, by name, each with its rank there.
pub(crate) fn groups_with(other: ActorId) -> Vec<(Arc<Joined>, usize)> {
    let groups: Vec<_> = GROUPS.lock().values().cloned().collect();
    let working = groups.into_iter().filter(|joined| joined.communicator.health_check().is_ok());
    let with_rank = |joined: Arc<Joined>| {
        let rank = joined.peers.iter().position(|peer| peer.actor == other)?;
        Some((joined, rank))
    };
    working.filter_map(with_rank).collect()
}

impl Deref for Membership {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.0.communicator
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // A drop must not wait for peers. `synchronize` first to finish queued operations.
        self.0.communicator.poison("this actor left the group");
        let _ = leave(self.0.communicator.name(), self.0.incarnation);
    }
}
