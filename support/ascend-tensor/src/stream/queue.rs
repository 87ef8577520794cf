//! A stream's unfinished work: proving it done, and dealing with its failure.
//!
//! Each piece of work ends with an ACL event. A fired event proves that the work's memory is idle,
//! but not that the work succeeded: a stream runs on after a failure, and reports it only to a
//! synchronisation that finds it empty. So the stream is synchronised whenever it has run dry.
//! While later work keeps it busy, an event alone is believed only until HCCL could have given up
//! on the work: to the work's deadline, or for longer if the stream's owner knows HCCL's limit.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use ascend_acl_sys as sys;
use parking_lot::Mutex;

use super::work::{RawEvent, Work};
use crate::runtime::call;
use crate::{Device, Error, Event, Result};

/// Bounds the synchronisation of a stream that is known to be empty.
const EMPTY_SYNC_TIMEOUT_MS: i32 = 10_000;

pub(crate) struct Queue {
    pub(super) device: Device,
    pub(super) stream: sys::aclrtStream,
    /// Held by the one thread that is queuing work.
    pub(super) turn: Mutex<()>,
    /// See [`Stream::for_library`](super::Stream::for_library).
    library_timeout: Duration,
    state: Mutex<State>,
    /// The number of the last work that is done. It changes only under `state`.
    done: AtomicU64,
    /// Set under `state`, once the memory of the unfinished work has been marked.
    failure: OnceLock<Error>,
}

// SAFETY: any thread that has bound the device's context may use its streams.
unsafe impl Send for Queue {}
// SAFETY: as above, and `turn` keeps work from being interleaved.
unsafe impl Sync for Queue {}

#[derive(Default)]
struct State {
    /// The work after number `done`, in order. Failed work stays until the stream is closed.
    unfinished: VecDeque<Work>,
    /// Emptied records, so that a warm stream allocates nothing.
    spare: Vec<Work>,
    /// The number of the last work that a synchronisation has vouched for.
    verified: u64,
    /// A thread is making raw calls whose work is not yet in `unfinished`.
    launching: bool,
    /// Failed work may still be running, or may yet be queued.
    out_of_control: bool,
    health_check: Option<HealthCheck>,
}

type HealthCheck = Box<dyn Fn() -> Result<(), String> + Send>;

impl Queue {
    pub(super) fn new(
        device: Device,
        library_timeout: Duration,
        check: HealthCheck,
    ) -> Result<Self> {
        let _context = device.bind()?;
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(device.acl(), aclrtCreateStream(&mut stream)) }?;
        Ok(Self {
            device,
            stream,
            turn: Mutex::new(()),
            library_timeout,
            state: Mutex::new(State { health_check: Some(check), ..State::default() }),
            done: AtomicU64::new(0),
            failure: OnceLock::new(),
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    fn done(&self) -> u64 {
        self.done.load(Ordering::Acquire)
    }

    pub(super) fn is_settled(&self, number: u64) -> bool {
        self.done() >= number || self.failure.get().is_some()
    }

    pub(super) fn last_event(self: &Arc<Self>) -> Event {
        let state = self.state.lock();
        Event { queue: Arc::clone(self), number: self.done() + state.unfinished.len() as u64 }
    }

    /// A blank record, and the number of unfinished pieces of work.
    pub(super) fn blank_work(
        &self,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<(Work, usize)> {
        let (begun, deadline) = (Instant::now(), deadline::after(timeout));
        let mut state = self.state.lock();
        let (spare, backlog) = (state.spare.pop(), state.unfinished.len());
        drop(state);
        let (event, accesses, after) = match spare {
            Some(work) => (work.event, work.accesses, work.after),
            None => (RawEvent::new(self.device)?, Vec::new(), Vec::new()),
        };
        Ok((Work { event, operation, timeout, begun, deadline, accesses, after }, backlog))
    }

    /// Lets go of the work's memory. That may run a foreign owner's code, so no lock is held.
    pub(super) fn recycle(&self, mut work: Work) {
        work.accesses.clear();
        work.after.clear();
        self.state.lock().spare.push(work);
    }

    /// The holder of `turn` calls this before its first raw call, and then `finish_launch`.
    pub(super) fn start_launch(&self) -> Result<()> {
        let mut state = self.state.lock();
        self.check()?;
        state.launching = true;
        Ok(())
    }

    /// Takes over work that was queued whole, or in part if there is a `failure`.
    pub(super) fn finish_launch(
        self: &Arc<Self>,
        work: Work,
        failure: Option<Error>,
    ) -> Result<Event> {
        let mut state = self.state.lock();
        state.launching = false;
        let index = state.unfinished.len();
        let event = Event { queue: Arc::clone(self), number: self.done() + index as u64 + 1 };
        for access in &work.accesses {
            if access.writes {
                access.memory.usage.overwrite(&access.addresses);
            }
            access.memory.usage.add(&event, access.writes);
        }
        state.unfinished.push_back(work);
        match self.failure.get().cloned().or(failure) {
            None => Ok(event),
            Some(failure) => {
                self.discard(&mut state, if self.failure.get().is_some() { index } else { 0 });
                Err(self.failure.get_or_init(|| failure).clone())
            }
        }
    }

    /// # Safety
    /// `stream` is a live stream of the current context, which is this device's.
    pub(super) unsafe fn hold_back(&self, stream: sys::aclrtStream, number: u64) -> Result<()> {
        // The lock keeps the event from being reused before the other stream has taken note of it.
        let state = self.state.lock();
        let Some(index) = number.checked_sub(self.done() + 1) else { return Ok(()) };
        self.check()?;
        let event = state.unfinished[index as usize].event.handle;
        // SAFETY: the caller vouches for the stream, and the event has been recorded.
        unsafe { call!(self.device.acl(), aclrtStreamWaitEvent(stream, event)) }
    }

    pub(super) fn poll(&self, number: u64) -> Result<bool> {
        if !self.is_settled(number) {
            self.advance();
        }
        if !self.is_settled(number)
            && let Err(failure) = self.check_progress()
        {
            self.fail(failure);
        }
        // Once there is a failure, `done` is final. So read them in this order.
        let health = self.check();
        if self.done() >= number { Ok(true) } else { health.map(|()| false) }
    }

    /// Retires all the work that can be proven done.
    pub(crate) fn advance(&self) {
        loop {
            match self.retire_oldest() {
                Ok(Some(work)) => self.recycle(work),
                Ok(None) => return,
                Err(failure) => return self.fail(failure),
            }
        }
    }

    fn retire_oldest(&self) -> Result<Option<Work>> {
        let mut state = self.state.lock();
        let (Some(oldest), Some(newest), None) =
            (state.unfinished.front(), state.unfinished.back(), self.failure.get())
        else {
            return Ok(None);
        };
        let _context = self.device.bind()?;
        if !oldest.event.has_fired()? {
            return Ok(None);
        }
        if let Some(earlier) = oldest.after.iter().find(|event| event.queue.done() < event.number) {
            // Work only waits for earlier work, so this recursion ends.
            let earlier = earlier.clone();
            drop(state);
            return if earlier.is_done()? { self.retire_oldest() } else { Ok(None) };
        }
        let number = self.done() + 1;
        if state.verified < number {
            if !state.launching && (state.unfinished.len() == 1 || newest.event.has_fired()?) {
                // SAFETY: the stream lives while it has unfinished work.
                let verdict = unsafe {
                    call!(
                        self.device.acl(),
                        aclrtSynchronizeStreamWithTimeout(self.stream, EMPTY_SYNC_TIMEOUT_MS)
                    )
                };
                if let Err(failure) = verdict {
                    // ACL reports a failure only once, so no other thread may look in between.
                    self.fail_locked(&mut state, failure);
                    return Ok(None);
                }
                state.verified = self.done() + state.unfinished.len() as u64;
            } else if oldest.begun.elapsed() >= oldest.timeout.max(self.library_timeout) {
                return Ok(None);
            } else if let Some(check) = &state.health_check {
                check().map_err(Error::Aborted)?;
            }
        }
        self.done.store(number, Ordering::Release);
        Ok(state.unfinished.pop_front())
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
    }

    pub(super) fn abandon(&self, failure: Error) {
        let mut state = self.state.lock();
        state.out_of_control = true;
        self.fail_locked(&mut state, failure);
        state.unfinished.iter().for_each(|work| self.leak(work));
    }

    fn fail_locked(&self, state: &mut State, failure: Error) {
        self.failure.get_or_init(|| {
            self.discard(state, 0);
            failure
        });
    }

    /// Stops the device, and marks the memory of the unfinished work from index `first` on.
    fn discard(&self, state: &mut State, first: usize) {
        if state.unfinished.is_empty() && !state.launching {
            return;
        }
        // SAFETY: the stream lives while it has unfinished work.
        let abort = |_context| unsafe { call!(self.device.acl(), aclrtStreamAbort(self.stream)) };
        state.out_of_control |= self.device.bind().and_then(abort).is_err();
        for access in state.unfinished.range(first..).flat_map(|work| &work.accesses) {
            if access.writes {
                access.memory.usage.make_undefined(access.addresses.clone());
            }
        }
        if state.out_of_control {
            state.unfinished.iter().for_each(|work| self.leak(work));
        }
    }

    fn leak(&self, work: &Work) {
        for access in work.accesses.iter().filter(|access| access.memory.usage.leak()) {
            self.device.count_leak(access.memory.len);
            mem::forget(Arc::clone(&access.memory));
        }
    }

    /// Destroys the raw stream. All its work is settled, and no more can be queued.
    pub(super) fn close(&self) {
        let state = mem::take(&mut *self.state.lock());
        if state.out_of_control {
            return;
        }
        let Ok(_context) = self.device.bind() else { return };
        // SAFETY: the stream is ours, and is empty or has been aborted.
        let _ = unsafe { self.device.acl().aclrtDestroyStreamForce(self.stream) };
    }
}
