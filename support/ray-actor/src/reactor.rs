//! Runs callbacks when objects become ready. Its thread lives while any is pending.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use parking_lot::Mutex;

use crate::object::Reference;

/// How long a new entry may go unwatched.
const SLICE: Duration = Duration::from_millis(10);

struct Pending {
    awaited: Vec<Arc<Reference>>,
    then: Box<dyn FnOnce() + Send>,
}

/// `Some` while the thread runs.
#[derive(Default)]
pub(crate) struct Reactor(Mutex<Option<Vec<Pending>>>);

/// Calls `then` once all of `awaited`, which is not empty, are ready, or the connection closes.
pub(crate) fn when_ready(awaited: Vec<Arc<Reference>>, then: impl FnOnce() + Send + 'static) {
    let Some(session) = awaited.first().map(|first| Arc::clone(&first.session)) else { return };
    let entry = Pending { awaited, then: Box::new(then) };
    let mut queue = session.reactor.0.lock();
    if let Some(queue) = &mut *queue {
        return queue.push(entry);
    }
    *queue = Some(vec![entry]);
    drop(queue);

    let own = Arc::clone(&session);
    let watch = move || {
        let mut pending = Vec::new();
        while own.reactor.refill(&mut pending) {
            let ids: Vec<_> =
                pending.iter().flat_map(|entry| &entry.awaited).map(|one| &*one.id).collect();
            let ready = own.native.wait(&ids, 1, SLICE);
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
    };
    if thread::Builder::new().name("ray-refs".to_owned()).spawn(watch.clone()).is_err() {
        watch();
    }
}

impl Reactor {
    /// Moves new entries to `pending`. If it stays empty, the thread must end.
    fn refill(&self, pending: &mut Vec<Pending>) -> bool {
        let mut queue = self.0.lock();
        pending.extend(queue.take().into_iter().flatten());
        *queue = (!pending.is_empty()).then(Vec::new);
        queue.is_some()
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reactor")
    }
}
