//! What this process's threads are waiting for, so that a blocked process can be asked, and can say
//! so by itself.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A wait is logged after so long, and then whenever its time has tripled.
const LONG: Duration = Duration::from_secs(10);
/// A thread that is between two steps has no reason to give, so its line is put off for so long.
const TIME_FOR_REASON: Duration = Duration::from_secs(1);

static WAITS: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

struct Entry {
    what: String,
    since: Instant,
    thread: ThreadId,
    logged_after: Option<Duration>,
}

/// Keeps a wait in the list, until it is dropped.
#[derive(Debug)]
#[must_use = "the wait is listed only while this lives"]
pub struct Wait(u64);

/// Lists a wait. `what` completes the words "waiting for".
pub fn begin(what: String) -> Wait {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (number, thread) = (NEXT.fetch_add(1, Ordering::Relaxed), thread::current().id());
    WAITS.lock().insert(number, Entry { what, since: Instant::now(), thread, logged_after: None });
    Wait(number)
}

/// Each wait with how long it has lasted, from the oldest.
pub fn current() -> Vec<(String, Duration)> {
    WAITS.lock().values().map(|wait| (wait.what.clone(), wait.since.elapsed())).collect()
}

/// Each line has what the wait's thread has begun to wait for since, which is the reason.
pub(crate) fn log_long_ones() {
    // In a forked child, the lock may never be free.
    let Some(mut waits) = WAITS.try_lock() else { return };
    // A logger may block, and another thread may have a pulse to keep up.
    let is_due = |wait: &Entry| {
        wait.logged_after.is_some_and(|time| time <= wait.since.elapsed())
            && wait.thread == thread::current().id()
    };
    let Some((&number, wait)) = waits.iter_mut().find(|(_, wait)| is_due(wait)) else { return };
    let (time, thread) = (wait.since.elapsed(), wait.thread);
    let reasons = waits.range(number + 1..).filter(|(_, later)| later.thread == thread);
    let reasons = Vec::from_iter(reasons.map(|(_, later)| &later.what[..])).join(", and so for ");
    let Some(wait) = waits.get_mut(&number) else { return };
    if reasons.is_empty() && Some(time - TIME_FOR_REASON) < wait.logged_after {
        return;
    }
    wait.logged_after = Some(3 * time);
    let because = if reasons.is_empty() { "" } else { ". It is waiting for " };
    let line = format!("{} has lasted {} s{because}{reasons}", wait.what, time.as_secs());
    drop(waits);
    crate::log::warn(&line);
}

impl Wait {
    /// Has it logged if it lasts long.
    pub fn logged(self) -> Self {
        WAITS.lock().entry(self.0).and_modify(|wait| wait.logged_after = Some(LONG));
        self
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        WAITS.lock().remove(&self.0);
    }
}
