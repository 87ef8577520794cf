//! The datasystem's calls can't be cancelled, so they run on threads that a caller can abandon.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

const MOST_IDLE: usize = 4;
/// What a destructor waits for its farewell. Enough for a worker that is well.
pub(super) const MOMENT: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce() + Send>;

/// Threads that are kept between calls, since starting one would show in a small put.
#[derive(Debug, Default)]
pub(super) struct Helpers {
    idle: Mutex<Vec<Sender<Job>>>,
}

impl Helpers {
    /// Gives `None` at the deadline. The job then runs on, and its result is dropped.
    /// While it is slow, `meanwhile` is called every [`MOMENT`].
    pub(super) fn run<T: Send + 'static>(
        &self,
        deadline: Instant,
        job: impl FnOnce() -> T + Send + 'static,
        mut meanwhile: impl FnMut(),
    ) -> io::Result<Option<T>> {
        let idle = self.idle.lock().pop();
        let helper = idle.map_or_else(start_helper, Ok)?;
        let (reply, result) = mpsc::sync_channel(1);
        let job = Box::new(move || drop(reply.send(job())));
        helper.send(job).map_err(|_| io::Error::other("a helper thread has ended"))?;

        let result = loop {
            let left = deadline.saturating_duration_since(Instant::now());
            match result.recv_timeout(left.min(MOMENT)) {
                Err(RecvTimeoutError::Timeout) if left > MOMENT => meanwhile(),
                result => break result.ok(),
            }
        };
        let mut idle = self.idle.lock();
        if result.is_some() && idle.len() < MOST_IDLE {
            idle.push(helper);
        }
        Ok(result)
    }
}

fn start_helper() -> io::Result<Sender<Job>> {
    let (helper, jobs) = mpsc::channel::<Job>();
    let serve = move || jobs.into_iter().for_each(|job| job());
    thread::Builder::new().name("yr-request".into()).spawn(serve)?;
    Ok(helper)
}

/// Starts `job`, and waits a [`MOMENT`] for it. If no thread can be had, it is not done.
pub(crate) fn in_background(name: &str, job: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    let _ = thread::Builder::new().name(name.into()).spawn(move || {
        job();
        done.send(())
    });
    let _ = finished.recv_timeout(MOMENT);
}
