//! Queuing raw CANN calls under the stream's protection.

use std::ffi::c_void;
use std::fmt::{self, Display};
use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use super::queue::Backlog;
use super::record::{Access, WorkRecord};
use super::{Launched, RawLaunch, Stream};
use crate::memory::Place;
use crate::usage::OVERLAP;
use crate::{DType, Error, Event, Result, Tensor};

/// Once the device's queue or its events run out, a raw call blocks with no deadline. So a stream
/// with this much unfinished work first waits for the oldest, which does have one.
const MAX_BACKLOG: usize = 256;
/// The same for tasks. A stream has 2048 places on most chips, of which ACL keeps up to 35.
const MAX_TASKS: usize = 2000;

/// A stream keeps its scratch memory from one piece of work to the next, up to this size.
const MAX_KEPT_SCRATCH: usize = 32 << 20;

/// One piece of work on its way into a stream: name its tensors, then [`launch`](Self::launch) it.
///
/// This is the way to queue kernels or library calls of your own. Nothing is queued before
/// `launch`, so dropping a submission changes nothing. The addresses that it gives out are for the
/// calls made in `launch` only.
///
/// A tensor cannot be both an input and an output:
///
/// ```compile_fail,E0502
/// # fn check(stream: &ascend_tensor::Stream, mut tensor: ascend_tensor::Tensor) {
/// let mut work = stream.begin("kernel", std::time::Duration::from_secs(1)).unwrap();
/// let _ = work.read(&tensor);
/// let _ = work.write(&mut tensor);
/// # }
/// ```
pub struct Submission<'a> {
    stream: &'a Stream,
    /// Taken by `launch`, or else by `drop`.
    work: ManuallyDrop<WorkRecord>,
}

impl<'a> Submission<'a> {
    pub(super) fn new(
        stream: &'a Stream,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<Self> {
        stream.queue.advance();
        stream.health_check()?;
        Ok(Self { stream, work: ManuallyDrop::new(stream.queue.new_record(operation, timeout)?) })
    }

    /// When the work must be done.
    pub fn deadline(&self) -> Instant {
        self.work.deadline
    }

    /// The address of a tensor that the work reads.
    pub fn read(&mut self, tensor: &'a Tensor) -> Result<*const u8> {
        self.access(tensor, true, false).map(<*mut u8>::cast_const)
    }

    /// The address of a tensor that the work overwrites.
    pub fn write(&mut self, tensor: &'a mut Tensor) -> Result<*mut u8> {
        tensor.check_writable()?;
        self.access(tensor, false, true)
    }

    /// The address of a tensor that the work reads and then writes.
    pub fn update(&mut self, tensor: &'a mut Tensor) -> Result<*mut u8> {
        tensor.check_writable()?;
        self.access(tensor, true, true)
    }

    /// The address of device memory that the work may use as it likes. It is never null.
    ///
    /// A second call may give the same memory.
    pub fn scratch(&mut self, bytes: usize) -> Result<*mut u8> {
        let kept = self.stream.scratch.lock().clone();
        let scratch = match kept.filter(|scratch| scratch.byte_len() >= bytes) {
            Some(scratch) => scratch,
            None if bytes > MAX_KEPT_SCRATCH => self.stream.device().empty(DType::U8, &[bytes])?,
            None => {
                let scratch =
                    self.stream.device().empty(DType::U8, &[bytes.next_power_of_two()])?;
                self.stream.scratch.lock().insert(scratch).clone()
            }
        };
        // No other stream can reach this memory, so nothing can conflict. The access only keeps it
        // alive.
        self.work.accesses.push(Access::new(&scratch, 0..0, false, false));
        Ok(scratch.address())
    }

    /// The address of `answer`, a [pinned](crate::Device::pinned) tensor that the work reads and
    /// writes. Once the work has ended, `judge` reads its bytes and says whether all is well.
    ///
    /// If not, the work and its stream fail with [`Error::Rejected`]. So later work can depend on a
    /// result that the host has not waited for. `judge` runs on whichever thread looks at the
    /// stream, and must not use the stream. A second call replaces the first one's.
    pub fn judge(
        &mut self,
        answer: Tensor,
        judge: impl FnOnce(&[u8]) -> Result<(), String> + Send + 'static,
    ) -> Result<*mut u8> {
        answer.check_writable()?;
        if answer.memory().place != Place::Pinned(self.stream.device()) || answer.is_empty() {
            let problem = format!("{answer:?} cannot be judged: make it with `Device::pinned`");
            return Err(Error::invalid(self.work.operation, problem));
        }
        let (address, len) = (self.access(&answer, true, true)?, answer.byte_len());
        let start = address.expose_provenance();
        self.work.verdict = Some(Box::new(move || {
            // SAFETY: the record holds this host memory, and the work has ended. No tensor can
            // reach these bytes any more, since the only one was given to us.
            judge(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), len) })
        }));
        Ok(address)
    }

    /// Says that the work queues this many tasks, beyond the few that any work is allowed, and
    /// perhaps the `doubtful` ones too. Only the former make later work wait for room.
    #[doc(hidden)]
    pub fn add_tasks(&mut self, tasks: usize, doubtful: usize) {
        self.work.tasks.sure += tasks.min(MAX_TASKS);
        self.work.tasks.doubtful += doubtful.min(MAX_TASKS);
    }

    /// Refuses now the tensors that a launch would refuse.
    #[doc(hidden)]
    pub fn check_tensors(&mut self) -> Result<()> {
        self.check_overlap()?;
        self.find_conflicts()
    }

    /// Blocks until no queued work conflicts with this, so that it may use blocking calls too.
    #[doc(hidden)]
    pub fn wait_for_conflicts(&mut self) -> Result<()> {
        self.find_conflicts()?;
        let mut earlier = mem::take(&mut self.work.after);
        earlier.push(self.stream.last_event());
        earlier.iter().try_for_each(|event| self.wait_in_time(event))
    }

    /// Calls `enqueue` with a raw `aclrtStream`, on this thread and in the device's context. That
    /// stream is for this call only: the next may get another.
    ///
    /// The work runs after all conflicting work on other streams. If `enqueue` fails, some of the
    /// work may have been queued, so the stream is aborted.
    pub fn launch<E: From<Error> + Display>(
        self,
        enqueue: impl FnOnce(*mut c_void) -> Result<(), E>,
    ) -> Result<Event, E> {
        self.launch_with(false, |launch| {
            enqueue(launch.stream())?;
            // SAFETY: this is the launch's own closure, which runs in the device's context.
            Ok(unsafe { launch.finish() }?)
        })
    }

    /// Like [`launch`](Self::launch), for an `enqueue` that keeps the deadline even if raw calls
    /// block, by making them on another thread. So this need not wait for room in the stream.
    #[doc(hidden)]
    pub fn launch_anywhere<E: From<Error> + Display>(
        self,
        enqueue: impl FnOnce(RawLaunch) -> Result<Launched, E>,
    ) -> Result<Event, E> {
        self.launch_with(true, enqueue)
    }

    fn launch_with<E: From<Error> + Display>(
        mut self,
        bears_blocking: bool,
        enqueue: impl FnOnce(RawLaunch) -> Result<Launched, E>,
    ) -> Result<Event, E> {
        let queue = &self.stream.queue;
        let _context = queue.device.bind()?;
        self.check_overlap()?;
        self.find_conflicts()?;
        let lock = queue
            .launch_lock
            .try_lock()
            .or_else(|| queue.launch_lock.try_lock_until(self.work.deadline));
        let Some(_lock) = lock else { return Err(self.time_out().into()) };
        self.work.tasks.sure += self.work.after.len();
        // The waits for other streams are queued on this thread.
        let may_block = self.wait_for_room(bears_blocking && self.work.after.is_empty())?;
        if !bears_blocking && self.work.tasks.sure > MAX_TASKS {
            // The calls will block until the stream moves, so nothing may be holding it up.
            self.work.after.iter().try_for_each(|event| self.wait_in_time(event))?;
        }
        let (stream, previous) = queue.report(queue.start_launch())?;
        // SAFETY: `self` is never used or dropped again.
        let work = unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).work) };

        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let own = previous.map(|number| (queue, number));
            let others = work.after.iter().map(|event| (&event.queue, event.number));
            for (earlier, number) in own.into_iter().chain(others) {
                // SAFETY: our stream is live, and shares the current context with the event.
                unsafe { earlier.hold_back(stream, number) }?;
            }
            let (device, event) = (queue.device, work.event.raw);
            enqueue(RawLaunch { device, stream, event, may_block })
        }));
        let failure = match &outcome {
            Ok(result) => result.as_ref().err().map(ToString::to_string),
            Err(_) => Some(format!("queuing {} panicked", work.operation)),
        };
        let event = queue.report(queue.finish_launch(work, failure.map(Error::Aborted)));
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(event?)
    }

    /// Makes the work wait for `event`, which is on the same device.
    pub(super) fn after(&mut self, event: &Event) -> Result<()> {
        if !event.is_done()? {
            add_dependency(self.stream, &mut self.work.after, event);
        }
        Ok(())
    }

    fn access(&mut self, tensor: &Tensor, reads: bool, writes: bool) -> Result<*mut u8> {
        let (device, memory) = (self.stream.device(), tensor.memory());
        if memory.place != Place::Npu(device) && memory.place != Place::Pinned(device) {
            let problem =
                format!("{tensor:?} is out of reach of a stream on {device}: upload it first");
            return Err(Error::invalid(self.work.operation, problem));
        }
        self.hold(tensor, reads, writes);
        Ok(tensor.address())
    }

    /// Notes a use of the tensor. The caller sees that the device can reach it, and may write it.
    pub(crate) fn hold(&mut self, tensor: &Tensor, reads: bool, writes: bool) {
        if !tensor.is_empty() {
            self.work.accesses.push(Access::new(tensor, tensor.addresses(), reads, writes));
        }
    }

    /// Like [`hold`](Self::hold), for a write to some of these addresses of a tensor.
    pub(crate) fn hold_part(&mut self, tensor: &Tensor, addresses: Range<usize>) {
        let access = Access::new(tensor, addresses, false, true);
        self.work.accesses.push(Access { is_partial: true, ..access });
    }

    /// Refuses work that writes bytes which it also uses through another tensor. The borrow checker
    /// rules that out for our own memory, but two tensors may wrap the same foreign memory.
    fn check_overlap(&mut self) -> Result<()> {
        self.work.accesses.sort_unstable_by_key(|access| access.addresses.start);
        let (mut used_end, mut written_end) = (0, 0);
        for Access { addresses, writes, .. } in &self.work.accesses {
            if addresses.start < if *writes { used_end } else { written_end } {
                return Err(Error::invalid(self.work.operation, OVERLAP));
            }
            used_end = used_end.max(addresses.end);
            if *writes {
                written_end = addresses.end;
            }
        }
        Ok(())
    }

    /// Fills `after` with the work on other streams that must end first, and refuses memory that
    /// failed work has damaged.
    fn find_conflicts(&mut self) -> Result<()> {
        let WorkRecord { accesses, after, .. } = &mut *self.work;
        for Access { memory, writes, .. } in &*accesses {
            memory.usage.conflicts(*writes, |event| add_dependency(self.stream, after, event));
        }
        // Work that has failed by now has marked its memory, which the checks below see.
        after.retain(|event| matches!(event.is_done(), Ok(false)));
        for access in &*accesses {
            if access.reads {
                access.memory.usage.check_readable(&access.addresses)?;
            }
            if access.writes {
                access.memory.usage.check_writable()?;
            }
        }
        Ok(())
    }

    /// Waits for earlier work until this work fits, unless it `may_overflow` or the stream is
    /// empty. Returns whether it may still not fit.
    fn wait_for_room(&self, may_overflow: bool) -> Result<bool> {
        loop {
            let Backlog { oldest, pieces, tasks } = self.stream.queue.backlog();
            let tasks = tasks + self.work.tasks;
            if pieces == 0 || pieces < MAX_BACKLOG && (may_overflow || tasks.sure <= MAX_TASKS) {
                return Ok(tasks.sure + tasks.doubtful > MAX_TASKS);
            }
            self.wait_in_time(&Event { queue: Arc::clone(&self.stream.queue), number: oldest })?;
        }
    }

    fn wait_in_time(&self, event: &Event) -> Result<()> {
        let remaining = self.work.deadline.saturating_duration_since(Instant::now());
        if event.wait_timeout(remaining)? { Ok(()) } else { Err(self.time_out()) }
    }

    /// Fails the whole stream, not just this work. Other ranks may be waiting for this work, and
    /// would take the stream's next for it.
    fn time_out(&self) -> Error {
        self.stream.queue.fail(self.work.timed_out());
        self.work.timed_out()
    }
}

/// Keeps only the latest event of each other stream, since a stream runs its own work in order.
fn add_dependency(stream: &Stream, after: &mut Vec<Event>, event: &Event) {
    if Arc::ptr_eq(&event.queue, &stream.queue) {
        return;
    }
    match after.iter_mut().find(|known| known.same_stream(event)) {
        Some(known) => known.advance_to(event),
        None => after.push(event.clone()),
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        // SAFETY: `self` is never used again.
        self.stream.queue.recycle(unsafe { ManuallyDrop::take(&mut self.work) });
    }
}

impl fmt::Debug for Submission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Submission({} on {})", self.work.operation, self.stream.device())
    }
}
