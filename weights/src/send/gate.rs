//! Holds a trainer's lanes back until every worker has accepted the call, but not for a lost one.
//! It holds them again at their end, until the trainers have confirmed the call.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::watch::{TICK, Watch};
use crate::Result;

/// A worker that is in the call may need this long to plan.
const TIME_TO_PLAN: Duration = Duration::from_secs(30);

/// How far a worker has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Absent,
    Planning,
    /// It has accepted the call, or is lost.
    Settled,
}

#[derive(Debug)]
pub(super) struct Gate {
    /// How long the others wait for an absent worker.
    grace: Duration,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    workers: Vec<Stage>,
    first_arrival: Option<Instant>,
    is_open: bool,
    is_confirmed: bool,
}

impl Gate {
    pub(super) fn new(workers: usize, grace: Duration) -> Self {
        let state = Mutex::new(State { workers: vec![Stage::Absent; workers], ..State::default() });
        Self { grace, state, changed: Condvar::new() }
    }

    pub(super) fn note(&self, worker: usize, stage: Stage) {
        self.state.lock().workers[worker] = stage;
        self.changed.notify_all();
    }

    pub(super) fn confirm(&self, has_succeeded: bool) {
        self.state.lock().is_confirmed = has_succeeded;
        self.changed.notify_all();
    }

    pub(super) fn wait_until_confirmed(&self, watch: &Watch) -> Result<()> {
        let mut state = self.state.lock();
        while !state.is_confirmed {
            watch.check()?;
            self.changed.wait_for(&mut state, TICK);
        }
        Ok(())
    }

    /// Whether some worker may have begun to write.
    pub(super) fn is_open(&self) -> bool {
        self.state.lock().is_open
    }

    /// It waits for well under the `silence` that this worker bears.
    pub(super) fn pass(&self, worker: usize, silence: Duration, watch: &Watch) -> Result<()> {
        self.note(worker, Stage::Settled);
        let mut state = self.state.lock();
        let first_arrival = *state.first_arrival.get_or_insert_with(Instant::now);
        let patience = |stage: &Stage| match stage {
            Stage::Absent => self.grace.min(silence / 2),
            Stage::Planning => self.grace.max(TIME_TO_PLAN).min(silence / 2),
            Stage::Settled => Duration::ZERO,
        };
        loop {
            watch.check()?;
            let waited = first_arrival.elapsed();
            state.is_open |= state.workers.iter().all(|stage| waited >= patience(stage));
            if state.is_open {
                return Ok(());
            }
            self.changed.wait_for(&mut state, TICK);
        }
    }
}
