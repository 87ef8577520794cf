//! Deadlines for calls that take no timeout and cannot be cancelled.
//!
//! The call is made on another thread, and the caller waits only as long as it wants to. A call
//! that is still running then is *abandoned*: it runs on, and its result is dropped whenever it
//! comes. So it must own everything that it uses.
//!
//! ```
//! use std::time::Duration;
//!
//! assert_eq!(deadline::run("sum", Duration::from_secs(60), || 1 + 1)?, 2);
//! # Ok::<(), deadline::Error>(())
//! ```
//!
//! [`run`] makes one call. A [`Call`] can be waited for later, or more than once. A [`Pool`] keeps
//! its threads between calls, and a [`Background`] thread works until it is dropped. [`waits`] lists
//! what the process is waiting for, and [`timed`] traces how long something took.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

mod background;
pub mod interrupt;
pub mod log;
pub mod waits;

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

pub use background::{Background, Stop};
use parking_lot::Mutex;

/// The most threads that a [`Pool`] keeps while they have nothing to do.
const MAX_IDLE_THREADS: usize = 4;

/// Why a call gave no result.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The call was never made.
    #[error("cannot start a thread: {0}. Raise the process's limits")]
    NoThread(#[from] io::Error),
    /// The call is still running.
    #[error("the call did not return in time")]
    TimedOut,
    /// The caller was [interrupted](interrupt). The call was not made, or is still running.
    #[error("the call was interrupted")]
    Interrupted,
    /// The call panicked.
    #[error("the thread that made the call panicked")]
    Panicked,
}

/// The moment that is `timeout` from now. Unlike `Instant + Duration`, this cannot overflow.
pub fn after(timeout: Duration) -> Instant {
    // 136 years: further ahead than any process lives, and within what an `Instant` holds.
    Instant::now() + timeout.min(Duration::from_secs(1 << 32))
}

/// Starts `job` on a new thread called `name`.
pub fn spawn<T: Send + 'static>(
    name: &str,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    Ok(Builder::new().name(name.to_owned()).spawn(job)?)
}

/// Runs `job` on a new thread called `name`, and abandons it after `timeout`.
pub fn run<T: Send + 'static>(
    name: &str,
    timeout: Duration,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    Call::start(Builder::new().name(name.to_owned()), job)?.wait(timeout)
}

/// A job that is running on another thread. Dropping this abandons it.
#[derive(Debug)]
pub struct Call<T> {
    result: Receiver<T>,
    /// `None` if the thread belongs to a [`Pool`].
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Call<T> {
    /// Starts `job` on the new thread that `thread` describes.
    pub fn start(thread: Builder, job: impl FnOnce() -> T + Send + 'static) -> Result<Self, Error> {
        let (reply, result) = mpsc::sync_channel(1);
        Ok(Self { result, thread: Some(thread.spawn(move || drop(reply.send(job())))?) })
    }

    /// Waits up to `timeout` for the result. Call it again only after [`Error::TimedOut`].
    pub fn wait(&self, timeout: Duration) -> Result<T, Error> {
        self.result.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => Error::TimedOut,
            RecvTimeoutError::Disconnected => Error::Panicked,
        })
    }

    /// Like [`wait`](Self::wait), but if the job has ended, this also waits for its thread to exit.
    /// That runs the destructors of the thread's local values, for which there is no deadline.
    pub fn wait_and_join(&mut self, timeout: Duration) -> Result<T, Error> {
        let result = self.wait(timeout);
        if !matches!(result, Err(Error::TimedOut)) {
            drop(self.thread.take().map(JoinHandle::join));
        }
        result
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// Threads that are kept between calls, for calls so short that starting a thread would show.
///
/// A call never waits for another: if no thread is idle, it starts one. A thread whose call was
/// abandoned is not used again, and the idle threads end when the pool is dropped.
#[derive(Debug)]
pub struct Pool {
    name: &'static str,
    idle: Mutex<Vec<Sender<Job>>>,
}

impl Pool {
    /// An empty pool, whose threads will be called `name`.
    pub fn new(name: &'static str) -> Self {
        Self { name, idle: Mutex::default() }
    }

    /// Runs `job`, and abandons it at `deadline`. Until then, the caller's thread runs `meanwhile`
    /// each time that it has waited for another `period`.
    pub fn run<T: Send + 'static>(
        &self,
        deadline: Instant,
        job: impl FnOnce() -> T + Send + 'static,
        period: Duration,
        mut meanwhile: impl FnMut(),
    ) -> Result<T, Error> {
        interrupt::check()?;
        let idle = self.idle.lock().pop();
        let thread = idle.map_or_else(|| self.start_thread(), Ok)?;
        let (reply, result) = mpsc::sync_channel(1);
        thread.send(Box::new(move || drop(reply.send(job())))).map_err(|_| Error::Panicked)?;

        let call = Call { result, thread: None };
        let value = loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match call.wait(left.min(period)) {
                Err(Error::TimedOut) if left > period => {
                    interrupt::check()?;
                    meanwhile();
                }
                result => break result?,
            }
        };
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_THREADS {
            idle.push(thread);
        }
        Ok(value)
    }

    fn start_thread(&self) -> Result<Sender<Job>, Error> {
        let (thread, jobs) = mpsc::channel::<Job>();
        spawn(self.name, move || jobs.into_iter().for_each(|job| job()))?;
        Ok(thread)
    }
}

/// Evaluates `$work`, which is a `Result`, inside a `tracing` span. It ends with a debug event that
/// has the time taken, and the error if there is one.
#[macro_export]
macro_rules! timed {
    ($span:expr, $work:expr) => {{
        let span = $span.entered();
        let start = (!span.is_disabled()).then(std::time::Instant::now);
        let outcome = $work;
        match (start.map(|start| start.elapsed()), &outcome) {
            (Some(elapsed), Ok(_)) => tracing::debug!(?elapsed, "done"),
            (Some(elapsed), Err(error)) => tracing::debug!(?elapsed, %error, "failed"),
            (None, _) => (),
        }
        outcome
    }};
}
