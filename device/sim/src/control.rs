//! The controls for tests. They pass through a C function, so they reach either instance.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::NonNull;

use serde::Deserialize;
use serde::de::value::{self, MapDeserializer};
use strum::{Display, EnumIter, EnumString};

use crate::abi::{Out, Text};
use crate::acl::block::{Origin, Place};
use crate::error::{Result, acl};
use crate::instance::Instance;
use crate::monitor::{self, Fault};
use crate::settings::SETTINGS;
use crate::state;

/// A bound that a test can tighten, with [`set_limit`] or with the variable named here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Display, EnumIter, EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum Limit {
    /// Each device's memory in MiB: `RAY_ASCEND_SIM_MEMORY_MB`.
    MemoryMb,
    /// Streams per device: `RAY_ASCEND_SIM_STREAMS`.
    Streams,
    /// How long HCCL waits in init and in link set-up: `RAY_ASCEND_SIM_CONNECT_MS`.
    ConnectMs,
    /// How long a running operation waits for its peers: `RAY_ASCEND_SIM_EXEC_MS`.
    ExecMs,
    /// Processes with peer access between two devices: `RAY_ASCEND_SIM_PEER_PROCESSES`.
    PeerProcesses,
    /// What other jobs have of each device's memory, in MiB: `RAY_ASCEND_SIM_TAKEN_MB`.
    TakenMb,
}

/// What this process has created and not yet destroyed, on all devices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Live {
    /// Contexts, default ones included.
    pub contexts: u64,
    /// Streams, without the contexts' default streams.
    pub streams: u64,
    /// Events.
    pub events: u64,
    /// HCCL communicators.
    pub communicators: u64,
    /// Device allocations.
    pub device_buffers: u64,
    /// The sum of their requested sizes.
    pub device_bytes: u64,
    /// Pinned host allocations.
    pub pinned_buffers: u64,
    /// The sum of their requested sizes.
    pub pinned_bytes: u64,
    /// Registered ranges of host memory.
    pub registered_ranges: u64,
    /// Keys of exported or imported device memory.
    pub ipc_keys: u64,
    /// Operators' tensor descriptions, and executors that have not run.
    pub operands: u64,
}

/// The bytes that this process's ACL copies have moved. HCCL's own are not among them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Copied {
    /// From the host to a device.
    pub to_device: u64,
    /// From a device to the host.
    pub to_host: u64,
    /// Within a device, or between two.
    pub on_device: u64,
    /// Those of the first two whose host memory was registered.
    pub registered: u64,
}

/// A list of faults that [`inject`] could not read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot inject {0:?}: expected {syntax}", syntax = Fault::SYNTAX)]
pub struct BadFault(String);

/// The rules that this process has broken since the last call, oldest first.
///
/// To see those of other processes, name a file in `RAY_ASCEND_SIM_LOG`.
pub fn take_misuse() -> Vec<String> {
    std::iter::from_fn(|| request("misuse").filter(|line| !line.is_empty())).collect()
}

/// Counts the live resources, for leak tests.
pub fn live() -> Live {
    request_counts("live")
}

/// Counts the bytes that have been copied, for tests of which way they went.
pub fn copied() -> Copied {
    request_counts("copied")
}

/// How often this process has called `function`. A final `*` matches any ending: `"Hccl*"`.
pub fn calls(function: &str) -> u64 {
    request(&format!("calls {function}")).and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// Has [`calls`] and [`copied`] count from now.
pub fn reset_counts() {
    request("reset");
}

/// Changes a limit for this process, from now on.
pub fn set_limit(limit: Limit, value: u64) {
    request(&format!("limit {limit}={value}"));
}

/// Adds faults to this process, written as in `RAY_ASCEND_SIM_FAULTS`: `FUNCTION[@N]=ACTION`,
/// separated by commas. With `@N` only the Nth call from now is hit.
///
/// | Action | Effect |
/// |---|---|
/// | a number | The call does nothing and returns that code |
/// | `die` | The process is killed as it makes the call |
/// | `hang` | The call blocks until [`clear_faults`] |
/// | `spin` | Likewise, but it keeps its thread busy |
/// | `stall` | The work that it queues holds up its stream until [`clear_faults`] or an abort |
/// | `fail` | The work that it queues fails, which the stream's synchronisation reports |
/// | `missing` | [`symbol`](crate::symbol) does not find the function |
///
/// # Errors
///
/// If the text is malformed or names a function that the simulator lacks.
pub fn inject(faults: &str) -> std::result::Result<(), BadFault> {
    request(&format!("inject {faults}")).map(drop).ok_or_else(|| BadFault(faults.to_owned()))
}

/// Removes every fault, and lets hung calls and stalled work go on.
pub fn clear_faults() {
    request("clear");
}

/// Reads a reply of `field=count` pairs.
fn request_counts<T: for<'de> Deserialize<'de> + Default>(text: &str) -> T {
    let reply = request(text).unwrap_or_default();
    let pairs = reply.split(' ').filter_map(|pair| pair.split_once('='));
    let counts = pairs.map(|(field, count)| (field, count.parse::<u64>().unwrap_or(0)));
    T::deserialize(MapDeserializer::<_, value::Error>::new(counts)).unwrap_or_default()
}

fn request(text: &str) -> Option<String> {
    type Control = unsafe extern "C" fn(*const c_char, *mut u8, usize) -> i32;
    let text = CString::new(text).ok()?;
    let address = Instance::current().find(c"ascendSimControl")?;
    let mut reply = [0; 2048];
    // SAFETY: the function is `serve`, which writes at most the stated length.
    let code = unsafe {
        let control = std::mem::transmute::<NonNull<c_void>, Control>(address);
        control(text.as_ptr(), reply.as_mut_ptr(), reply.len())
    };
    let reply = CStr::from_bytes_until_nul(&reply).ok()?;
    (code == 0).then(|| reply.to_string_lossy().into_owned())
}

/// `ascendSimControl`: the instance's side of [`request`].
pub(crate) fn serve(request: Text, reply: Out<u8>, capacity: usize) -> Result {
    let request = request.get()?;
    let answer = answer(&request);
    let answer = answer.ok_or_else(|| failure!(acl::BAD_PARAMETER, "bad request {request:?}"))?;
    reply.set_text(&answer, capacity)
}

fn answer(request: &str) -> Option<String> {
    match request.split_once(' ').unwrap_or((request, "")) {
        ("misuse", "") => return Some(monitor::next_misuse().unwrap_or_default()),
        ("live", "") => return Some(census()),
        ("copied", "") => return Some(copy_counts()),
        ("calls", function) => return Some(monitor::calls(function).to_string()),
        ("inject", faults) => monitor::inject(Fault::parse_list(faults)?),
        ("reset", "") => monitor::reset_counts(),
        ("clear", "") => monitor::clear_faults(),
        ("limit", setting) => {
            let (limit, value) = setting.split_once('=')?;
            SETTINGS.limits.lock().insert(limit.parse().ok()?, value.parse().ok()?);
        }
        _ => return None,
    }
    Some(String::new())
}

fn census() -> String {
    let state = state::lock();
    let blocks = || state.allocations.values().map(|allocation| &allocation.block);
    let own = || blocks().filter(|block| matches!(block.origin, Origin::Allocated(_)));
    let pinned = || own().filter(|block| block.place == Place::Pinned);
    let device = || own().filter(|block| block.place != Place::Pinned);
    let registered = blocks().filter(|block| matches!(block.origin, Origin::Registered(_)));
    let counts = [
        ("contexts", state.contexts.len()),
        ("streams", state.streams.values().filter(|stream| !stream.is_default).count()),
        ("events", state.events.len()),
        ("communicators", state.communicators.len()),
        ("device_buffers", device().count()),
        ("device_bytes", device().map(|block| block.size).sum()),
        ("pinned_buffers", pinned().count()),
        ("pinned_bytes", pinned().map(|block| block.size).sum()),
        ("registered_ranges", registered.count()),
        ("ipc_keys", state.ipc.len()),
        ("operands", state.operators.tensors.len() + state.operators.executors.len()),
    ];
    counts.map(|(name, count)| format!("{name}={count}")).join(" ")
}

fn copy_counts() -> String {
    let Copied { to_device, to_host, on_device, registered } = monitor::copied();
    format!("to_device={to_device} to_host={to_host} on_device={on_device} registered={registered}")
}
