//! Host callbacks, which run on the thread that subscribed to their stream.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ordering::{Mark, Uses};
use super::stream;
use crate::abi::OpaqueId;
use crate::error::{Result, acl};
use crate::state::{self, State};

pub(crate) type Callback = unsafe extern "C" fn(*mut c_void);

#[derive(Default)]
pub(crate) struct Reports {
    /// Each stream's thread, as a `pthread_t`.
    subscribers: HashMap<OpaqueId, u64>,
    due: VecDeque<Report>,
}

struct Report {
    thread: u64,
    function: Callback,
    data: usize,
    mark: Mark,
    has_run: Arc<AtomicBool>,
}

impl Reports {
    pub(crate) fn forget(&mut self, stream: OpaqueId) {
        self.subscribers.remove(&stream);
    }
}

pub(crate) fn subscribe(thread: u64, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    let subscribers = &mut state.reports.subscribers;
    require!(!subscribers.contains_key(&stream), acl::STREAM_SUBSCRIBE, "already subscribed");
    subscribers.insert(stream, thread);
    Ok(())
}

pub(crate) fn unsubscribe(thread: u64, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    let subscriber = state.reports.subscribers.get(&stream);
    require!(subscriber == Some(&thread), acl::THREAD_SUBSCRIBE, "the thread is not subscribed");
    state.reports.forget(stream);
    Ok(())
}

pub(crate) fn launch(
    function: Option<Callback>,
    data: usize,
    blocks: bool,
    on: OpaqueId,
) -> Result {
    let mut state = state::lock();
    let stream = super::queue::admit(&mut state, on)?;
    let function = function.ok_or_else(|| misuse!(acl::NULL_POINTER, "the callback is null"))?;
    let Some(&thread) = state.reports.subscribers.get(&stream) else {
        return Err(misuse!(acl::NO_SUBSCRIBER, "no thread has subscribed to the stream"));
    };
    let has_run = Arc::new(AtomicBool::new(false));
    let report =
        Report { thread, function, data, mark: state.mark(stream), has_run: has_run.clone() };
    let position = state.enqueue(stream, Uses::default(), move |running| {
        state::lock().reports.due.push_back(report);
        state::announce_change();
        running.wait_until(|_| !blocks || has_run.load(Ordering::SeqCst))
    })?;
    // Asking to be called back is a way of waiting.
    state.release(position);
    Ok(())
}

pub(crate) fn process(timeout_ms: i32) -> Result {
    // SAFETY: `pthread_self` has no preconditions.
    let me = unsafe { libc::pthread_self() };
    let next = |state: &mut State| {
        let due = &mut state.reports.due;
        let report = due.remove(due.iter().position(|report| report.thread == me)?)?;
        state.observe(&report.mark);
        Some(report)
    };
    let report = state::wait_for(&mut state::lock(), stream::deadline(timeout_ms)?, next);
    let report = report.ok_or_else(|| failure!(acl::REPORT_TIMEOUT, "no callback came due"))?;
    // SAFETY: the client gave this function and this argument to be called together.
    unsafe { (report.function)(std::ptr::with_exposed_provenance_mut(report.data)) };
    let _state = state::lock();
    report.has_run.store(true, Ordering::SeqCst);
    state::announce_change();
    Ok(())
}
