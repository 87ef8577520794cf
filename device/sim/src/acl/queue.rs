//! Deferred work.
//!
//! A task runs only once it is *released*: when the host waits or polls for it, when released work
//! on another stream waits for it, or when a peer rank needs it. Each stream has its own thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use parking_lot::{Condvar, MutexGuard};

use super::ordering::{Clock, Mark, Position, Uses};
use crate::abi::OpaqueId;
use crate::error::{Error, Result, acl};
use crate::monitor::{self, Action, Call};
use crate::state::{self, Guard, State};

/// The tasks that fit in a stream.
const DEPTH: u64 = 2048;

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) context: OpaqueId,
    pub(crate) device: usize,
    pub(crate) is_default: bool,
    /// The overflow mode at its creation, which it keeps.
    pub(crate) saturates: bool,
    /// The thread that runs its callbacks, as a `pthread_t`.
    pub(crate) subscriber: Option<u64>,
    /// The first failure that no synchronisation has reported yet.
    pub(crate) failure: Option<Error>,
    /// What the next task comes after, on other streams.
    pub(crate) clock: Clock,
    // The rest count tasks from the stream's creation.
    pub(crate) seen: u64,
    queued: u64,
    released: u64,
    finished: u64,
    discarded: u64,
    tasks: VecDeque<Task>,
    worker: Option<JoinHandle<()>>,
    wake_worker: Arc<Condvar>,
}

struct Task {
    call: Call,
    uses: Uses,
    work: Box<dyn FnOnce(&Running) -> Result + Send>,
}

/// A task's view of its stream.
pub(crate) struct Running {
    position: Position,
    pub(crate) function: &'static str,
}

impl Running {
    pub(crate) fn check_aborted(&self, state: &State) -> Result {
        match state.streams.get(&self.position.stream) {
            Some(stream) if stream.discarded < self.position.tasks => Ok(()),
            _ => Err(aborted()),
        }
    }

    /// Like [`state::wait_for`], but an abort ends the wait.
    pub(crate) fn wait_for<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<Option<T>> {
        let check = |state: &mut State| match self.check_aborted(state) {
            Ok(()) => check(state).map(Ok),
            Err(error) => Some(Err(error)),
        };
        state::wait_for(&mut state::lock(), deadline, check).transpose()
    }

    /// Like [`state::wait_until`], but an abort ends the wait.
    pub(crate) fn wait_until(&self, mut is_done: impl FnMut(&mut State) -> bool) -> Result {
        self.wait_for(None, |state| is_done(state).then_some(())).map(drop)
    }
}

fn aborted() -> Error {
    failure!(acl::ABORTED, "the stream was aborted")
}

impl State {
    pub(crate) fn add_stream(
        &mut self,
        context: OpaqueId,
        device: usize,
        is_default: bool,
    ) -> OpaqueId {
        let handle = OpaqueId::fresh();
        let saturates = self.operators.saturates();
        let stream = Stream { context, device, is_default, saturates, ..Stream::default() };
        self.streams.insert(handle, stream);
        handle
    }

    /// The end of all that is queued on the stream now.
    pub(crate) fn mark(&self, stream: OpaqueId) -> Mark {
        let found = self.streams.get(&stream);
        let (tasks, mut clock) = found.map(|s| (s.queued, s.clock.clone())).unwrap_or_default();
        clock.insert(stream, tasks);
        Mark { position: Position { stream, tasks }, clock }
    }

    pub(crate) fn enqueue(
        &mut self,
        handle: OpaqueId,
        uses: Uses,
        work: impl FnOnce(&Running) -> Result + Send + 'static,
    ) -> Result<Position> {
        self.push(handle, Task { call: monitor::current_call(), uses, work: Box::new(work) })
    }

    /// Queues a task that only orders others, and that injected faults therefore pass by.
    pub(crate) fn enqueue_faultless(
        &mut self,
        handle: OpaqueId,
        work: impl FnOnce(&Running) -> Result + Send + 'static,
    ) -> Result<Position> {
        let call = Call { fault: None, ..monitor::current_call() };
        self.push(handle, Task { call, uses: Uses::default(), work: Box::new(work) })
    }

    fn push(&mut self, handle: OpaqueId, task: Task) -> Result<Position> {
        let gone = || misuse!(acl::WRONG_CONTEXT, "the stream was destroyed during the call");
        let stream = self.streams.get_mut(&handle).ok_or_else(gone)?;
        if stream.worker.is_none() {
            let worker = thread::Builder::new().name("sim-stream".into());
            let worker = worker.spawn(move || serve(handle));
            stream.worker = Some(worker.map_err(|e| failure!(acl::INTERNAL, "no thread: {e}"))?);
        }
        let uses = task.uses.clone();
        stream.tasks.push_back(task);
        stream.queued += 1;
        let position = Position { stream: handle, tasks: stream.queued };
        self.note_uses(position, &uses);
        Ok(position)
    }

    /// Lets the stream run up to `position`, and tells whether it is there already.
    pub(crate) fn release(&mut self, position: Position) -> bool {
        let Some(stream) = self.streams.get_mut(&position.stream) else { return true };
        if stream.released < position.tasks {
            stream.released = position.tasks;
            stream.wake_worker.notify_one();
        }
        stream.finished >= position.tasks
    }

    /// A query: the first one for unfinished work always says no.
    pub(crate) fn poll(&mut self, mark: &Mark) -> bool {
        let is_reached = self.release(mark.position);
        if is_reached {
            self.observe(mark);
        }
        is_reached
    }

    fn discarded(&self, stream: OpaqueId) -> Option<u64> {
        self.streams.get(&stream).map(|stream| stream.discarded)
    }
}

/// Checks a stream that is about to get a task, and waits, with no deadline, until it has room.
pub(crate) fn admit(state: &mut Guard, stream: OpaqueId) -> Result<OpaqueId> {
    let stream = state.own_stream(stream)?;
    let has_room = |state: &mut State| {
        let tasks = state.streams.get(&stream).map_or(0, |stream| stream.queued);
        state.release(Position { stream, tasks: (tasks + 1).saturating_sub(DEPTH) })
    };
    let discarded_before = state.discarded(stream);
    state::wait_until(state, has_room);
    if state.discarded(stream) != discarded_before {
        return Err(aborted());
    }
    state.check_running(stream).map(|()| stream)
}

/// Waits on the host. Gives false at the deadline, and an error if an abort ends the wait.
pub(crate) fn wait(state: &mut Guard, mark: &Mark, deadline: Option<Instant>) -> Result<bool> {
    let Position { stream, tasks } = mark.position;
    let discarded_before = state.discarded(stream);
    let reached = |state: &mut State| state.release(mark.position).then_some(());
    if state::wait_for(state, deadline, reached).is_none() {
        return Ok(false);
    }
    if discarded_before.is_some_and(|before| before < tasks)
        && state.discarded(stream).is_some_and(|now| now >= tasks)
    {
        return Err(aborted());
    }
    state.observe(mark);
    Ok(true)
}

/// Drops all queued work, and waits for the running task to notice.
pub(crate) fn discard(state: &mut Guard, handle: OpaqueId) {
    let position = state.mark(handle).position;
    let Some(stream) = state.streams.get_mut(&handle) else { return };
    stream.discarded = position.tasks;
    state::announce_change();
    state::wait_until(state, |state| state.release(position));
    // Proves nothing about other streams: the waits for them were dropped too.
    if let Some(stream) = state.streams.get_mut(&handle) {
        stream.seen = stream.seen.max(position.tasks);
        stream.clock.clear();
        stream.failure = None;
    }
}

/// Forgets an idle stream, and joins its thread.
pub(crate) fn remove(state: &mut Guard, handle: OpaqueId) {
    let Some(stream) = state.streams.remove(&handle) else { return };
    stream.wake_worker.notify_one();
    state::announce_change();
    if let Some(worker) = stream.worker {
        _ = MutexGuard::unlocked(state, || worker.join());
    }
}

fn serve(handle: OpaqueId) {
    let mut state = state::lock();
    while let Some(stream) = state.streams.get_mut(&handle) {
        let next = (stream.finished < stream.released).then(|| stream.tasks.pop_front());
        let Some(task) = next.flatten() else {
            stream.wake_worker.clone().wait(&mut state);
            continue;
        };
        let position = Position { stream: handle, tasks: stream.finished + 1 };
        let is_skipped = position.tasks <= stream.discarded || state.check_running(handle).is_err();
        let attempt = || if is_skipped { Ok(()) } else { run(task, position) };
        let outcome = MutexGuard::unlocked(&mut state, attempt);
        if let Some(stream) = state.streams.get_mut(&handle) {
            stream.finished = position.tasks;
            if let Err(error) = outcome
                && position.tasks > stream.discarded
            {
                stream.failure.get_or_insert_with(|| error.clone());
                let context = stream.context;
                state.note_failure(context, &error);
            }
        }
        state::announce_change();
    }
}

fn run(Task { call, uses, work }: Task, position: Position) -> Result {
    let running = Running { position, function: call.function };
    let attempt = || {
        match call.fault {
            Some(Action::Stall) => running.wait_until(|_| call.is_fault_cleared())?,
            Some(Action::Fail) => return Err(failure!(acl::DMA_FAULT, "injected fault")),
            _ => {}
        }
        work(&running)?;
        if uses.iter().any(|(span, _)| span.block.is_freed.load(Ordering::SeqCst)) {
            return Err(failure!(acl::DMA_FAULT, "its memory was freed before it ran"));
        }
        Ok(())
    };
    catch_unwind(AssertUnwindSafe(attempt))
        .unwrap_or_else(|_| Err(failure!(acl::INTERNAL, "the simulator panicked")))
        .map_err(|error| match error.text.starts_with("a queued ") {
            // It was handed on from HCCL's own stream.
            true => error,
            false => failure!(error.code, "a queued {} failed: {}", call.function, error.text),
        })
}
