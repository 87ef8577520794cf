//! Keeps a process that is frozen, as by a debugger, from reading or writing other objects.
//!
//! The datasystem takes a client that is silent for `client_dead_timeout_s` for dead, and reuses
//! the memory that it holds. The workers that we start are mended to wait for as long as the
//! process exists, so their clients need nothing of this module. On any other worker:
//!
//! - Room is [anchored](super::anchor) before it is written, so that it is not reused.
//! - A copy out of the store is made again if the process was stopped meanwhile.

use std::mem;
use std::time::{Duration, Instant};

use deadline::Background;

use super::Connection;
use crate::{Error, ErrorKind, Result};

const TICK: Duration = Duration::from_millis(250);
/// The least `client_dead_timeout_s` that a worker accepts, less the time between two heartbeats.
const LONGEST_SAFE_PAUSE: Duration = Duration::from_secs(2);
const MOST_TRIES: usize = 3;

impl Connection {
    pub(crate) fn without_pause<T, E: From<Error>>(
        &self,
        mut copy: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        if self.worker().waits_for_frozen_clients {
            return copy();
        }
        for _ in 0..MOST_TRIES {
            if let (outcome, false) = watch(&mut copy)? {
                return outcome;
            }
        }
        let message = "this process was frozen during each try, so what it read may be wrong. Try \
                       again when it can run";
        Err(ErrorKind::TimedOut.because(message).into())
    }
}

/// Runs `work`, and says whether the process was stopped for long meanwhile.
fn watch<T>(work: impl FnOnce() -> T) -> Result<(T, bool)> {
    let mut last = Instant::now();
    let watcher = Background::start("yr-pause", move |stop| {
        loop {
            let is_last = stop.comes_within(TICK);
            let now = Instant::now();
            let was_paused = now - mem::replace(&mut last, now) > LONGEST_SAFE_PAUSE;
            if was_paused || is_last {
                return was_paused;
            }
        }
    })?;
    let output = work();
    Ok((output, watcher.finish().unwrap_or(true)))
}
