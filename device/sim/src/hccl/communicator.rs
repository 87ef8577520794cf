//! A live communicator: its state, its queries and its end.

use std::cell::Cell;
use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

use serde_json::Value;

use super::config::{Config, NAME_BYTES};
use super::link::{Frame, Links, Mailbox};
use super::meeting::system_error;
use super::ports::Port;
use crate::abi::{OpaqueId, Out};
use crate::acl::device::Context;
use crate::acl::ordering::Position;
use crate::acl::queue;
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::monitor::{self, Action};
use crate::settings::SETTINGS;
use crate::state::{self, State};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    RootInfo,
    RankTable,
    Split,
}

pub(crate) struct Communicator {
    pub(crate) context: Context,
    pub(super) config: Config,
    pub(super) origin: Origin,
    pub(super) rank: usize,
    /// By rank.
    pub(super) hosts: Vec<String>,
    pub(super) mail: Vec<Mailbox>,
    pub(super) links: Arc<Links>,
    /// The topics, each with a peer, for which links have been set up.
    pub(super) linked: HashSet<(&'static str, usize)>,
    pub(super) collectives: u64,
    pub(super) last_operation: Option<Position>,
    /// Where its operations run, if not on the caller's stream. Made by the first of them.
    pub(super) own_stream: Option<OpaqueId>,
    pub(super) has_buffers: bool,
    pub(super) threads_in_link_setup: usize,
    pub(super) _port: Arc<Port>,
}

/// What a process's communicators on one device have in common.
#[derive(Default)]
pub(crate) struct DeviceShare {
    pub(super) port: Weak<Port>,
    calls: Vec<(Activity, OpaqueId)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Activity {
    Creating,
    Submitting,
}

thread_local! {
    /// HCCL's idea of this thread's device. Operations set it once, and never bring it up to date.
    pub(super) static THREAD_DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Lasts for one call, to find threads that use a device at the same time. Takes the state's lock.
pub(super) struct ActiveCall {
    device: usize,
    call: (Activity, OpaqueId),
}

impl ActiveCall {
    pub(super) fn begin(device: usize, activity: Activity, communicator: OpaqueId) -> Self {
        match THREAD_DEVICE.get() {
            Some(cached) if cached != device && activity == Activity::Submitting => {
                monitor::report(&format!(
                    "HCCL has cached device {cached} for this thread, and it uses {device}"
                ))
            }
            _ => THREAD_DEVICE.set(Some(device)),
        }
        let calls = &mut state::lock().devices[device].hccl.calls;
        if calls.iter().any(|&(other, _)| other == activity) {
            let what = match activity {
                Activity::Creating => "creating a communicator",
                Activity::Submitting => "submitting an operation",
            };
            monitor::report(&format!("another thread is {what} on device {device}"));
        }
        calls.push((activity, communicator));
        Self { device, call: (activity, communicator) }
    }
}

impl Drop for ActiveCall {
    fn drop(&mut self) {
        let calls = &mut state::lock().devices[self.device].hccl.calls;
        if let Some(index) = calls.iter().position(|&call| call == self.call) {
            calls.swap_remove(index);
        }
    }
}

impl Communicator {
    pub(super) fn register(self) -> Result<OpaqueId> {
        let (handle, links) = (OpaqueId::fresh(), self.links.clone());
        let mut state = state::lock();
        state.devices[self.context.device].memory_used += self.memory_used();
        state.communicators.insert(handle, self);
        drop(state);
        links.listen(handle).inspect_err(|_| remove(handle)).map_err(system_error)?;
        Ok(handle)
    }

    pub(super) fn size(&self) -> usize {
        self.hosts.len()
    }

    fn memory_used(&self) -> u64 {
        if self.has_buffers { self.config.footprint() } else { 0 }
    }
}

impl State {
    pub(super) fn communicator(&mut self, handle: OpaqueId) -> Result<&mut Communicator> {
        require!(handle != OpaqueId::NULL, hccl::PTR, "the communicator is null");
        let communicator = self.communicators.get_mut(&handle);
        communicator.ok_or_else(|| misuse!(hccl::PARA, "{handle} is not a live communicator"))
    }

    /// Takes the communicator's device memory, unless it has that already.
    pub(super) fn allocate_buffers(&mut self, handle: OpaqueId) -> Result {
        let communicator = self.communicator(handle)?;
        if !communicator.has_buffers {
            let (device, bytes) = (communicator.context.device, communicator.config.footprint());
            self.check_memory(device, bytes)?;
            self.devices[device].memory_used += bytes;
            self.communicator(handle)?.has_buffers = true;
        }
        Ok(())
    }

    /// Also checks that the communicator was made in the current context.
    pub(super) fn own_communicator(&mut self, handle: OpaqueId) -> Result<&mut Communicator> {
        let context = self.context()?;
        let communicator = self.communicator(handle)?;
        require!(
            communicator.context.handle == context.handle,
            hccl::PARA,
            "the communicator belongs to another context (on device {}, while {} is current)",
            communicator.context.device,
            context.device
        );
        Ok(communicator)
    }
}

/// Link set-up: blocks the host until each of `ranks` has sent its own note on the same topic.
pub(super) fn trade_notes(
    handle: OpaqueId,
    topic: &str,
    note: &Value,
    ranks: &[usize],
) -> Result<Vec<Value>> {
    let mut state = state::lock();
    let communicator = state.communicator(handle)?;
    let timeout = communicator.config.connect_timeout();
    let deadline = Instant::now() + timeout;
    communicator.threads_in_link_setup += 1;
    let (links, me) = (communicator.links.clone(), communicator.rank);
    drop(state);

    let in_time = || Instant::now() < deadline;
    let frame = Frame::Note(topic, note);
    let is_told = |&peer: &usize| peer != me && links.send(peer, &frame, &in_time).is_ok();
    let told: Vec<usize> = ranks.iter().copied().filter(is_told).collect();
    let late = |Communicator { mail, .. }: &Communicator| -> Vec<usize> {
        let has_joined = |peer| peer == me || told.contains(&peer) && mail[peer].has_note(topic);
        ranks.iter().copied().filter(|&peer| !has_joined(peer)).collect()
    };

    let mut state = state::lock();
    state::wait_for(&mut state, Some(deadline), |state| {
        state.communicators.get(&handle).is_none_or(|live| late(live).is_empty()).then_some(())
    });
    let Some(communicator) = state.communicators.get_mut(&handle) else {
        return Err(failure!(hccl::INTERNAL, "HcclCommDestroy interrupted the link set-up"));
    };
    communicator.threads_in_link_setup -= 1;
    let late = late(communicator);
    if late.is_empty() {
        let take = |&peer: &usize| {
            if peer == me { Some(note.clone()) } else { communicator.mail[peer].take_note(topic) }
        };
        return Ok(ranks.iter().filter_map(take).collect());
    }
    drop(state);
    links.sever();
    Err(failure!(
        hccl::NOT_FOUND,
        "EI0006: getting a socket timed out: ranks {late:?} did not join within {timeout:?}"
    ))
}

pub(crate) fn destroy(handle: OpaqueId) -> Result {
    let mut state = state::lock();
    state.context()?;
    let communicator = state.communicator(handle)?;
    let (device, last) = (communicator.context.device, communicator.last_operation);
    let interruptible = communicator.threads_in_link_setup;
    let calls = &state.devices[device].hccl.calls;
    if calls.iter().filter(|&&(_, busy)| busy == handle).count() > interruptible {
        return Err(failure!(hccl::AGAIN, "another thread is using the communicator"));
    }
    if last.is_some_and(|last| !state.precedes(last, None)) {
        monitor::report("the communicator has a queued operation, and nothing has waited for that");
    }
    drop(state);
    THREAD_DEVICE.set(Some(device));
    remove(handle);
    Ok(())
}

pub(super) fn remove(handle: OpaqueId) {
    let mut state = state::lock();
    let Some(communicator) = state.communicators.remove(&handle) else { return };
    state.devices[communicator.context.device].memory_used -= communicator.memory_used();
    if let Some(own) = communicator.own_stream {
        queue::discard(&mut state, own);
        queue::remove(&mut state, own);
    }
    state::announce_change();
    drop(state);
    communicator.links.sever();
}

pub(crate) fn size(handle: OpaqueId, size: Out<u32>) -> Result {
    size.set(state::lock().communicator(handle)?.size() as u32)
}

pub(crate) fn rank(handle: OpaqueId, rank: Out<u32>) -> Result {
    rank.set(state::lock().communicator(handle)?.rank as u32)
}

pub(crate) fn name(handle: OpaqueId, name: Out<u8>) -> Result {
    match state::lock().communicator(handle)?.config.name.as_str() {
        "" => name.set_text(&format!("simulated_{handle}"), NAME_BYTES),
        given => name.set_text(given, NAME_BYTES),
    }
}

/// Says nothing of a dead peer. Only the `fail` fault makes it report an error.
pub(crate) fn async_error(handle: OpaqueId, error: Out<i32>) -> Result {
    state::lock().communicator(handle)?;
    if SETTINGS.chip == Chip::Ascend950 {
        return Err(failure!(hccl::NOT_SUPPORT, "Ascend 950 reports no asynchronous errors"));
    }
    let is_injected = monitor::current_call().fault == Some(Action::Fail);
    error.set(if is_injected { hccl::REMOTE } else { 0 })
}
