//! Host callbacks, which run on the thread that subscribed to their stream.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::ordering::{Mark, Uses};
use super::stream;
use crate::abi::OpaqueId;
use crate::error::{Result, acl};
use crate::state::{self, State};

pub(crate) type Callback = unsafe extern "C" fn(*mut c_void);

/// A callback that has come due.
pub(crate) struct Report {
    thread: u64,
    function: Callback,
    data: usize,
    mark: Mark,
    has_run: Arc<AtomicBool>,
}

impl State {
    fn subscriber(&mut self, stream: OpaqueId) -> Result<&mut Option<u64>> {
        let stream = self.own_stream(stream)?;
        Ok(&mut self.streams.get_mut(&stream).expect("the stream is live").subscriber)
    }
}

pub(crate) fn subscribe(thread: u64, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let subscriber = state.subscriber(stream)?;
    require!(subscriber.is_none(), acl::STREAM_SUBSCRIBE, "already subscribed");
    *subscriber = Some(thread);
    Ok(())
}

pub(crate) fn unsubscribe(thread: u64, stream: OpaqueId) -> Result {
    let removed = state::lock().subscriber(stream)?.take_if(|subscriber| *subscriber == thread);
    require!(removed.is_some(), acl::THREAD_SUBSCRIBE, "the thread is not subscribed");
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
    let Some(thread) = state.streams.get(&stream).and_then(|stream| stream.subscriber) else {
        return Err(misuse!(acl::NO_SUBSCRIBER, "no thread has subscribed to the stream"));
    };
    let has_run = Arc::new(AtomicBool::new(false));
    let report =
        Report { thread, function, data, mark: state.mark(stream), has_run: has_run.clone() };
    let position = state.enqueue(stream, Uses::default(), move |running| {
        state::lock().reports.push_back(report);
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
        let due = &mut state.reports;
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
