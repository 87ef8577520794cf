//! Notices that this process was stopped.
//!
//! A datasystem worker takes a client that is silent for long enough for dead, and reuses the
//! memory that it holds. If that client was only frozen, it then reads other bytes, with no error.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

const TICK: Duration = Duration::from_millis(250);
/// Less than any `client_dead_timeout_s` that a worker could be run with.
const LONGEST_SAFE_PAUSE: Duration = Duration::from_secs(2);
const MOST_TRIES: usize = 3;

/// Runs `work` until the process is not stopped for long meanwhile.
pub fn without_pause<T, E: From<Error>>(mut work: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    for _ in 0..MOST_TRIES {
        if let (outcome, false) = watch(&mut work)? {
            return outcome;
        }
    }
    Err(ErrorKind::TimedOut
        .because("this process was frozen during each try. Try again when it can run")
        .into())
}

fn watch<T>(work: impl FnOnce() -> T) -> Result<(T, bool)> {
    let ((running, ended), mut last) = (mpsc::channel::<()>(), Instant::now());
    let watcher = move || loop {
        let goes_on = ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout);
        let now = Instant::now();
        let was_paused = now - std::mem::replace(&mut last, now) > LONGEST_SAFE_PAUSE;
        if was_paused || !goes_on {
            return was_paused;
        }
    };
    let watcher =
        thread::Builder::new().name("weights-pause".into()).spawn(watcher).map_err(|error| {
            ErrorKind::Other
                .because(format!("cannot start a thread: {error}. Raise the process limit"))
        })?;
    let output = work();
    drop(running);
    Ok((output, watcher.join().unwrap_or(true)))
}
