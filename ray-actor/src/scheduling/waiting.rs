//! Lets a request wait for a node that has not joined yet, without ever reaching an unusable one.
//!
//! A selector is fixed when a request is submitted, so it can't list a later node. Instead:
//!
//! 1. The request is submitted into a placement group that does not exist yet. No node has that
//!    group's resources, so Ray keeps the request waiting.
//! 2. Once its arguments are ready, a group with the same resources is [reserved](super::reserving)
//!    as any is. Reserving earlier could take resources from the calls that make those arguments.
//! 3. That group is replaced with the one that the request waits for, and the request starts.
//! 4. The group is removed when the actor is dead, or the function has its result.

use std::sync::Arc;
use std::{slice, thread};

use super::bundles::{Bundles, Strategy};
use super::reserving::{Attempt, POLL, Reserver};
use super::resources::Request;
use crate::error::{ErrorKind, Result};
use crate::ids::{ActorId, Id};
use crate::native::Native;
use crate::records::{self, ActorState};
use crate::reference::Reference;
use crate::work_list::WorkList;

/// Bounds the load on the head. Later requests get their turn as earlier ones start.
const MOST_ATTEMPTS: usize = 256;

/// What has been submitted into a group that does not exist yet.
#[derive(Debug)]
pub(crate) enum Waiter {
    Actor(ActorId),
    Function(Arc<Reference>),
}

/// A request that is to be submitted into such a group.
#[derive(Debug)]
pub(crate) struct Deferred {
    pub(crate) group_id: Id,
    pub(crate) request: Request,
    /// Those that are not known to be ready.
    pub(crate) arguments: Vec<Arc<Reference>>,
}

#[derive(Debug)]
pub(super) struct Waiting {
    waiter: Waiter,
    deferred: Deferred,
    attempt: Option<Attempt>,
    group: Option<Bundles>,
}

impl Waiting {
    pub(super) fn new(waiter: Waiter, deferred: Deferred) -> Self {
        Self { waiter, deferred, attempt: None, group: None }
    }

    fn needs_group(&mut self) -> bool {
        self.deferred.arguments.retain(|argument| !argument.is_ready());
        self.group.is_none() && self.deferred.arguments.is_empty()
    }

    fn has_ended(&self, native: &Native) -> bool {
        match &self.waiter {
            Waiter::Function(result) => result.is_ready(),
            Waiter::Actor(actor) => match records::actor_status(native, actor) {
                Ok(status) => status.state == ActorState::Dead,
                Err(error) => error.kind() == ErrorKind::Connection,
            },
        }
    }

    fn advance(&mut self, reserver: &Reserver) -> Result<()> {
        let Deferred { group_id, request, .. } = &self.deferred;
        let bundles = slice::from_ref(request);
        if let Some(reserved) = reserver.advance(&mut self.attempt, bundles, Strategy::Pack)? {
            self.group = reserver.rename(reserved, group_id, request)?;
        }
        Ok(())
    }
}

/// Takes every request of `list` through its steps, until none is left.
pub(super) fn serve(list: &WorkList<Waiting>, native: &Native, reserver: &Reserver) {
    let mut all = Vec::new();
    while list.refill(&mut all) {
        all.retain(|one| !one.has_ended(native));
        let unplaced = all.iter_mut().filter_map(|one| one.needs_group().then_some(one));
        // A step that fails is tried again in the next round.
        unplaced.take(MOST_ATTEMPTS).for_each(|one| drop(one.advance(reserver)));
        thread::sleep(POLL);
    }
}
