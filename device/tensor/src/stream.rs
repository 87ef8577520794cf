//! Streams: queues of work that a device runs in order.
//!
//! [`submission`] takes one piece of work in, [`queue`] follows it until its memory is idle again,
//! and [`event`] lets callers watch that. Read `queue`'s comment first.

mod event;
mod lanes;
mod launch;
#[cfg(test)]
mod model;
mod queue;
mod record;
mod submission;
mod watcher;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cann::CopyKind as Kind;

pub use event::Event;
pub use launch::{Launched, RawLaunch};
use queue::HealthCheck;
pub(crate) use queue::Queue;
use record::RawEvent;
pub use submission::Submission;

use crate::memory::Place;
use crate::runtime::call;
use crate::sync::{Mutex, thread};
use crate::{Device, Error, Result, Tensor};

/// The time given to a stream's own work, which may be queued behind a collective. It is above
/// HCCL's default limit, so that the collective's own deadline is the one that counts.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3600);

/// The most raw streams behind a stream of copies: enough to fill one buffer while another is used.
const COPY_LANES: usize = 2;
/// The same for a library's work. A device has one or two thousand streams in all.
const LIBRARY_LANES: usize = 16;

/// ACL cuts a copy to or from the host into tasks of this size.
pub(crate) const COPY_TASK_BYTES: usize = 64 << 20;

/// A queue of work that a device runs in order, while the host goes on.
///
/// The stream holds the memory of its work until that work is proven done, so tensors, events and
/// the stream itself may be dropped at any time. Work on different streams that uses the same
/// allocation is put in order by itself.
///
/// When work fails or misses its deadline the stream is aborted. It takes no more work, and what it
/// was going to write reads as [`Error::Undefined`] until it is overwritten.
pub struct Stream {
    queue: Arc<Queue>,
    /// Kept for the next [`Submission::scratch`].
    scratch: Mutex<Option<Tensor>>,
}

impl Stream {
    /// A new stream on `device`.
    ///
    /// Two unfinished pieces of work are reported one by one. Any that is queued behind those may
    /// be done, or fail, only together with its neighbours.
    pub fn new(device: Device) -> Result<Self> {
        Self::with_lanes(device, COPY_LANES, None)
    }

    /// A new stream for the work of a library that detects some failures by itself. It reports
    /// 16 unfinished pieces of work one by one.
    ///
    /// `check` is asked when work has ended and more is queued, which a failure would leave waiting.
    /// It returns the reason to abort the stream, and must not use the stream.
    pub fn for_library(
        device: Device,
        check: impl Fn() -> Result<(), String> + Send + 'static,
    ) -> Result<Self> {
        Self::with_lanes(device, LIBRARY_LANES, Some(Box::new(check)))
    }

    fn with_lanes(device: Device, most: usize, check: Option<HealthCheck>) -> Result<Self> {
        let queue = Arc::new(Queue::new(device, most, check)?);
        device.add_queue(&queue);
        Ok(Self { queue, scratch: Mutex::new(None) })
    }

    /// Names what stops a library that runs parts of the work elsewhere than on this stream.
    ///
    /// If the stream fails with work in it, `stop` runs once, before anyone is told. It is given a
    /// function that aborts the raw streams again, and must not use the stream otherwise. It returns
    /// whether the work, and any launch that is under way, is sure to touch no more memory.
    #[doc(hidden)]
    #[must_use]
    pub fn stopped_by(self, stop: impl FnOnce(&dyn Fn()) -> bool + Send + 'static) -> Self {
        *self.queue.stop.lock() = Some(Box::new(stop));
        self
    }

    /// The device that runs the work.
    pub fn device(&self) -> Device {
        self.queue.device
    }

    /// Queues a copy of `source` into `target`, which has the same dtype and shape.
    ///
    /// Only copies between this device's memory and itself or its [pinned](Device::pinned) memory
    /// can be queued. Any other waits for the stream, and is done when this returns.
    pub fn copy(&self, target: &mut Tensor, source: &Tensor) -> Result<Event> {
        target.check_same_layout("copy", source)?;
        let (npu, pinned) = (Place::Npu(self.device()), Place::Pinned(self.device()));
        let len = source.byte_len();
        let kind = match (source.memory().place, target.memory().place) {
            _ if len == 0 => return Ok(self.last_event()),
            places if places == (npu, npu) => Kind::ACL_MEMCPY_DEVICE_TO_DEVICE,
            places if places == (pinned, npu) => Kind::ACL_MEMCPY_HOST_TO_DEVICE,
            places if places == (npu, pinned) => Kind::ACL_MEMCPY_DEVICE_TO_HOST,
            _ => {
                let earlier = self.last_event();
                earlier.wait()?;
                return target.copy_from(source).map(|()| earlier);
            }
        };
        let mut submission = self.begin("copy", TIMEOUT)?;
        let (from, to) = (submission.read(source)?, submission.write(target)?);
        submission.add_tasks(len / COPY_TASK_BYTES, 0);
        // SAFETY: both tensors have `len` bytes where `kind` says, and the submission holds them.
        submission.launch(|stream| Ok(unsafe { cann::queue_copy(to, from, len, kind, stream) }?))
    }

    /// The event that is done once all the work queued so far is.
    pub fn last_event(&self) -> Event {
        self.queue.last_event()
    }

    /// Blocks until all the work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.last_event().wait()?;
        self.health_check()
    }

    /// Makes later work on this stream wait for `event`. One of another device is waited for now.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        if event.device() != self.device() {
            return event.wait();
        }
        let mut submission = self.begin("wait_for", TIMEOUT)?;
        submission.after(event)?;
        submission.launch(|_| Ok::<_, Error>(())).map(drop)
    }

    /// Makes later work on this stream wait for all that is now queued on a foreign stream.
    ///
    /// # Safety
    /// `other` is a live `aclrtStream` in this device's default context.
    pub unsafe fn wait_for_raw(&self, other: *mut c_void) -> Result<()> {
        let (acl, _context) = (self.device().acl(), self.device().bind()?);
        // ACL lets an event be destroyed while streams still refer to it.
        let event = RawEvent::new(self.device())?;
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(acl, aclrtRecordEvent(event.raw, other)) }?;
        let submission = self.begin("wait_for_raw", TIMEOUT)?;
        // SAFETY: the stream and the event are both live.
        submission
            .launch(|stream| unsafe { call!(acl, aclrtStreamWaitEvent(stream, event.raw)) })
            .map(drop)
    }

    /// Starts one piece of work that the caller queues with raw calls to CANN.
    ///
    /// If it is not done `timeout` from now, whoever next looks at the stream aborts it.
    pub fn begin(&self, operation: &'static str, timeout: Duration) -> Result<Submission<'_>> {
        Submission::new(self, operation, timeout)
    }

    /// Fails with the reason if the stream has been aborted.
    pub fn health_check(&self) -> Result<()> {
        self.queue.report(self.queue.check())
    }

    /// Discards and stops unfinished work, from any thread. Those who wait for it get `reason`.
    pub fn abort(&self, reason: &str) {
        self.queue.advance();
        self.queue.fail(Error::Aborted(reason.to_owned()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let (queue, last) = (Arc::clone(&self.queue), self.last_event());
        if matches!(last.is_done(), Ok(false)) {
            // If no thread can be started, the queue is never closed. Its records and their memory
            // then keep each other alive, which is a leak, but safe.
            let _ = thread::Builder::new().name("ascend-drain".to_owned()).spawn(move || {
                let _ = last.wait();
                queue.close();
            });
        } else {
            queue.close();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(on {})", self.device())
    }
}
