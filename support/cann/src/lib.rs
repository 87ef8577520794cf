//! The one CANN of a process, which tensors, collectives and the transport all share.
//!
//! CANN is Huawei's toolkit for Ascend NPUs. It holds ACL, the runtime, and HCCL, the collective
//! library. Nothing is linked: [`Cann::get`] finds it, or the simulator, when the program runs.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

mod calls;
mod exit;
mod libraries;

use std::sync::OnceLock;

use ascend_acl_sys::Functions;
use parking_lot::Mutex;

pub use calls::{CallError, CopyKind, check, queue_copy, recent_error_text};
pub use exit::{Visit, guard_exit};
pub use libraries::{Libraries, LoadError};

static CANN: OnceLock<Cann> = OnceLock::new();
/// The device index of each live [`HcclReservation`].
static RESERVED: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// ACL, loaded for good but not necessarily initialised.
#[derive(Debug)]
pub struct Cann {
    /// Where ACL came from. HCCL is [opened beside it](Libraries::open_hccl).
    pub libraries: Libraries,
    /// ACL's functions.
    pub acl: Functions,
}

impl Cann {
    /// The process's CANN. The first call that succeeds decides which one that is.
    ///
    /// While `RAY_ASCEND_SIM` is set it is the simulator, and real CANN is never opened. Otherwise
    /// it is the first of: a copy that is already loaded, such as torch_npu's; the one under
    /// `ASCEND_HOME_PATH` or `ASCEND_TOOLKIT_HOME`; the one on the loader's path; and the one under
    /// `/usr/local/Ascend` or `~/Ascend`.
    pub fn get() -> Result<&'static Self, LoadError> {
        if let Some(cann) = CANN.get() {
            return Ok(cann);
        }
        let libraries = Libraries::open_acl()?;
        // SAFETY: the signatures are generated from CANN's headers, and CANN is never unloaded.
        let acl = unsafe { Functions::resolve(|name| libraries.symbol(name)) };
        Ok(CANN.get_or_init(|| Self { libraries, acl }))
    }
}

/// Tells the rest of the process not to call HCCL on a device, until this is dropped.
///
/// HCCL takes one call at a time on each device. Communicators use a lock for that, but the
/// datasystem calls HCCL from threads of its own, which no lock of ours can reach. So each
/// communicator holds a reservation, and the transport keeps the datasystem off reserved devices.
#[derive(Debug)]
pub struct HcclReservation(u32);

impl HcclReservation {
    /// Reserves the device at this index among the visible ones. Reservations may overlap.
    pub fn new(device_index: u32) -> Self {
        RESERVED.lock().push(device_index);
        Self(device_index)
    }

    /// Whether the device at this index has any reservation.
    pub fn exists(device_index: u32) -> bool {
        RESERVED.lock().contains(&device_index)
    }
}

impl Drop for HcclReservation {
    fn drop(&mut self) {
        let mut reserved = RESERVED.lock();
        if let Some(position) = reserved.iter().position(|&index| index == self.0) {
            reserved.swap_remove(position);
        }
    }
}

#[test]
fn a_device_is_reserved_until_its_last_reservation_is_dropped() {
    let [first, second, _other] = [3, 3, 4].map(HcclReservation::new);
    drop(first);
    assert_eq!([2, 3, 4].map(HcclReservation::exists), [false, true, true]);
    drop(second);
    assert_eq!([2, 3, 4].map(HcclReservation::exists), [false, false, true]);
}
