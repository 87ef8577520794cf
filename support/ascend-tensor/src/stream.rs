//! Streams: queues of work that a device runs in order.

mod event;
mod queue;
mod submission;
mod watcher;
mod work;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use ascend_acl_sys::aclrtMemcpyKind as Kind;
use parking_lot::Mutex;

pub use event::Event;
pub(crate) use queue::Queue;
pub use submission::Submission;
use work::RawEvent;

use crate::acl::call;
use crate::memory::Place;
use crate::{Device, Error, Result, Tensor};

/// The time given to a stream's own work, which may be queued behind a collective. It is above
/// HCCL's default limit, so that the collective's own deadline is the one that counts.
const TIMEOUT: Duration = Duration::from_secs(3600);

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
    scratch: Mutex<Option<Tensor>>,
}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: Device) -> Result<Self> {
        let queue = Arc::new(Queue::new(device)?);
        device.add_queue(&queue);
        Ok(Self { queue, scratch: Mutex::new(None) })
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
        let (from, to) = (submission.read(source)?.cast(), submission.write(target)?.cast());
        let acl = self.device().acl();
        // SAFETY: both tensors have `len` bytes where `kind` says, and the submission holds them.
        submission.launch(|stream| unsafe {
            call!(acl, aclrtMemcpyAsync(to, len, from, len, kind, stream))
        })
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
        unsafe { call!(acl, aclrtRecordEvent(event.handle, other)) }?;
        let submission = self.begin("wait_for_raw", TIMEOUT)?;
        // SAFETY: both handles are live.
        submission
            .launch(|stream| unsafe { call!(acl, aclrtStreamWaitEvent(stream, event.handle)) })
            .map(drop)
    }

    /// Starts one piece of work that the caller queues with raw calls to CANN.
    ///
    /// If it is not done `timeout` from now, whoever next looks at the stream aborts it.
    pub fn begin(&self, operation: &'static str, timeout: Duration) -> Result<Submission<'_>> {
        Submission::new(self, operation, timeout)
    }

    /// Sets a question to ask, before work is taken to have succeeded while the stream is busy.
    ///
    /// ACL reports a failure only once the stream runs dry; a library may know sooner. `check`
    /// returns the reason to abort the stream, and must not use the stream.
    #[doc(hidden)]
    pub fn set_health_check(&mut self, check: impl Fn() -> Result<(), String> + Send + 'static) {
        self.queue.set_health_check(Box::new(check));
    }

    /// States that the device waits at least this long before it gives up on a piece of work.
    ///
    /// Without this, work that is first looked at after its deadline may have been given up on, so
    /// it counts as done only once all the later work has ended too.
    #[doc(hidden)]
    pub fn set_device_timeout(&mut self, timeout: Duration) {
        self.queue.set_device_timeout(timeout);
    }

    /// Lets go of finished work, and aborts the stream if any has failed or is overdue.
    #[doc(hidden)]
    pub fn poll(&self) {
        let _ = self.last_event().is_done();
    }

    /// Fails with the reason if the stream has been aborted.
    pub fn health_check(&self) -> Result<()> {
        self.queue.check()
    }

    /// Discards unfinished work, from any thread. Those who wait for it get `reason`.
    pub fn abort(&self, reason: &str) {
        self.queue.advance();
        self.queue.fail(Error::Aborted(reason.to_owned()));
    }

    /// Like [`abort`](Self::abort), for when foreign code may still queue or run the unfinished
    /// work. Its memory and the raw stream are [leaked](crate::MemoryInfo::leaked).
    #[doc(hidden)]
    pub fn abandon(&self, reason: &str) {
        self.queue.abandon(Error::Aborted(reason.to_owned()));
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let (queue, last) = (Arc::clone(&self.queue), self.last_event());
        if matches!(last.is_done(), Ok(false)) {
            // Without a thread, the work and its memory keep each other alive: a leak, but safe.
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
