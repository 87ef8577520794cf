//! Keeps a communicator from being destroyed under a call that uses it.
//!
//! Each call holds a [`Pass`]. [`Gate::shut`] lets no more in, and destroys the communicator once
//! the last has left. There is one exception, because nothing else ends a wait for a peer's links:
//! HCCL allows destruction during link set-up, and answers "busy" during the rest of a call. But it
//! learns of a call only some way into it. So a call is interrupted only if it is of a kind that
//! HCCL tracks, has outlasted a grace period, and is asleep, as a thread on its way in is not.

use std::fs;
use std::path::PathBuf;

#[cfg(test)]
use testkit::model::{Mutex, thread};
#[cfg(not(test))]
use {parking_lot::Mutex, std::thread};

use crate::background::POLL;
use crate::{Error, Result};

// These count polls, so that a process which was frozen meanwhile still gives its calls their time.
const WAKE_EVERY: u32 = if cfg!(test) { 1 } else { 20 };
const GRACE: u32 = 5 * WAKE_EVERY;
const PATIENCE: u32 = 40 * WAKE_EVERY;

/// Tells whether a call may be interrupted now.
pub(crate) type Interruptible = Box<dyn Fn() -> bool + Send>;

#[derive(Default)]
pub(crate) struct Gate {
    calls: Mutex<Calls>,
    /// How the destruction went, once there has been one. Locked for the whole of `shut`.
    destroyed: Mutex<Option<Result<()>>>,
}

#[derive(Default)]
struct Calls {
    is_shut: bool,
    count: usize,
    /// Belongs to one of the calls. There is no second, as operations are queued one at a time.
    interruptible: Option<Interruptible>,
}

pub(crate) struct Pass<'a> {
    gate: &'a Gate,
    is_interruptible: bool,
}

/// What came of an attempt to destroy the communicator.
pub(crate) enum Attempt {
    Busy,
    /// Even after a failure it may be half destroyed, so there is no further attempt.
    Over(Result<()>),
}

impl Gate {
    /// `None` once the gate is shut.
    pub(crate) fn enter(&self, interruptible: Option<Interruptible>) -> Option<Pass<'_>> {
        let (mut calls, is_interruptible) = (self.calls.lock(), interruptible.is_some());
        if calls.is_shut {
            return None;
        }
        calls.count += 1;
        if is_interruptible {
            calls.interruptible = interruptible;
        }
        Some(Pass { gate: self, is_interruptible })
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.calls.lock().is_shut
    }

    /// Succeeds once the communicator is destroyed and every call has left.
    ///
    /// `abort` empties the stream, which wakes a call that waits for it. It also runs before
    /// `destroy`, since a call may have queued more meanwhile.
    pub(crate) fn shut(&self, abort: &dyn Fn(), destroy: impl Fn() -> Attempt) -> Result<()> {
        self.calls.lock().is_shut = true;
        let mut destroyed = self.destroyed.lock();
        for poll in 0..PATIENCE {
            let calls = self.calls.lock();
            let is_empty = calls.count == 0;
            let may_interrupt = poll >= GRACE
                && calls.count == 1
                && calls.interruptible.as_ref().is_some_and(|is_interruptible| is_interruptible());
            drop(calls);
            if destroyed.is_none() && (is_empty || may_interrupt) {
                abort();
                if let Attempt::Over(result) = destroy() {
                    *destroyed = Some(result);
                }
            } else if !is_empty && poll.is_multiple_of(WAKE_EVERY) {
                abort();
            }
            match &*destroyed {
                Some(result) if is_empty || result.is_err() => return result.clone(),
                _ => thread::sleep(POLL),
            }
        }
        Err(Error::stuck("an earlier call on the communicator has not returned"))
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut calls = self.gate.calls.lock();
        calls.count -= 1;
        if self.is_interruptible {
            calls.interruptible = None;
        }
    }
}

/// Lets the calling thread be interrupted while the kernel shows it asleep.
pub(crate) fn while_asleep() -> Option<Interruptible> {
    let stat: PathBuf = fs::canonicalize("/proc/thread-self/stat").ok()?;
    // The state follows the thread's name, which is in brackets and may contain anything.
    let is_asleep = |stat: String| stat.rsplit_once(") ").is_some_and(|(_, s)| s.starts_with('S'));
    Some(Box::new(move || fs::read_to_string(&stat).is_ok_and(is_asleep)))
}

#[cfg(test)]
mod model;
