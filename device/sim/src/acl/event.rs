//! Events. One that is complete says nothing of whether the work before it succeeded.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::ordering::{Mark, Uses};
use super::{queue, stream};
use crate::abi::{OpaqueId, Out};
use crate::error::{Result, acl};
use crate::settings::SETTINGS;
use crate::state::{self, State};

pub(crate) const SYNC: u32 = 0x1;
pub(crate) const TIMED: u32 = 0x8;
const KNOWN_FLAGS: u32 = 0x7B;

pub(crate) struct Event {
    pub(crate) device: usize,
    flags: u32,
    /// Made by the `Ex` call. Other events need a reset between a stream's wait and a new record.
    is_reusable: bool,
    needs_reset: bool,
    record: Option<Record>,
}

#[derive(Clone)]
struct Record {
    mark: Mark,
    time: Arc<OnceLock<Instant>>,
}

impl State {
    /// Needs no context: the datasystem polls events from threads that have none.
    fn event(&mut self, handle: OpaqueId) -> Result<&mut Event> {
        let event = self.events.get_mut(&handle);
        event.ok_or_else(|| misuse!(acl::BAD_PARAMETER, "{handle} is not a live event"))
    }

    fn event_on_this_device(&mut self, handle: OpaqueId) -> Result<&mut Event> {
        let device = self.context()?.device;
        let event = self.event(handle)?;
        let owner = event.device;
        require!(
            owner == device,
            acl::WRONG_CONTEXT,
            "the event is device {owner}'s, not {device}'s"
        );
        Ok(event)
    }
}

pub(crate) fn create(new: Out<OpaqueId>, flags: u32, is_reusable: bool) -> Result {
    new.check()?;
    let mut state = state::lock();
    let device = state.context()?.device;
    require!(flags != 0 && flags & !KNOWN_FLAGS == 0, acl::BAD_PARAMETER, "bad flags {flags:#x}");
    if state.devices[device].events >= SETTINGS.chip.event_limit() {
        return Err(failure!(acl::NO_EVENT_LEFT, "device {device} has no event left"));
    }
    state.devices[device].events += 1;
    let handle = OpaqueId::fresh();
    state
        .events
        .insert(handle, Event { device, flags, is_reusable, needs_reset: false, record: None });
    new.set(handle)
}

pub(crate) fn destroy(event: OpaqueId) -> Result {
    let mut state = state::lock();
    let device = state.event(event)?.device;
    state.events.remove(&event);
    state.devices[device].events -= 1;
    Ok(())
}

pub(crate) fn record(event: OpaqueId, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = queue::admit(&mut state, stream)?;
    require!(
        !state.event_on_this_device(event)?.needs_reset,
        acl::BAD_PARAMETER,
        "a stream has waited for this event: reset it first, or use aclrtCreateEventExWithFlag"
    );
    let time = Arc::new(OnceLock::new());
    let stamp = time.clone();
    state.enqueue(stream, Uses::default(), move |_| {
        stamp.get_or_init(Instant::now);
        Ok(())
    })?;
    let mark = state.mark(stream);
    state.event(event)?.record = Some(Record { mark, time });
    Ok(())
}

pub(crate) fn reset(event: OpaqueId, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    state.own_stream(stream)?;
    let event = state.event_on_this_device(event)?;
    require!(!event.is_reusable, acl::NOT_SUPPORTED, "an Ex event cannot be reset");
    (event.record, event.needs_reset) = (None, false);
    Ok(())
}

pub(crate) fn make_stream_wait(stream: OpaqueId, event: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = queue::admit(&mut state, stream)?;
    let event = state.event_on_this_device(event)?;
    require!(event.flags & SYNC != 0, acl::BAD_PARAMETER, "the event lacks ACL_EVENT_SYNC");
    let Some(Record { mark, .. }) = event.record.clone() else {
        require!(event.is_reusable, acl::BAD_PARAMETER, "the event has not been recorded");
        return Ok(());
    };
    event.needs_reset = !event.is_reusable;
    state.order_after(stream, &mark);
    state.enqueue(stream, Uses::default(), move |running| {
        running.wait_until(|state| state.release(mark.position))
    })?;
    Ok(())
}

/// Unlike a stream's status, 1 means complete.
pub(crate) fn query(event: OpaqueId, status: Out<u32>) -> Result {
    let mut state = state::lock();
    let record = state.event(event)?.record.clone();
    let Some(Record { mark, .. }) = record else { return status.set(0) };
    state.check_running(mark.position.stream)?;
    status.set(state.poll(&mark).into())
}

pub(crate) fn synchronize(event: OpaqueId, timeout_ms: i32) -> Result {
    let mut state = state::lock();
    let deadline = stream::deadline(timeout_ms)?;
    let Some(record) = state.event(event)?.record.clone() else { return Ok(()) };
    if !queue::wait(&mut state, &record.mark, deadline)? {
        return Err(failure!(acl::EVENT_TIMEOUT, "the event is pending after {timeout_ms} ms"));
    }
    state.check_running(record.mark.position.stream)
}

pub(crate) fn elapsed(milliseconds: Out<f32>, start: OpaqueId, end: OpaqueId) -> Result {
    let mut state = state::lock();
    let mut time = |handle| {
        let event = state.event(handle)?;
        require!(
            event.flags & TIMED != 0,
            acl::BAD_PARAMETER,
            "the event lacks ACL_EVENT_TIME_LINE"
        );
        let seen = event.record.clone().filter(|record| state.precedes(record.mark.position, None));
        let time = seen.and_then(|record| record.time.get().copied());
        time.ok_or_else(|| misuse!(acl::EVENT_NOT_COMPLETE, "nothing has waited for the event"))
    };
    let (start, end) = (time(start)?, time(end)?);
    milliseconds.set(end.saturating_duration_since(start).as_secs_f32() * 1e3)
}
