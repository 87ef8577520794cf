//! Runs callbacks when objects become ready. Its thread lives while any callback is pending.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::native::Native;
use crate::reference::Reference;
use crate::work_list::WorkList;

/// How long a new entry may go unwatched.
const SLICE: Duration = Duration::from_millis(10);

struct Pending {
    awaited: Vec<Arc<Reference>>,
    then: Box<dyn FnOnce() + Send>,
}

#[derive(Debug)]
pub(crate) struct Reactor {
    native: Arc<Native>,
    pending: WorkList<Pending>,
}

impl Reactor {
    pub(crate) fn new(native: &Arc<Native>) -> Arc<Self> {
        Arc::new(Self { native: Arc::clone(native), pending: WorkList::new() })
    }

    /// Calls `then` once all of `awaited` are ready, or the connection closes.
    pub(crate) fn when_ready(
        self: &Arc<Self>,
        awaited: Vec<Arc<Reference>>,
        then: impl FnOnce() + Send + 'static,
    ) {
        let (entry, reactor) = (Pending { awaited, then: Box::new(then) }, Arc::clone(self));
        self.pending.push(entry, "ray-refs", move || reactor.watch());
    }

    fn watch(&self) {
        let mut pending = Vec::new();
        while self.pending.refill(&mut pending) {
            let ids: Vec<_> =
                pending.iter().flat_map(|entry| &entry.awaited).map(|one| &*one.id).collect();
            let ready = self.native.wait(&ids, 1, SLICE);
            for entry in &mut pending {
                entry
                    .awaited
                    .retain(|one| ready.as_ref().is_ok_and(|ready| !ready.contains(&one.id)));
            }
            // A callback may run the caller's code, whose panic must not strand the others.
            pending
                .extract_if(.., |entry| entry.awaited.is_empty())
                .for_each(|entry| drop(catch_unwind(AssertUnwindSafe(entry.then))));
        }
    }
}
