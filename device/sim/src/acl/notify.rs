//! Notifies: signals between streams, where each wait consumes one record.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use super::device;
use super::ordering::{Mark, Position, Uses};
use crate::abi::{OpaqueId, Out};
use crate::error::{Result, acl};
use crate::state::{self, State};

/// At most one of the queues has entries.
#[derive(Default)]
pub(crate) struct Notify {
    records: VecDeque<Mark>,
    /// Streams that wait for a record yet to be queued.
    waits: VecDeque<(OpaqueId, Arc<OnceLock<Position>>)>,
}

impl State {
    fn notify(&mut self, handle: OpaqueId) -> Result<&mut Notify> {
        let notify = self.notifies.get_mut(&handle);
        notify.ok_or_else(|| misuse!(acl::BAD_PARAMETER, "{handle} is not a live notify"))
    }

    /// Pairs the oldest wait with the oldest record.
    fn match_up(&mut self, handle: OpaqueId) -> Result {
        let notify = self.notify(handle)?;
        if !notify.records.is_empty()
            && let Some((stream, awaited)) = notify.waits.pop_front()
            && let Some(mark) = notify.records.pop_front()
        {
            awaited.get_or_init(|| mark.position);
            self.order_after(stream, &mark);
            state::announce_change();
        }
        Ok(())
    }
}

pub(crate) fn create(index: i32, new: Out<OpaqueId>) -> Result {
    device::index(index)?;
    let mut state = state::lock();
    state.context()?;
    let handle = OpaqueId::fresh();
    new.set(handle)?;
    state.notifies.insert(handle, Notify::default());
    Ok(())
}

pub(crate) fn destroy(notify: OpaqueId) -> Result {
    let mut state = state::lock();
    state.notify(notify)?;
    state.notifies.remove(&notify);
    Ok(())
}

pub(crate) fn record(notify: OpaqueId, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let mark = state.mark(state.own_stream(stream)?);
    state.notify(notify)?.records.push_back(mark);
    state.match_up(notify)
}

pub(crate) fn wait(notify: OpaqueId, stream: OpaqueId) -> Result {
    let mut state = state::lock();
    let stream = super::queue::admit(&mut state, stream)?;
    let awaited = Arc::new(OnceLock::new());
    state.notify(notify)?.waits.push_back((stream, awaited.clone()));
    state.enqueue(stream, Uses::default(), move |running| {
        running.wait_until(|state| awaited.get().is_some_and(|&record| state.release(record)))
    })?;
    state.match_up(notify)
}
