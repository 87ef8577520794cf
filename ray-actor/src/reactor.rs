//! Runs callbacks when objects become ready.
//!
//! Ray is asked once to report each object, and the `ray-refs` thread counts that report against
//! everyone who waits for it. So the work for one object does not depend on how many are awaited.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{ErrorKind, Result};
use crate::ids::Id;
use crate::native::Native;
use crate::reference::Reference;

pub(crate) struct Reactor {
    native: Arc<Native>,
    /// `None` once the connection has closed.
    watched: Mutex<Option<HashMap<Id, Watched>>>,
}

struct Watched {
    reference: Arc<Reference>,
    waiters: Vec<Arc<Countdown>>,
}

struct Countdown {
    lacking: AtomicUsize,
    then: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

/// Calls a callback off when it is dropped.
pub(crate) struct Watch(Arc<Countdown>);

impl Reactor {
    pub(crate) fn start(native: &Arc<Native>) -> Result<Arc<Self>> {
        let watched = Mutex::new(Some(HashMap::new()));
        let reactor = Arc::new(Self { native: Arc::clone(native), watched });
        let (news, own) = (native.unread_news.lock().take(), Arc::clone(&reactor));
        let serve = move || news.into_iter().for_each(|news| own.serve(&news));
        deadline::spawn("ray-refs", serve).map(|_| reactor).map_err(|error| {
            native.close();
            ErrorKind::Other.because(error.to_string())
        })
    }

    /// Calls `then` once all of `awaited` are ready, or the connection closes. It must be quick.
    pub(crate) fn when_all(
        &self,
        awaited: &[Arc<Reference>],
        then: impl FnOnce() + Send + 'static,
    ) {
        self.count(awaited, awaited.len(), Box::new(then));
    }

    /// Like [`Reactor::when_all`], for `needed` of them and for as long as the result is kept.
    pub(crate) fn when(
        &self,
        awaited: &[Arc<Reference>],
        needed: usize,
        then: impl FnOnce() + Send + 'static,
    ) -> Watch {
        Watch(self.count(awaited, needed, Box::new(then)))
    }

    /// Blocks until `needed` of `awaited` are ready, or the time is up.
    pub(crate) fn wait(&self, awaited: &[Arc<Reference>], needed: usize, timeout: Duration) {
        let (tell, told) = mpsc::channel::<()>();
        let _watch = self.when(awaited, needed, move || drop(tell));
        let _ = told.recv_timeout(timeout);
    }

    fn count(
        &self,
        awaited: &[Arc<Reference>],
        needed: usize,
        then: Box<dyn FnOnce() + Send>,
    ) -> Arc<Countdown> {
        // The extra one keeps it from ending before all are watched, and ends it if none is needed.
        let lacking = AtomicUsize::new(needed.min(awaited.len()) + 1);
        let countdown = Arc::new(Countdown { lacking, then: Mutex::new(Some(then)) });
        for reference in awaited {
            if !self.watch(reference, &countdown) {
                reference.note_ready();
                countdown.tick();
            }
        }
        countdown.tick();
        countdown
    }

    /// Gives false if there is nothing to wait for.
    fn watch(&self, reference: &Arc<Reference>, countdown: &Arc<Countdown>) -> bool {
        let mut guard = self.watched.lock();
        // Look under the lock: news of it that is sent from now on will find the entry.
        let Some(watched) = guard.as_mut().filter(|_| !reference.was_seen_ready()) else {
            return false;
        };
        let is_new = !watched.contains_key(&reference.id);
        let new = || Watched { reference: Arc::clone(reference), waiters: Vec::new() };
        let waiters = &mut watched.entry(reference.id.clone()).or_insert_with(new).waiters;
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| waiter.then.lock().is_some());
            waiters.reserve(waiters.len());
        }
        waiters.push(Arc::clone(countdown));
        drop(guard);
        if is_new && reference.is_in_ray {
            // This fails only if the connection is closing, which wakes everyone.
            let _ = self.native.watch(&reference.id);
        }
        true
    }

    fn serve(&self, news: &Receiver<Option<Id>>) {
        while let Ok(Some(id)) = news.recv() {
            let ready = self.watched.lock().as_mut().and_then(|watched| watched.remove(&id));
            ready.into_iter().for_each(Watched::finish);
        }
        let all = self.watched.lock().take();
        all.into_iter().flat_map(HashMap::into_values).for_each(Watched::finish);
    }
}

impl Watched {
    fn finish(self) {
        self.reference.note_ready();
        self.waiters.iter().for_each(|waiter| waiter.tick());
    }
}

impl Countdown {
    fn tick(&self) {
        let before =
            self.lacking.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| n.checked_sub(1));
        let then = (before == Ok(1)).then(|| self.then.lock().take()).flatten();
        // A callback may run the caller's code, whose panic must not strand the others.
        drop(then.map(|then| catch_unwind(AssertUnwindSafe(then))));
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let then = self.0.then.lock().take();
        drop(then);
    }
}
