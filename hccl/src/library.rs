//! All that this crate keeps for the whole process: HCCL's functions, and each device's locks.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Instant;

use ascend_tensor::{Device, DeviceIndex};
use cann::{Cann, HcclReservation};
use hccl_sys::Functions;
use parking_lot::{Mutex, MutexGuard};

use crate::{Error, ErrorKind, Result};

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
static LOCKS: Mutex<BTreeMap<DeviceIndex, &DeviceLocks>> = Mutex::new(BTreeMap::new());

/// HCCL's functions, from the same CANN as ACL.
pub(crate) fn load() -> Result<&'static Functions> {
    if let Some(functions) = FUNCTIONS.get() {
        return Ok(functions);
    }
    let hccl = Cann::get()?.libraries.open_hccl()?;
    // SAFETY: the signatures are generated from CANN's headers, and CANN is never unloaded.
    Ok(FUNCTIONS.get_or_init(|| unsafe { Functions::resolve(|name| hccl.symbol(name)) }))
}

/// Frees our cached memory, which HCCL cannot use, unless the device surely has enough for HCCL.
pub(crate) fn make_room(device: Device) {
    /// Several times what a communicator takes by default.
    const AMPLE_MEMORY: usize = 4 << 30;
    if device.memory_info().is_ok_and(|memory| memory.free < AMPLE_MEMORY) {
        device.release_cached_memory();
    }
}

/// Keeps the transport from calling HCCL on `device`, and waits for its transfers to end.
pub(crate) fn reserve(device: Device, deadline: Instant) -> Result<HcclReservation> {
    let reservation = HcclReservation::new(device.index().0);
    if reservation.wait_for_uses(deadline) {
        return Ok(reservation);
    }
    let message = format!(
        "the transport still had a transfer by HCCL under way on {device} at the deadline. Try \
         again with a longer timeout, or make groups before you put and get"
    );
    Err(Error::new(ErrorKind::TimedOut, message))
}

/// HCCL wants one thread at a time on a device, across all communicators.
///
/// An abandoned call keeps its lock for as long as it blocks, so every wait for one can give up.
#[derive(Default)]
pub(crate) struct DeviceLocks {
    /// Held during a call that makes a communicator.
    creating: Mutex<()>,
    /// Held during the calls that queue one operation.
    pub(crate) queuing: Mutex<()>,
}

impl DeviceLocks {
    pub(crate) fn of(device: Device) -> &'static Self {
        LOCKS.lock().entry(device.index()).or_insert_with(|| Box::leak(Box::default()))
    }

    pub(crate) fn lock_creating(&self, deadline: Instant) -> Result<MutexGuard<'_, ()>> {
        self.creating.try_lock_until(deadline).ok_or_else(|| {
            Error::stuck(
                "an earlier call that makes a communicator on this device has not returned",
            )
        })
    }
}
