//! Everything that the simulated runtime knows, behind one lock. Bytes move outside it.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::abi::OpaqueId;
use crate::acl::callback::Report;
use crate::acl::cast::Operators;
use crate::acl::device::{Context, Device, Lifecycle};
use crate::acl::event::Event;
use crate::acl::failure::OnFailure;
use crate::acl::ipc::Opened;
use crate::acl::memory::Allocation;
use crate::acl::notify::Notify;
use crate::acl::queue::Stream;
use crate::hccl::communicator::Communicator;
use crate::settings::SETTINGS;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) lifecycle: Lifecycle,
    /// By visible index.
    pub(crate) devices: Vec<Device>,
    pub(crate) contexts: HashMap<OpaqueId, Context>,
    /// By context.
    pub(crate) on_failure: HashMap<OpaqueId, OnFailure>,
    pub(crate) streams: HashMap<OpaqueId, Stream>,
    pub(crate) events: HashMap<OpaqueId, Event>,
    pub(crate) notifies: HashMap<OpaqueId, Notify>,
    pub(crate) reports: VecDeque<Report>,
    pub(crate) operators: Operators,
    /// Device and pinned memory, by first address. Some of it is imported or registered.
    pub(crate) allocations: BTreeMap<usize, Allocation>,
    /// What this process has exported or imported, by key.
    pub(crate) ipc: HashMap<String, Opened>,
    /// By the physical ids of the importing and the exporting device.
    pub(crate) peer_seats: HashMap<[u32; 2], UnixDatagram>,
    pub(crate) communicators: HashMap<OpaqueId, Communicator>,
    /// The root infos with which this process has made a communicator, and as which rank.
    pub(crate) spent_roots: HashSet<(u64, u32)>,
}

pub(crate) type Guard = MutexGuard<'static, State>;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    let devices = SETTINGS.visible.iter().map(|_| Device::default()).collect();
    Mutex::new(State { devices, ..State::default() })
});
static CHANGED: Condvar = Condvar::new();

pub(crate) fn lock() -> Guard {
    STATE.lock()
}

/// Makes every [`wait_for`] look again.
pub(crate) fn announce_change() {
    CHANGED.notify_all();
}

/// Waits, with no deadline, until `is_done` says so.
pub(crate) fn wait_until(state: &mut Guard, mut is_done: impl FnMut(&mut State) -> bool) {
    CHANGED.wait_while(state, |state| !is_done(state));
}

/// Waits until `check` gives a value, or gives `None` at the deadline.
pub(crate) fn wait_for<T>(
    state: &mut Guard,
    deadline: Option<Instant>,
    mut check: impl FnMut(&mut State) -> Option<T>,
) -> Option<T> {
    loop {
        if let Some(value) = check(state) {
            return Some(value);
        }
        match deadline {
            Some(deadline) if Instant::now() >= deadline => return None,
            Some(deadline) => _ = CHANGED.wait_until(state, deadline),
            None => CHANGED.wait(state),
        }
    }
}
