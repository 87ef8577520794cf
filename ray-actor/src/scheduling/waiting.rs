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

use super::Scheduler;
use super::bundles::{Bundles, Strategy};
use super::reserving::{Attempt, POLL};
use super::resources::Request;
use crate::error::{ErrorKind, Result};
use crate::ids::{ActorId, Id};
use crate::native::Native;
use crate::records::{self, ActorState};
use crate::reference::Reference;

/// Bounds the load on the head. Later requests get their turn as earlier ones start.
const MOST_ATTEMPTS: usize = 256;

/// What has been submitted into a group that does not exist yet.
pub(crate) enum Waiter {
    Actor(ActorId),
    Function(Arc<Reference>),
}

/// A request that is to be submitted into such a group.
pub(crate) struct Deferred {
    pub(crate) group_id: Id,
    pub(crate) request: Request,
    /// Those that are not known to be ready.
    pub(crate) arguments: Vec<Arc<Reference>>,
}

pub(super) struct Waiting {
    waiter: Waiter,
    deferred: Deferred,
    attempt: Option<Attempt>,
    group: Option<Bundles>,
}

impl Waiting {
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

    fn advance(&mut self, scheduler: &Scheduler) -> Result<()> {
        let Deferred { group_id, request, .. } = &self.deferred;
        let bundles = slice::from_ref(request);
        if let Some(reserved) = scheduler.advance(&mut self.attempt, bundles, Strategy::Pack)? {
            self.group = scheduler.rename(reserved, group_id, request)?;
        }
        Ok(())
    }
}

impl Scheduler {
    /// Leaves the request to the `ray-waiting` thread, which exists only while there are some.
    pub(crate) fn place_later(self: &Arc<Self>, waiter: Waiter, deferred: Deferred) {
        let request = Waiting { waiter, deferred, attempt: None, group: None };
        let mut waiting = self.waiting.lock();
        let has_thread = waiting.is_some();
        waiting.get_or_insert_default().push(request);
        drop(waiting);
        let own = Arc::clone(self);
        if !has_thread && deadline::spawn("ray-waiting", move || own.serve_waiting()).is_err() {
            self.serve_waiting();
        }
    }

    /// Takes every request through its steps, until none is left.
    fn serve_waiting(&self) {
        let mut all = Vec::new();
        while self.take_waiting(&mut all) {
            all.retain(|one| !one.has_ended(&self.native));
            let unplaced = all.iter_mut().filter_map(|one| one.needs_group().then_some(one));
            // A step that fails is tried again in the next round.
            unplaced.take(MOST_ATTEMPTS).for_each(|one| drop(one.advance(self)));
            thread::sleep(POLL);
        }
    }

    /// Moves new requests to the thread's `own`, and says whether that now has any.
    fn take_waiting(&self, own: &mut Vec<Waiting>) -> bool {
        let mut waiting = self.waiting.lock();
        own.extend(waiting.take().into_iter().flatten());
        *waiting = (!own.is_empty()).then(Vec::new);
        waiting.is_some()
    }
}
