//! Model checking. Code that takes its locks and threads from here runs under many schedules.

use std::time::{Duration, Instant};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::MutexGuard;
pub use shuttle::sync::atomic::{AtomicBool, AtomicU64};
use shuttle::{Config, MaxSteps, Runner};

const SEED: u64 = 0xA5CE_17D0;
/// The most switches at exact points that a bug may need in order to be found by priorities.
const DEPTH: usize = 4;

/// Runs `scenario` under seeded schedules: random ones, and as many by random priorities.
///
/// `RAY_ASCEND_TEST_SCHEDULES` says how many of each. A schedule that never ends is a failure.
/// Every atomic counts as sequentially consistent, so too weak an ordering is not found.
pub fn check(scenario: fn()) {
    let count = std::env::var("RAY_ASCEND_TEST_SCHEDULES");
    let count = count.map_or(1000, |count| count.parse().expect("a number of schedules"));
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.max_steps = MaxSteps::FailAfter(50_000);
    config.silence_warnings = true;
    Runner::new(RandomScheduler::new_from_seed(SEED, count), config.clone()).run(scenario);
    Runner::new(PctScheduler::new_from_seed(SEED, DEPTH, count), config).run(scenario);
}

/// Lets the checker switch threads here.
pub fn may_switch() {
    shuttle::thread::sleep(Duration::ZERO);
}

/// The model checker's threads.
pub mod thread {
    pub use shuttle::thread::{Builder, JoinHandle, spawn, yield_now};

    /// A model has no clock, so this only lets the other threads go first.
    pub fn sleep(_time: std::time::Duration) {
        yield_now();
    }
}

/// The model checker's mutex, with the methods of `parking_lot`'s.
#[derive(Debug, Default)]
pub struct Mutex<T>(shuttle::sync::Mutex<T>);

#[expect(missing_docs, reason = "they are parking_lot's")]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    /// A model has no clock, so this never gives up.
    pub fn try_lock_until(&self, _deadline: Instant) -> Option<MutexGuard<'_, T>> {
        Some(self.lock())
    }
}
