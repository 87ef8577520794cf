//! Keeping threads out of CANN while the process exits.
//!
//! CANN's exit handlers tear it down without waiting for its callers, and our threads may still be
//! polling then. Handlers run in the reverse order of their registration, so ours runs first.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// Calls take microseconds, unless they wait for a peer, and the exit cannot wait for that.
const PATIENCE: Duration = Duration::from_millis(250);
const EXITING: usize = 1 << (usize::BITS - 1);

/// The number of live [`Visit`]s, plus `EXITING`.
static VISITS: AtomicUsize = AtomicUsize::new(0);

/// Held around calls to CANN. An exit waits a moment for it.
#[derive(Debug)]
pub struct Visit(());

impl Visit {
    /// `None` once the process is exiting.
    #[inline]
    pub fn begin() -> Option<Self> {
        let (before, visit) = (VISITS.fetch_add(1, Ordering::Acquire), Self(()));
        (before < EXITING).then_some(visit)
    }
}

impl Drop for Visit {
    #[inline]
    fn drop(&mut self) {
        VISITS.fetch_sub(1, Ordering::Release);
    }
}

/// Ends all visits before the exit handlers of whatever part of CANN has started so far.
pub fn guard_exit() {
    extern "C" fn end_visits() {
        let is_first = VISITS.fetch_or(EXITING, Ordering::AcqRel) < EXITING;
        let deadline = Instant::now() + PATIENCE;
        while is_first && VISITS.load(Ordering::Acquire) > EXITING && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler takes nothing and cannot unwind.
    unsafe { libc::atexit(end_visits) };
}
