//! Waiting without the GIL, and answering Ctrl-C meanwhile.
//!
//! Python runs a signal's handler only when its main thread asks. So each wait here asks now and
//! then, and ends with the exception that a handler raised.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use deadline::{Call, Pool};
use pyo3::prelude::*;
use ray_ascend::{Error, ErrorKind};

use crate::error::{OrRaise, exception, invalid};

/// Asking takes the GIL, which another thread may hold for a while.
const PERIOD: Duration = Duration::from_millis(50);

thread_local! {
    static LAST_ASKED: Cell<Instant> = Cell::new(Instant::now());
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static CANCELLED: RefCell<Option<Arc<AtomicBool>>> = const { RefCell::new(None) };
}

/// Lets one thread interrupt another's calls, as Ctrl-C does the main thread's.
#[pyclass(frozen)]
#[derive(Debug, Default)]
pub(crate) struct Cancellation(Arc<AtomicBool>);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Has it concern all of this thread's later calls.
    fn heed(&self) {
        CANCELLED.set(Some(Arc::clone(&self.0)));
    }

    fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Gives a line about a long wait to Python's `logging`.
pub(crate) fn log(line: &str) {
    Python::try_attach(|py| {
        let logger = py
            .import("logging")
            .and_then(|logging| logging.call_method1("getLogger", ("ray_ascend",)));
        // A signal's handler may run meanwhile, and what it raises must end the wait.
        if let Err(error) = logger.and_then(|logger| logger.call_method1("warning", ("%s", line))) {
            RAISED.set(Some(error));
        }
    });
}

fn is_interrupted() -> bool {
    if CANCELLED.with_borrow(|flag| flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)))
    {
        return true;
    }
    if RAISED.with_borrow(Option::is_none) && LAST_ASKED.get().elapsed() >= PERIOD {
        RAISED.set(Python::try_attach(|py| py.check_signals().err()).flatten());
        LAST_ASKED.set(Instant::now());
    }
    RAISED.with_borrow(Option::is_some)
}

fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    LAST_ASKED.set(Instant::now());
    let outcome = py.detach(work);
    RAISED.take().map_or(Ok(outcome), Err)
}

/// For calls to the store. An interrupt abandons the request under way, as a deadline would.
pub(crate) fn on_store<T: Send, E: Into<Error> + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    detached(py, || deadline::interrupt::allow(is_interrupted, work))?.or_raise()
}

/// For work that touches none of the caller's memory. An interrupt does not wait for it: it ends
/// by itself, at the next point where it can.
pub(crate) fn abandonable<T: Send + 'static, E: Into<Error> + Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> PyResult<T> {
    let caller = Arc::new(());
    let watched = Arc::downgrade(&caller);
    let work = move || deadline::interrupt::when_unwanted(watched, work);
    let outcome = detached(py, || {
        let call = Call::start(thread::Builder::new().name("python-call".into()), work)?;
        loop {
            match call.wait(PERIOD) {
                Err(deadline::Error::TimedOut) if !is_interrupted() => (),
                outcome => return outcome,
            }
        }
    })?;
    outcome.map_err(|error| exception(ErrorKind::Other, error))?.or_raise()
}

/// For work that has a deadline of its own, and must have ended when this returns. An interrupt
/// calls `abort`.
pub(crate) fn abortable<T: Send + 'static, E: Into<Error> + Send + 'static>(
    py: Python<'_>,
    threads: &Pool,
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
    abort: impl Fn() + Send,
) -> PyResult<T> {
    let meanwhile = move || {
        if is_interrupted() {
            abort();
        }
    };
    let never = deadline::after(Duration::MAX);
    let outcome = detached(py, || threads.run(never, work, PERIOD, meanwhile))?;
    outcome.map_err(|error| exception(ErrorKind::Other, error))?.or_raise()
}

/// `math.inf` is for ever.
pub(crate) fn seconds(what: &str, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(invalid(format!("{what} is {seconds}. Give a number of seconds, from 0")))
}
