//! HCCL's own communicator object, which is destroyed at most once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ascend_tensor::Device;
use cann::HcclReservation;
use hccl_sys::{Functions, HcclComm, HcclResult};
use parking_lot::{Mutex, MutexGuard};

use crate::background::{BackgroundCall, POLL};
use crate::error::{self, RESTART, call};
use crate::library::DeviceLocks;
use crate::{Error, ErrorKind, Result};

/// How long a destruction is retried while HCCL says that the communicator is busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// A destruction waits for no peer, so one that takes this long is stuck.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);

/// Owns an `HcclComm`. Background calls share it, so it outlives one that was abandoned.
pub(crate) struct RawCommunicator {
    pub(crate) hccl: &'static Functions,
    pub(crate) device: Device,
    locks: &'static DeviceLocks,
    comm: HcclComm,
    cancelled: AtomicBool,
    /// Keeps the transport off the device, and is `None` once the communicator is destroyed. Its
    /// lock is held while the communicator is being destroyed.
    reservation: Mutex<Option<HcclReservation>>,
}

// SAFETY: a communicator may be used by any thread with its context, and `DeviceLocks` keeps
// their calls apart.
unsafe impl Send for RawCommunicator {}
// SAFETY: as above.
unsafe impl Sync for RawCommunicator {}

impl RawCommunicator {
    /// # Safety
    /// `comm` is a new communicator of `device`'s context, and nothing else owns it.
    pub(crate) unsafe fn new(hccl: &'static Functions, device: Device, comm: HcclComm) -> Self {
        let reservation = Mutex::new(Some(HcclReservation::new(device.index().0)));
        let (locks, cancelled) = (DeviceLocks::of(device), AtomicBool::new(false));
        Self { hccl, device, locks, comm, cancelled, reservation }
    }

    /// HCCL's pointer, for one call that starts at once. It fails after [`cancel`](Self::cancel).
    pub(crate) fn pointer(&self) -> Result<HcclComm> {
        if self.cancelled.load(Ordering::SeqCst) {
            Err(error::poisoned("it is being destroyed"))
        } else {
            Ok(self.comm)
        }
    }

    /// Keeps the communicator from being destroyed, for a call that `destroy` cannot interrupt.
    pub(crate) fn keep_alive(&self) -> impl Sized {
        self.reservation.lock()
    }

    /// Lets no further call start.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    pub(crate) fn try_lock_device(&self) -> Option<MutexGuard<'static, ()>> {
        self.locks.queuing.try_lock()
    }

    /// Waits for the device's `queuing` lock, or until the communicator is cancelled.
    pub(crate) fn lock_device(&self) -> Result<MutexGuard<'static, ()>> {
        loop {
            self.pointer()?;
            if let Some(lock) = self.locks.queuing.try_lock_for(POLL) {
                return Ok(lock);
            }
        }
    }

    /// Fails if HCCL has seen a transfer fail. A chip that cannot tell passes.
    pub(crate) fn check_transfers(&self) -> Result<()> {
        let (Ok(comm), mut status) = (self.pointer(), HcclResult::HCCL_SUCCESS) else {
            return Ok(());
        };
        // SAFETY: the communicator is live, and the pointer is to a live status.
        let asked = unsafe { call!(self.hccl, HcclGetCommAsyncError(comm, &mut status)) };
        if asked.is_ok() { error::check("an RDMA transfer", Ok(status)) } else { Ok(()) }
    }

    /// Destroys the communicator, which also interrupts a thread that is setting up its links.
    ///
    /// The caller makes sure that its stream is idle or aborted, and that any thread that was given
    /// the `pointer` has had time to enter HCCL.
    pub(crate) fn destroy(self: &Arc<Self>) -> Result<()> {
        self.cancel();
        let raw = Arc::clone(self);
        let mut call = BackgroundCall::start(self.device, move || raw.destroy_here(BUSY_TIMEOUT))?;
        call.wait(DESTROY_TIMEOUT).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::TimedOut, "HcclCommDestroy has not returned")
                .advising(RESTART))
        })
    }

    /// Destroys it on this thread, retrying for `timeout` while it is in use or busy.
    fn destroy_here(&self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        let mut reservation = self.reservation.try_lock_for(timeout).ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, "an earlier call on the communicator has not returned")
                .advising(RESTART)
        })?;
        while reservation.is_some() {
            let _context = self.device.bind()?;
            // SAFETY: the communicator is ours and live, and no new call on it can start.
            let result = unsafe { self.hccl.HcclCommDestroy(self.comm) };
            if result != Ok(HcclResult::HCCL_E_AGAIN) {
                // After any other failure it may be half destroyed, and must not be used again.
                *reservation = None;
            } else if start.elapsed() < timeout {
                thread::sleep(POLL);
                continue;
            }
            return error::check("HcclCommDestroy", result);
        }
        Ok(())
    }
}

impl Drop for RawCommunicator {
    /// It is usually destroyed by now. This is for the communicator of an abandoned call, whose
    /// thread drops it if that call ever returns.
    fn drop(&mut self) {
        let _ = self.destroy_here(Duration::ZERO);
        // If it could not be destroyed, it still exists, so the device stays reserved.
        mem::forget(self.reservation.get_mut().take());
    }
}
