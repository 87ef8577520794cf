//! Lets a program end a thread's waits early, as Python must at Ctrl-C.

use std::cell::{Cell, RefCell};
use std::sync::Weak;

type Check = fn() -> bool;

thread_local! {
    static CHECK: Cell<Option<Check>> = const { Cell::new(None) };
}

/// Runs `work`. Whenever that makes or waits for a call of a [`Pool`](crate::Pool), `is_wanted` is
/// asked now and then whether to abandon the call.
pub fn allow<T>(is_wanted: Check, work: impl FnOnce() -> T) -> T {
    /// Puts back the check of an outer call, also after a panic.
    struct Outer(Option<Check>);
    impl Drop for Outer {
        fn drop(&mut self) {
            CHECK.set(self.0);
        }
    }
    let _outer = Outer(CHECK.replace(Some(is_wanted)));
    work()
}

/// Runs `work`, which is all that this thread does, and interrupts it once `interest` is gone.
pub fn when_unwanted<T>(interest: Weak<()>, work: impl FnOnce() -> T) -> T {
    thread_local! {
        static INTEREST: RefCell<Weak<()>> = const { RefCell::new(Weak::new()) };
    }
    INTEREST.set(interest);
    allow(|| INTEREST.with_borrow(Weak::strong_count) == 0, work)
}

/// Fails if this thread's wait should end. A loop that waits by other means can ask too. It is
/// also when long [waits](crate::waits) are logged.
pub fn check() -> Result<(), crate::Error> {
    crate::waits::log_long_ones();
    match CHECK.get().is_some_and(|is_wanted| is_wanted()) {
        true => Err(crate::Error::Interrupted),
        false => Ok(()),
    }
}
