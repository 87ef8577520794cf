//! How a stream proves that memory is idle.
//!
//! ACL frees and overwrites memory at once, even if queued work still uses it. So each piece of
//! work has a [`WorkRecord`], which holds its memory until the work is proven to be over.
//!
//! 1. **Launch.** A [`Submission`](super::Submission) makes the stream wait for conflicting work on
//!    other streams, makes its raw calls, and records an ACL event behind them.
//!    [`Queue::finish_launch`] gives the work the next number, appends its record to `unfinished`,
//!    and notes it in the [`Usage`](crate::usage::Usage) of its memory, where later users find it.
//! 2. **Retire.** Whoever polls an [`Event`], begins more work or needs memory calls
//!    [`Queue::advance`], which retires records from the oldest on. A thread of ours polls only for
//!    an event that is awaited, or for a stream that was dropped with work in it. A record goes
//!    once its event has fired, the work that it waited for is done, and it is known to have
//!    succeeded. Its memory is then idle, and returns to its owner unless a tensor holds it.
//! 3. **Fail.** The first error, missed deadline or abort fails the queue for good. The raw streams
//!    are aborted, and the bytes that unfinished work was to write are marked as undefined.
//! 4. **Stop.** An abort empties our streams, but a library may run the work on others. So whoever
//!    meets the failure calls [`Queue::stop`] before reporting it, and until that ends, the work
//!    counts as unfinished. Its records keep their memory until [`Queue::close`]. If the abort or
//!    the stop fails, the stream is *abandoned*: the work may still run, so its memory is leaked,
//!    never to be written or freed again.
//!
//! A fired event proves that work has ended, but not that it succeeded. A raw stream runs on after
//! a failure, and ACL reports that only once, to a synchronisation that has emptied the stream. So
//! nothing else counts as success. We synchronise a raw stream once its last event has fired, since
//! that cannot block, and [`lanes`](super::lanes) keeps later work from holding that up.
//!
//! # Invariants
//! - Work is done in order: all up to number `done` has succeeded, and `unfinished` is the rest.
//! - Once `failure` is set, `done` never changes, and the failed work's memory is already marked.
//! - A missed deadline is a failure, never a proof that work is over.
//! - Work is *settled* once it is done or its queue has stopped. Only then is its memory reused.
//! - Locks are taken in this order: `launch_lock`, `stop`, a queue's `state`, a memory's `Usage`.
//!   No thread holds two queues' `state`, or holds one while it lets go of memory.
//!
//! `stream/model.rs` checks all this under many schedules.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ascend_acl_sys as sys;

use super::lanes::Lanes;
use super::record::{RawEvent, Tasks, WorkRecord};
use crate::runtime::call;
use crate::sync::{AtomicBool, AtomicU64, Mutex, thread};
use crate::{Device, Error, Event, Result};

/// Bounds the synchronisation of a stream that is known to be empty.
const EMPTY_SYNC_TIMEOUT_MS: i32 = 10_000;
/// The tasks that any piece of work is taken to queue, with its event.
const FEW_TASKS: usize = 4;

/// The part of a [`Stream`](super::Stream) that its events share, and that may outlive it.
pub(crate) struct Queue {
    pub(super) device: Device,
    /// Held during the raw calls of one piece of work, so that those of two are never interleaved.
    pub(super) launch_lock: Mutex<()>,
    state: Mutex<State>,
    /// The number of the last work that is done. It changes only under `state`.
    done: AtomicU64,
    /// Set under `state`, once the memory of the unfinished work has been marked.
    failure: OnceLock<Error>,
    /// See [`Stream::stopped_by`](super::Stream::stopped_by). Locked while the queue stops.
    pub(super) stop: Mutex<Option<Stop>>,
    has_stopped: AtomicBool,
    /// Whether a thread has been started to stop it.
    has_stopper: AtomicBool,
}

// SAFETY: any thread that has bound the device's context may use its streams.
unsafe impl Send for Queue {}
// SAFETY: as above, and `launch_lock` lets only one of them queue work at a time.
unsafe impl Sync for Queue {}

#[derive(Default)]
struct State {
    /// The work after number `done`, in order. Failed work stays until the stream is closed.
    unfinished: VecDeque<WorkRecord>,
    lanes: Lanes,
    /// Its records' counts, added up.
    tasks: Tasks,
    /// Emptied records, kept with their ACL events so that queuing more work allocates nothing.
    spare: Vec<WorkRecord>,
    /// A synchronisation has shown that all work up to this number succeeded.
    succeeded: u64,
    /// A thread is making raw calls whose work is not yet in `unfinished`. So its lane may be
    /// busy even though every event that we know of has fired.
    launching: bool,
    /// Failed work could not be stopped: it may still be running, or may yet be queued.
    may_still_run: bool,
    /// Dropped when the queue is closed, so that an [`Event`] does not keep its captures alive.
    health_check: Option<HealthCheck>,
}

pub(super) type HealthCheck = Box<dyn Fn() -> Result<(), String> + Send>;
type Stop = Box<dyn FnOnce(&dyn Fn()) -> bool + Send>;

/// The unfinished work of a stream.
pub(super) struct Backlog {
    /// The number of the first piece, if there is one.
    pub(super) oldest: u64,
    pub(super) pieces: usize,
    pub(super) tasks: Tasks,
}

impl Queue {
    pub(super) fn new(
        device: Device,
        most_lanes: usize,
        health_check: Option<HealthCheck>,
    ) -> Result<Self> {
        let _context = device.bind()?;
        let lanes = Lanes::new(device, most_lanes)?;
        Ok(Self {
            device,
            launch_lock: Mutex::new(()),
            state: Mutex::new(State { lanes, health_check, ..State::default() }),
            done: AtomicU64::new(0),
            failure: OnceLock::new(),
            stop: Mutex::new(None),
            has_stopped: AtomicBool::new(false),
            has_stopper: AtomicBool::new(false),
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    fn done(&self) -> u64 {
        self.done.load(Ordering::Acquire)
    }

    /// Whether work `number` is already known to be done or stopped. This asks ACL nothing.
    pub(super) fn is_settled(&self, number: u64) -> bool {
        self.done() >= number || self.has_stopped.load(Ordering::Acquire)
    }

    pub(super) fn may_still_run(&self) -> bool {
        self.state.lock().may_still_run
    }

    pub(super) fn backlog(&self) -> Backlog {
        let state = self.state.lock();
        Backlog { oldest: self.done() + 1, pieces: state.unfinished.len(), tasks: state.tasks }
    }

    pub(super) fn last_event(self: &Arc<Self>) -> Event {
        let state = self.state.lock();
        Event { queue: Arc::clone(self), number: self.done() + state.unfinished.len() as u64 }
    }

    /// An empty record for work that begins now.
    pub(super) fn new_record(
        &self,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<WorkRecord> {
        let deadline = deadline::after(timeout);
        let spare = self.state.lock().spare.pop();
        let (event, accesses, after) = match spare {
            Some(work) => (work.event, work.accesses, work.after),
            None => (RawEvent::new(self.device)?, Vec::new(), Vec::new()),
        };
        Ok(WorkRecord {
            event,
            operation,
            timeout,
            deadline,
            tasks: Tasks { sure: FEW_TASKS, doubtful: 0 },
            accesses,
            after,
            verdict: None,
        })
    }

    /// Lets go of the work's memory. Call it without the `state` lock, because dropping foreign
    /// memory runs its owner's code.
    pub(super) fn recycle(&self, mut work: WorkRecord) {
        work.accesses.clear();
        work.after.clear();
        work.verdict = None;
        self.state.lock().spare.push(work);
    }

    /// The holder of `launch_lock` calls this before its first raw call, and then `finish_launch`.
    /// It has bound the device's context.
    ///
    /// Gives the raw stream for the calls, and the number of any work that it must be held back for.
    pub(super) fn start_launch(&self) -> Result<(sys::aclrtStream, Option<u64>)> {
        let mut state = self.state.lock();
        self.check()?;
        state.launching = true;
        let previous = self.done() + state.unfinished.len() as u64;
        let (stream, must_wait) = state.lanes.assign(self.device, previous + 1);
        Ok((stream, must_wait.then_some(previous)))
    }

    /// Takes over the record of queued work. A `failure` means that only a part of it may be
    /// queued.
    pub(super) fn finish_launch(
        self: &Arc<Self>,
        work: WorkRecord,
        failure: Option<Error>,
    ) -> Result<Event> {
        let mut state = self.state.lock();
        state.launching = false;
        let index = state.unfinished.len();
        let event = Event { queue: Arc::clone(self), number: self.done() + index as u64 + 1 };
        for access in &work.accesses {
            if access.writes && !access.is_partial {
                access.memory.usage.overwrite(&access.addresses);
            }
            access.memory.usage.add(&event, access.writes);
        }
        state.tasks = state.tasks + work.tasks;
        state.unfinished.push_back(work);
        match self.failure.get().cloned().or(failure) {
            None => Ok(event),
            Some(failure) => {
                // A queue that failed during the launch has already marked the earlier work.
                let first_unmarked = if self.failure.get().is_some() { index } else { 0 };
                self.discard(&mut state, first_unmarked);
                Err(self.failure.get_or_init(|| failure).clone())
            }
        }
    }

    /// Makes later work on another raw `stream` wait for our work `number`.
    ///
    /// # Safety
    /// `stream` is a live stream of the current context, which is this device's.
    pub(super) unsafe fn hold_back(&self, stream: sys::aclrtStream, number: u64) -> Result<()> {
        // The lock keeps the event from being reused before the other stream has taken note of it.
        let state = self.state.lock();
        let Some(index) = number.checked_sub(self.done() + 1) else { return Ok(()) };
        self.check()?;
        let event = state.unfinished[index as usize].event.raw;
        // SAFETY: the caller vouches for the stream, and the event has been recorded.
        unsafe { call!(self.device.acl(), aclrtStreamWaitEvent(stream, event)) }
    }

    /// Finds out whether work `number` has ended. This is also where a missed deadline is noticed.
    fn look_at(&self, number: u64) {
        if !self.is_settled(number) {
            self.advance();
        }
        if !self.is_settled(number)
            && let Err(failure) = self.check_progress()
        {
            self.fail_locked(&mut self.state.lock(), failure);
        }
    }

    /// Whether [`poll`](Self::poll) has its final answer at hand. Stopping failed work takes a
    /// while, so this leaves that to another thread.
    pub(super) fn is_ready(self: &Arc<Self>, number: u64) -> bool {
        self.look_at(number);
        if !self.is_settled(number)
            && self.failure.get().is_some()
            && !self.has_stopper.swap(true, Ordering::Relaxed)
        {
            let (queue, thread) =
                (Arc::clone(self), thread::Builder::new().name("ascend-stop".to_owned()));
            if thread.spawn(move || queue.stop()).is_err() {
                self.stop();
            }
        }
        self.is_settled(number)
    }

    /// Whether work `number` is done. A failure is returned only once the queue has stopped.
    pub(super) fn poll(&self, number: u64) -> Result<bool> {
        self.look_at(number);
        // Read the failure first. `done` is final once there is one, so work that succeeded just
        // before it is never reported as failed.
        let health = self.check();
        if self.done() >= number { Ok(true) } else { self.report(health).map(|()| false) }
    }

    /// Retires all the work that can be proven done.
    pub(crate) fn advance(&self) {
        loop {
            match self.retire_oldest() {
                Ok(Some(work)) => self.recycle(work),
                Ok(None) => return,
                Err(failure) => return self.fail_locked(&mut self.state.lock(), failure),
            }
        }
    }

    /// Takes the oldest record out, if its work is proven to have succeeded.
    fn retire_oldest(&self) -> Result<Option<WorkRecord>> {
        let mut state = self.state.lock();
        let (Some(oldest), None) = (state.unfinished.front(), self.failure.get()) else {
            return Ok(None);
        };
        let _context = self.device.bind()?;
        if !oldest.event.has_fired()? {
            return Ok(None);
        }
        if let Some(earlier) = oldest.after.iter().find(|event| event.queue.done() < event.number) {
            // Our work fails if work that it waited for did, so ask that stream first. Work only
            // waits for earlier work, so this recursion ends.
            let earlier = earlier.clone();
            drop(state);
            return if earlier.is_done()? { self.retire_oldest() } else { Ok(None) };
        }
        let number = self.done() + 1;
        if state.succeeded < number
            && let Err(failure) = self.judge_oldest_lane(&mut state)
        {
            // Keep the lock: ACL reports a failure only once, so another thread that synchronised
            // now would be told that all is well.
            self.fail_locked(&mut state, failure);
        }
        if let Err(failure) = self.check().and_then(|()| state.ask_verdicts(number)) {
            self.fail_locked(&mut state, failure);
            return Ok(None);
        }
        if state.succeeded < number {
            return Ok(None);
        }
        self.done.store(number, Ordering::Release);
        Ok(state.unfinished.pop_front().inspect(|work| state.tasks = state.tasks - work.tasks))
    }

    /// Raises `succeeded` if all the work on the oldest lane has ended well. The caller has seen the
    /// oldest work's event fire.
    fn judge_oldest_lane(&self, state: &mut State) -> Result<()> {
        let Some(lane) = state.lanes.oldest() else { return Ok(()) };
        if let Some(check) = state.health_check.as_ref().filter(|_| state.unfinished.len() > 1) {
            check().map_err(Error::Aborted)?;
        }
        let index = (lane.last - self.done() - 1) as usize;
        // Work that is still in its launch has no record here yet.
        let Some(last) = state.unfinished.get(index) else { return Ok(()) };
        if index == 0 || last.event.has_fired()? {
            // SAFETY: the stream lives while it has unfinished work.
            unsafe {
                call!(
                    self.device.acl(),
                    aclrtSynchronizeStreamWithTimeout(lane.stream, EMPTY_SYNC_TIMEOUT_MS)
                )
            }?;
            state.succeeded = lane.last;
            state.lanes.release_oldest();
        }
        Ok(())
    }

    /// Fails if some work is overdue, or is stuck behind another stream's failed work.
    fn check_progress(&self) -> Result<()> {
        let (state, now) = (self.state.lock(), Instant::now());
        if let Some(overdue) = state.unfinished.iter().rev().find(|work| now >= work.deadline) {
            let _context = self.device.bind()?;
            if !overdue.event.has_fired()? {
                return Err(overdue.timed_out());
            }
        }
        let earlier = state.unfinished.front().map(|work| work.after.clone());
        drop(state);
        earlier.iter().flatten().try_for_each(|event| event.is_done().map(drop))
    }

    pub(super) fn fail(&self, failure: Error) {
        self.fail_locked(&mut self.state.lock(), failure);
        self.stop();
    }

    /// Every outcome passes through this on its way to a caller, who may reuse the memory of work
    /// that it hears has failed.
    pub(super) fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.inspect_err(|_| self.stop())
    }

    /// If the queue has failed, returns only once its work is stopped or its memory is leaked.
    fn stop(&self) {
        if self.failure.get().is_none() || self.has_stopped.load(Ordering::Acquire) {
            return;
        }
        let mut stop = self.stop.lock();
        let is_idle = self.state.lock().is_idle();
        if let Some(stop) = stop.take()
            && !is_idle
            && !stop(&|| drop(self.abort_raw(&self.state.lock())))
        {
            self.leak_all(&mut self.state.lock());
        }
        self.has_stopped.store(true, Ordering::Release);
    }

    fn fail_locked(&self, state: &mut State, failure: Error) {
        self.failure.get_or_init(|| {
            self.discard(state, 0);
            failure
        });
    }

    /// Aborts the raw streams, and marks as undefined what the unfinished work from index `first`
    /// on was going to write.
    fn discard(&self, state: &mut State, first: usize) {
        if state.is_idle() {
            return;
        }
        state.may_still_run |= self.abort_raw(state).is_err();
        for access in state.unfinished.range(first..).flat_map(|work| &work.accesses) {
            if access.writes {
                access.memory.usage.make_undefined(access.addresses.clone());
            }
        }
        if state.may_still_run {
            self.leak_all(state);
        }
    }

    fn abort_raw(&self, state: &State) -> Result<()> {
        let _context = self.device.bind()?;
        state.lanes.abort(self.device)
    }

    /// Keeps the memory of the unfinished work, and of any that is being launched, from ever being
    /// written or freed again.
    fn leak_all(&self, state: &mut State) {
        state.may_still_run = true;
        let accesses = state.unfinished.iter().flat_map(|work| &work.accesses);
        for access in accesses.filter(|access| access.memory.usage.leak()) {
            self.device.count_leak(access.memory.len);
            mem::forget(Arc::clone(&access.memory));
        }
    }

    /// Destroys the raw streams, and lets go of the memory of failed work. The caller has seen all
    /// work end or stop, and no more can be queued.
    pub(super) fn close(&self) {
        self.stop();
        drop(self.stop.lock().take());
        let mut state = mem::take(&mut *self.state.lock());
        if state.may_still_run {
            // An abandoned launch may yet record its event.
            return state.unfinished.drain(..).for_each(|work| mem::forget(work.event));
        }
        let Ok(_context) = self.device.bind() else { return };
        // SAFETY: all work has ended or has been aborted, and no more can be queued.
        unsafe { mem::take(&mut state.lanes).destroy(self.device) };
    }
}

impl State {
    fn is_idle(&self) -> bool {
        self.unfinished.is_empty() && !self.launching
    }

    /// Asks the verdict of the oldest work, which has this `number` and has ended. If its lane is
    /// still busy, this asks all that has ended, since what follows rejected work may never end.
    fn ask_verdicts(&mut self, number: u64) -> Result<()> {
        let most = if self.succeeded < number { usize::MAX } else { 1 };
        for work in self.unfinished.iter_mut().take(most).filter(|work| work.verdict.is_some()) {
            if !work.event.has_fired()? {
                break;
            }
            work.verdict.take().map_or(Ok(()), |verdict| verdict()).map_err(Error::Rejected)?;
        }
        Ok(())
    }
}
