//! Initialisation, devices and contexts.

use std::cell::Cell;
use std::collections::HashSet;
use std::path::Path;

use super::{memory, stream};
use crate::abi::{OpaqueId, Out, Text};
use crate::error::{Result, acl};
use crate::hccl::communicator::DeviceShare;
use crate::settings::SETTINGS;
use crate::state::{self, Guard, State};

pub(crate) const RUNS_ON_HOST: u32 = 1;

thread_local! {
    static CURRENT: Cell<OpaqueId> = const { Cell::new(OpaqueId::NULL) };
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    initializations: u64,
    was_finalized: bool,
}

#[derive(Default)]
pub(crate) struct Device {
    default_context: Option<OpaqueId>,
    /// `aclrtSetDevice` calls not yet matched by a reset.
    references: u64,
    pub(crate) peers: HashSet<usize>,
    pub(crate) memory_used: u64,
    pub(crate) events: usize,
    pub(crate) hccl: DeviceShare,
}

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) handle: OpaqueId,
    pub(crate) device: usize,
    pub(crate) default_stream: OpaqueId,
}

impl State {
    /// The calling thread's context, which nearly every call needs.
    pub(crate) fn context(&self) -> Result<Context> {
        self.check_initialized()?;
        self.contexts.get(&CURRENT.get()).copied().ok_or_else(|| match CURRENT.get() {
            OpaqueId::NULL => misuse!(acl::NO_CONTEXT, "this thread has no current context"),
            _ => misuse!(acl::NO_CONTEXT, "this thread's context has been destroyed"),
        })
    }

    fn check_initialized(&self) -> Result {
        let Lifecycle { initializations, was_finalized } = self.lifecycle;
        let reason = if was_finalized { "ACL is finalized" } else { "aclInit has not been called" };
        require!(initializations > 0, acl::UNINITIALIZED, "{reason}");
        Ok(())
    }

    fn add_context(&mut self, device: usize) -> OpaqueId {
        let handle = OpaqueId::fresh();
        let default_stream = self.add_stream(handle, device, true);
        self.contexts.insert(handle, Context { handle, device, default_stream });
        handle
    }

    pub(crate) fn default_context(&self, device: usize) -> Option<Context> {
        self.contexts.get(&self.devices[device].default_context?).copied()
    }

    /// Takes a reference to the device's default context.
    fn retain_device(&mut self, device: usize) -> Result<OpaqueId> {
        self.check_initialized()?;
        let context = match self.devices[device].default_context {
            Some(context) => context,
            None => self.add_context(device),
        };
        self.devices[device].default_context = Some(context);
        self.devices[device].references += 1;
        Ok(context)
    }
}

pub(crate) fn initialize(config: Text) -> Result {
    if !SETTINGS.problems.is_empty() {
        return Err(failure!(acl::DEVICE_SETUP, "{}", SETTINGS.problems.join("; ")));
    }
    let config = if config.is_null() { String::new() } else { config.get()? };
    if !config.is_empty() && !Path::new(&config).is_file() {
        return Err(failure!(acl::INVALID_FILE, "{config:?} is not a file"));
    }
    let lifecycle = &mut state::lock().lifecycle;
    lifecycle.initializations += 1;
    match lifecycle.initializations {
        1 => Ok(()),
        _ => Err(failure!(acl::REPEAT_INITIALIZE, "ACL is already initialized")),
    }
}

pub(crate) fn finalize() -> Result {
    lower_initializations(u64::MAX).map(drop)
}

pub(crate) fn finalize_reference(left: Out<u64>) -> Result {
    let count = lower_initializations(1)?;
    if left.is_null() { Ok(()) } else { left.set(count) }
}

fn lower_initializations(by: u64) -> Result<u64> {
    let lifecycle = &mut state::lock().lifecycle;
    if lifecycle.initializations == 0 {
        return Err(failure!(acl::REPEAT_FINALIZE, "ACL is not initialized"));
    }
    lifecycle.initializations = lifecycle.initializations.saturating_sub(by);
    lifecycle.was_finalized = true;
    Ok(lifecycle.initializations)
}

pub(crate) fn count(count: Out<u32>) -> Result {
    count.set(SETTINGS.visible.len() as u32)?;
    if SETTINGS.visible.is_empty() {
        return Err(failure!(acl::NO_DEVICE, "no device is visible"));
    }
    Ok(())
}

/// Checks a visible index.
pub(crate) fn index(index: i32) -> Result<usize> {
    let count = SETTINGS.visible.len();
    usize::try_from(index)
        .ok()
        .filter(|&index| index < count)
        .ok_or_else(|| misuse!(acl::BAD_DEVICE, "there is no device {index}: {count} are visible"))
}

pub(crate) fn physical_id(device: i32, id: Out<u32>) -> Result {
    id.set(SETTINGS.visible[index(device)?])
}

pub(crate) fn visible_index(id: u32, index: Out<i32>) -> Result {
    let position = SETTINGS.visible.iter().position(|&visible| visible == id);
    index.set(position.ok_or_else(|| failure!(acl::BAD_DEVICE, "device {id} is hidden"))? as i32)
}

pub(crate) fn set(device: i32) -> Result {
    CURRENT.set(state::lock().retain_device(index(device)?)?);
    Ok(())
}

/// Asking is how a caller learns that it has no context, so that is no misuse.
pub(crate) fn probe_context() -> Result<Context> {
    state::lock().context().map_err(|error| failure!(acl::NO_CONTEXT, "{}", error.text))
}

pub(crate) fn reset(device: i32, force: bool) -> Result {
    let (mut state, index) = (state::lock(), index(device)?);
    let device = &mut state.devices[index];
    require!(device.references > 0, acl::BAD_DEVICE, "device {index} is not set");
    device.references = if force { 0 } else { device.references - 1 };
    if device.references == 0
        && let Some(context) = device.default_context.take()
    {
        remove_context(&mut state, context);
    }
    Ok(())
}

pub(crate) fn create_context(new: Out<OpaqueId>, device: i32) -> Result {
    new.check()?;
    let mut state = state::lock();
    state.check_initialized()?;
    CURRENT.set(state.add_context(index(device)?));
    new.set(CURRENT.get())
}

pub(crate) fn destroy_context(context: OpaqueId) -> Result {
    let mut state = state::lock();
    require!(state.contexts.contains_key(&context), acl::NO_CONTEXT, "{context} is no context");
    require!(
        state.devices.iter().all(|device| device.default_context != Some(context)),
        acl::BAD_PARAMETER,
        "a default context ends only with aclrtResetDevice"
    );
    remove_context(&mut state, context);
    Ok(())
}

/// Drains and destroys the context's streams. The device's last context takes the rest with it.
fn remove_context(state: &mut Guard, context: OpaqueId) {
    let Some(Context { device, .. }) = state.contexts.remove(&context) else { return };
    for stream in state.streams_where(|stream| stream.context == context) {
        stream::drain_and_remove(state, stream);
    }
    if state.contexts.values().all(|other| other.device != device) {
        memory::free_all(state, device);
        state.events.retain(|_, event| event.device != device);
        state.devices[device].events = 0;
        state.devices[device].peers.clear();
    }
    if CURRENT.get() == context {
        CURRENT.set(OpaqueId::NULL);
    }
}

pub(crate) fn set_context(context: OpaqueId) -> Result {
    require!(context != OpaqueId::NULL, acl::NULL_POINTER, "the context is null");
    let is_live = state::lock().contexts.contains_key(&context);
    require!(is_live, acl::NO_CONTEXT, "{context} is no context");
    CURRENT.set(context);
    Ok(())
}

pub(crate) fn can_access_peer(can: Out<i32>, device: i32, peer: i32) -> Result {
    require!(index(device)? != index(peer)?, acl::BAD_PARAMETER, "a device is not its own peer");
    can.set(1)
}

pub(crate) fn set_peer_access(peer: i32, flags: u32, enabled: bool) -> Result {
    let mut state = state::lock();
    let (device, peer) = (state.context()?.device, index(peer)?);
    require!(flags == 0, acl::BAD_PARAMETER, "the flags are reserved and must be 0");
    require!(peer != device, acl::BAD_PARAMETER, "a device is not its own peer");
    let peers = &mut state.devices[device].peers;
    _ = if enabled { peers.insert(peer) } else { peers.remove(&peer) };
    Ok(())
}
