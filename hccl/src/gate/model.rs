//! Checks the gate with a model checker: calls and destructions race in every order it can find.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use testkit::model::{AtomicBool, AtomicU64, check, thread};

use super::{Attempt, GRACE, Gate};
use crate::Result;

/// A communicator as HCCL sees it.
#[derive(Default)]
struct Communicator {
    gate: Gate,
    /// Calls that would touch freed memory if it were destroyed now.
    exposed_calls: AtomicU64,
    is_linking: Arc<AtomicBool>,
    has_queued_work: AtomicBool,
    destructions: AtomicU64,
}

impl Communicator {
    fn use_briefly(&self, queues: bool) {
        self.exposed_calls.fetch_add(1, SeqCst);
        assert_eq!(self.destructions.load(SeqCst), 0, "it is used after its destruction");
        self.has_queued_work.fetch_or(queues, SeqCst);
        self.exposed_calls.fetch_sub(1, SeqCst);
    }

    fn call(&self, queues: bool) {
        if let Some(_pass) = self.gate.enter(None) {
            self.use_briefly(queues);
        }
    }

    /// A call that blocks behind the work that it has queued, until an abort.
    fn fill_the_stream(&self) {
        if let Some(_pass) = self.gate.enter(None) {
            self.use_briefly(true);
            while self.has_queued_work.load(SeqCst) {
                thread::yield_now();
            }
        }
    }

    /// A first call, whose peer never comes.
    fn link(&self) {
        let is_linking = Arc::clone(&self.is_linking);
        if let Some(_pass) = self.gate.enter(Some(Box::new(move || is_linking.load(SeqCst)))) {
            self.use_briefly(false);
            self.is_linking.store(true, SeqCst);
            while self.is_linking.load(SeqCst) {
                thread::yield_now();
            }
        }
    }

    fn shut(&self) -> Result<()> {
        let outcome = self.gate.shut(&|| self.has_queued_work.store(false, SeqCst), || {
            assert_eq!(self.destructions.fetch_add(1, SeqCst), 0, "it is destroyed twice");
            assert_eq!(self.exposed_calls.load(SeqCst), 0, "it is destroyed under a call");
            assert!(!self.has_queued_work.load(SeqCst), "it is destroyed with work queued");
            self.is_linking.store(false, SeqCst);
            Attempt::Over(Ok(()))
        });
        if outcome.is_ok() {
            assert_eq!((self.destructions.load(SeqCst), self.gate.calls.lock().count), (1, 0));
        }
        outcome
    }
}

/// Races two callers against a poisoning and a `destroy`.
fn race(caller: fn(&Communicator)) {
    let communicator = Arc::new(Communicator::default());
    let jobs = [caller, |shared| shared.call(false), |shared| drop(shared.shut())];
    let threads = jobs.map(|job| {
        let shared = Arc::clone(&communicator);
        thread::spawn(move || job(&shared))
    });
    // The checker may starve a caller for longer than the gate waits, which is an error and safe.
    while communicator.shut().is_err() {
        thread::yield_now();
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_communicator_is_destroyed_once_and_under_no_call() {
    check(|| race(|communicator| communicator.call(true)));
}

#[test]
fn only_a_call_that_has_reached_link_set_up_is_interrupted() {
    check(|| race(Communicator::link));
}

#[test]
fn a_call_that_blocks_after_the_first_abort_is_woken_by_another() {
    check(|| race(Communicator::fill_the_stream));
}

#[test]
fn a_sleeping_call_gets_its_grace_before_it_is_interrupted() {
    check(|| {
        let (gate, aborts) = (Gate::default(), AtomicU64::new(0));
        let pass = Cell::new(gate.enter(Some(Box::new(|| true))));
        // This is here so that the checker has more than one schedule.
        let other = thread::spawn(|| ());
        let destroy = || {
            drop(pass.take());
            Attempt::Over(Ok(()))
        };
        gate.shut(&|| _ = aborts.fetch_add(1, SeqCst), destroy).unwrap();
        assert_eq!(aborts.load(SeqCst), u64::from(GRACE) + 1);
        other.join().unwrap();
    });
}
