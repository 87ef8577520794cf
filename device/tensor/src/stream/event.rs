//! Observing queued work.

use std::ffi::c_void;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::{Queue, watcher};
use crate::sync::thread;
use crate::{Device, Result};

/// A point in a stream, which is done once all work up to it is. Poll it, wait for it or await it.
///
/// It only observes: dropping or forgetting it changes nothing.
#[derive(Clone)]
pub struct Event {
    pub(super) queue: Arc<Queue>,
    /// Work is numbered from 1, so 0 is done from the start.
    pub(super) number: u64,
}

impl Event {
    /// Whether the work is done, without waiting for it. Failed or overdue work is an error, which
    /// is returned only once the work has been stopped.
    pub fn is_done(&self) -> Result<bool> {
        self.queue.poll(self.number)
    }

    /// Blocks until the work is done, or fails at the deadline that it was queued with.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX).map(drop)
    }

    /// Like [`wait`](Self::wait), but returns `false` after `timeout` and leaves the work running.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        // We poll, because another thread cannot interrupt ACL's own waits, and each of those that
        // times out makes ACL dump the device's state.
        let start = Instant::now();
        while !self.is_done()? {
            let waited = start.elapsed();
            if waited >= timeout {
                return Ok(false);
            }
            pause(waited);
        }
        Ok(true)
    }

    /// Makes later work on a foreign stream wait for this event, without blocking the host.
    ///
    /// If the work is then aborted, ACL may leave that stream stuck until it is aborted too.
    ///
    /// # Safety
    /// `stream` is a live `aclrtStream` in this device's default context.
    pub unsafe fn hold_back_raw(&self, stream: *mut c_void) -> Result<()> {
        let _context = self.device().bind()?;
        // SAFETY: the caller's promise.
        self.queue.report(unsafe { self.queue.hold_back(stream, self.number) })
    }

    /// Whether failed work of this event's stream could not be stopped, and may still run.
    #[doc(hidden)]
    pub fn is_abandoned(&self) -> bool {
        self.queue.may_still_run()
    }

    #[doc(hidden)]
    pub fn device(&self) -> Device {
        self.queue.device
    }

    /// Whether the work is already known to be done, or to have failed and been stopped.
    pub(crate) fn is_settled(&self) -> bool {
        self.queue.is_settled(self.number)
    }

    pub(crate) fn same_stream(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.queue, &other.queue)
    }

    /// Becomes the later of itself and `other`, which is on the same stream.
    pub(crate) fn advance_to(&mut self, other: &Self) {
        self.number = self.number.max(other.number);
    }
}

/// Waits between two polls. The pause is a small part of the time waited so far, so short work is
/// noticed quickly and long work costs little CPU.
pub(super) fn pause(waited: Duration) {
    if waited < Duration::from_micros(500) {
        thread::yield_now();
    } else {
        thread::sleep((waited / 32).min(Duration::from_millis(1)));
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.queue.is_ready(self.number) {
            return Poll::Ready(self.is_done().map(drop));
        }
        watcher::wake_when_settled(&self, context.waker());
        Poll::Pending
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({} on {})", self.number, self.device())
    }
}
