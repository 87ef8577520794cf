//! What this process's threads are waiting for, so that a blocked process can be asked.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

static WAITS: Mutex<BTreeMap<u64, (String, Instant)>> = Mutex::new(BTreeMap::new());

/// Keeps a wait in the list, until it is dropped.
#[derive(Debug)]
#[must_use = "the wait is listed only while this lives"]
pub struct Wait(u64);

/// Lists a wait. `what` completes the words "waiting for".
pub fn begin(what: String) -> Wait {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    WAITS.lock().insert(number, (what, Instant::now()));
    Wait(number)
}

/// Each wait with how long it has lasted, from the oldest.
pub fn current() -> Vec<(String, Duration)> {
    WAITS.lock().values().map(|(what, since)| (what.clone(), since.elapsed())).collect()
}

impl Drop for Wait {
    fn drop(&mut self) {
        WAITS.lock().remove(&self.0);
    }
}
