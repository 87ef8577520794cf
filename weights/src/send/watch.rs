//! What ends the waits of one call, in all of its threads.

use std::panic::AssertUnwindSafe;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use parking_lot::Mutex;

use super::{Means, TIME_TO_TELL};
use crate::{Error, ErrorKind, Result};

/// A thread that waits looks this often whether the call has failed.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// A peer may need a moment for its copies, however short the caller's wait is.
const SHORTEST_SILENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Watch {
    /// How long a peer that has come may then say nothing.
    pub(super) silence: Duration,
    /// When the wait for the other side to come ends.
    pub(super) give_up: Instant,
    deadline: Option<Instant>,
    failure: Mutex<Option<Error>>,
}

impl Watch {
    pub(super) fn of(means: Means) -> Self {
        Self::new(means.wait, means.deadline)
    }

    /// For telling the other side of a call that will not be made.
    pub(super) fn for_telling() -> Self {
        Self::new(TIME_TO_TELL, None)
    }

    fn new(wait: Duration, deadline: Option<Instant>) -> Self {
        let (silence, give_up) = (wait.max(SHORTEST_SILENCE), deadline::after(wait));
        Self { silence, give_up, deadline, failure: Mutex::default() }
    }

    /// Fails the whole call, and says whether this is its first failure.
    pub(super) fn fail(&self, error: &Error) -> bool {
        let mut failure = self.failure.lock();
        let is_first = failure.is_none();
        failure.get_or_insert_with(|| error.clone());
        is_first
    }

    /// Passes `outcome` on. An error in it also fails the whole call.
    pub(super) fn vital<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|error| _ = self.fail(error))
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Fails if the call should end.
    pub(super) fn check(&self) -> Result<()> {
        if deadline::interrupt::check().is_err() {
            self.fail(&ErrorKind::TimedOut.because("the call was interrupted"));
        } else if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.fail(&ErrorKind::TimedOut.because("the caller's deadline passed. Allow longer"));
        }
        self.failure().map_or(Ok(()), Err)
    }

    /// Runs `lane` on each item and its place, each on a thread of its own. The caller's thread runs
    /// `meanwhile`, and then watches for an interrupt.
    pub(super) fn in_lanes<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        lane: impl Fn(usize, T) -> Result<()> + Sync,
        meanwhile: impl FnOnce(),
    ) -> Vec<Result<()>> {
        let (lane, (running, ended)) = (&lane, mpsc::channel::<()>());
        thread::scope(|scope| {
            let threads = Vec::from_iter(items.into_iter().enumerate().map(|(place, item)| {
                let (running, span) = (running.clone(), tracing::Span::current());
                let run = move || {
                    let _running = running;
                    let run = AssertUnwindSafe(|| span.in_scope(|| lane(place, item)));
                    // The other lanes must end before the caller's thread can pass a panic on.
                    panic::catch_unwind(run).unwrap_or_else(|panic| {
                        self.fail(&ErrorKind::Other.because("a thread has panicked"));
                        panic::resume_unwind(panic)
                    })
                };
                let thread = thread::Builder::new().name("weights-lane".into());
                let thread = thread.spawn_scoped(scope, run).map_err(deadline::Error::NoThread);
                self.vital(thread.map_err(Error::from))
            }));
            drop(running);
            meanwhile();
            while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                // The lanes see a failure at their own next look.
                let _ = self.check();
            }
            let outcomes = threads
                .into_iter()
                .map(|thread| thread?.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
            outcomes.collect()
        })
    }
}
