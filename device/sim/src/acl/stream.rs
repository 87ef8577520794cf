//! The stream calls.

use std::time::{Duration, Instant};

use super::queue::{self, Stream};
use crate::abi::{OpaqueId, Out};
use crate::control::Limit;
use crate::error::{Result, acl};
use crate::settings::SETTINGS;
use crate::state::{self, Guard, State};

const KNOWN_FLAGS: u32 = 0x3F;
const COMPLETE: u32 = 0;
const NOT_READY: u32 = 1;

impl State {
    /// Checks that a stream belongs to the current context. Null means its default stream.
    pub(crate) fn own_stream(&self, handle: OpaqueId) -> Result<OpaqueId> {
        let context = self.context()?;
        if handle == OpaqueId::NULL {
            return Ok(context.default_stream);
        }
        let Some(stream) = self.streams.get(&handle) else {
            return Err(misuse!(acl::WRONG_CONTEXT, "{handle} is not a live stream"));
        };
        require!(
            stream.context == context.handle,
            acl::WRONG_CONTEXT,
            "the stream belongs to another context (on device {}) than the current one (on {})",
            stream.device,
            context.device
        );
        Ok(handle)
    }

    pub(crate) fn streams_where(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<OpaqueId> {
        let found = self.streams.iter().filter(|(_, stream)| wanted(stream));
        found.map(|(&handle, _)| handle).collect()
    }

    /// Each communicator takes a stream too.
    fn streams_left(&self, device: usize) -> u64 {
        let streams = self.streams_where(|stream| stream.device == device && !stream.is_default);
        let communicators = self.communicators.values().filter(|c| c.context.device == device);
        let limit = SETTINGS.limit(Limit::Streams).unwrap_or(SETTINGS.chip.stream_limit());
        limit.saturating_sub((streams.len() + communicators.count()) as u64)
    }

    pub(crate) fn check_stream_left(&self, device: usize) -> Result {
        match self.streams_left(device) {
            0 => Err(failure!(acl::NO_STREAM_LEFT, "EL0009: device {device} has no stream left")),
            _ => Ok(()),
        }
    }

    pub(crate) fn take_failure(&mut self, stream: OpaqueId) -> Result {
        self.streams.get_mut(&stream).and_then(|stream| stream.failure.take()).map_or(Ok(()), Err)
    }
}

pub(crate) fn deadline(timeout_ms: i32) -> Result<Option<Instant>> {
    match timeout_ms {
        -1 => Ok(None),
        1.. => Ok(Some(Instant::now() + Duration::from_millis(timeout_ms as u64))),
        _ => Err(misuse!(acl::BAD_PARAMETER, "a timeout is positive or -1, not {timeout_ms}")),
    }
}

pub(crate) fn create(new: Out<OpaqueId>, priority: u32, flags: u32) -> Result {
    new.check()?;
    let mut state = state::lock();
    let context = state.context()?;
    require!(priority < 8, acl::BAD_PARAMETER, "priority {priority} is not from 0 to 7");
    require!(flags & !KNOWN_FLAGS == 0, acl::BAD_PARAMETER, "unknown flags {flags:#x}");
    state.check_stream_left(context.device)?;
    new.set(state.add_stream(context.handle, context.device, false))
}

pub(crate) fn available(count: Out<u32>) -> Result {
    let state = state::lock();
    count.set(state.streams_left(state.context()?.device).try_into().unwrap_or(u32::MAX))
}

pub(crate) fn destroy(stream: OpaqueId, force: bool) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    require!(!state.streams[&stream].is_default, acl::NULL_POINTER, "this is a default stream");
    if force {
        queue::discard(&mut state, stream);
    }
    drain_and_remove(&mut state, stream);
    Ok(())
}

pub(crate) fn drain_and_remove(state: &mut Guard, stream: OpaqueId) {
    let end = state.mark(stream);
    _ = queue::wait(state, &end, None);
    queue::remove(state, stream);
}

pub(crate) fn synchronize(stream: OpaqueId, timeout_ms: i32) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    synchronize_all(&mut state, &[stream], timeout_ms)
}

pub(crate) fn synchronize_device(timeout_ms: i32) -> Result {
    let mut state = state::lock();
    let context = state.context()?.handle;
    let streams = state.streams_where(|stream| stream.context == context);
    synchronize_all(&mut state, &streams, timeout_ms)
}

/// The only place where failed work comes to light, unless its context stops on failure.
fn synchronize_all(state: &mut Guard, streams: &[OpaqueId], timeout_ms: i32) -> Result {
    let deadline = deadline(timeout_ms)?;
    let ends: Vec<_> = streams.iter().map(|&stream| state.mark(stream)).collect();
    for end in &ends {
        state.release(end.position);
    }
    for end in &ends {
        let is_done = queue::wait(state, end, deadline)?;
        // ACL looks for a stream's failure only after it has seen the stream empty.
        if is_done {
            state.take_failure(end.position.stream)?;
        }
        state.check_running(end.position.stream)?;
        if !is_done {
            return Err(failure!(acl::STREAM_TIMEOUT, "EE1002: still busy after {timeout_ms} ms"));
        }
    }
    Ok(())
}

pub(crate) fn query(stream: OpaqueId, status: Out<u32>) -> Result {
    let mut state = state::lock();
    let end = state.mark(state.own_stream(stream)?);
    status.set(if state.poll(&end) { COMPLETE } else { NOT_READY })
}

pub(crate) fn abort(stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    queue::discard(&mut state, stream);
    Ok(())
}

pub(crate) fn set_failure_mode(stream: OpaqueId, mode: u64) -> Result {
    let mut state = state::lock();
    let stream = state.own_stream(stream)?;
    require!(mode <= 1, acl::BAD_PARAMETER, "{mode} is no failure mode");
    if mode == 1 {
        let context = state.streams[&stream].context;
        state.stop_on_failure(context);
    }
    Ok(())
}
