//! The raw communicator, and the locks that keep HCCL's calls serial on each device.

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

pub(crate) struct Handle {
    pub(crate) hccl: &'static Functions,
    device: Device,
    turns: &'static DeviceLocks,
    comm: HcclComm,
    cancelled: AtomicBool,
    /// `None` once the communicator is destroyed.
    mark: Mutex<Option<HcclReservation>>,
}

// SAFETY: a communicator may be used by any thread with its context, and `DeviceLocks` orders them.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// `comm` is a new communicator of `device`'s context, and nothing else owns it.
    pub(crate) unsafe fn new(hccl: &'static Functions, device: Device, comm: HcclComm) -> Self {
        let mark = Mutex::new(Some(HcclReservation::new(device.index().0)));
        Self {
            hccl,
            device,
            turns: DeviceLocks::of(device),
            comm,
            cancelled: AtomicBool::new(false),
            mark,
        }
    }

    /// The communicator, for one call that starts at once.
    pub(crate) fn raw(&self) -> Result<HcclComm> {
        if self.cancelled.load(Ordering::SeqCst) {
            Err(error::poisoned("it is being destroyed"))
        } else {
            Ok(self.comm)
        }
    }

    /// Keeps the communicator from being destroyed, for a call that `destroy` cannot interrupt.
    pub(crate) fn keep_alive(&self) -> impl Sized {
        self.mark.lock()
    }

    /// Lets no further call start.
    pub(crate) fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    pub(crate) fn try_turn(&self) -> Option<MutexGuard<'static, ()>> {
        self.turns.queuing.try_lock()
    }

    /// Waits for the turn to queue work on the device, until the communicator is cancelled.
    pub(crate) fn turn(&self) -> Result<MutexGuard<'static, ()>> {
        loop {
            self.raw()?;
            if let Some(turn) = self.turns.queuing.try_lock_for(POLL) {
                return Ok(turn);
            }
        }
    }

    /// Fails if HCCL has seen a transfer fail. A chip that cannot tell passes.
    pub(crate) fn check_transfers(&self) -> Result<()> {
        let (Ok(comm), mut status) = (self.raw(), HcclResult::HCCL_SUCCESS) else { return Ok(()) };
        // SAFETY: the communicator is live, and the pointer is to a live status.
        let asked = unsafe { call!(self.hccl, HcclGetCommAsyncError(comm, &mut status)) };
        if asked.is_ok() { error::check("an RDMA transfer", Ok(status)) } else { Ok(()) }
    }

    /// Destroys the communicator, which also interrupts a thread that is setting up its links.
    ///
    /// Its stream is idle or aborted, and any thread that got past `raw` is inside HCCL by now.
    pub(crate) fn destroy(self: &Arc<Self>) -> Result<()> {
        self.cancel();
        let handle = Arc::clone(self);
        let mut helper =
            BackgroundCall::start(self.device, move || handle.destroy_here(BUSY_TIMEOUT))?;
        helper.wait(DESTROY_TIMEOUT).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::TimedOut, "HcclCommDestroy has not returned")
                .advising(RESTART))
        })
    }

    fn destroy_here(&self, patience: Duration) -> Result<()> {
        let start = Instant::now();
        let mut mark = self.mark.try_lock_for(patience).ok_or_else(|| {
            Error::new(ErrorKind::TimedOut, "an earlier call on the communicator has not returned")
                .advising(RESTART)
        })?;
        while mark.is_some() {
            let _context = self.device.bind()?;
            // SAFETY: the communicator is ours and live, and no new call on it can start.
            let result = unsafe { self.hccl.HcclCommDestroy(self.comm) };
            if result != Ok(HcclResult::HCCL_E_AGAIN) {
                // After any other failure the handle may be half gone, and must not be used again.
                *mark = None;
            } else if start.elapsed() < patience {
                thread::sleep(POLL);
                continue;
            }
            return error::check("HcclCommDestroy", result);
        }
        Ok(())
    }
}

impl Drop for Handle {
    /// This is where the communicator of an abandoned call ends, if that call ever returns.
    fn drop(&mut self) {
        let _ = self.destroy_here(Duration::ZERO);
        mem::forget(self.mark.get_mut().take());
    }
}
