//! HCCL's own communicator object, which is destroyed at most once.

use std::cell::OnceCell;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ascend_tensor::Device;
use cann::HcclReservation;
use hccl_sys::{Functions, HcclComm, HcclResult};
use parking_lot::{Mutex, MutexGuard};

use crate::background::{BackgroundCall, POLL};
use crate::error::{self, call};
use crate::gate::{Attempt, Gate, Interruptible, Pass};
use crate::library::DeviceLocks;
use crate::{Error, Result};

/// A destruction waits for no peer, so one that takes this long is stuck.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(30);

/// Owns an `HcclComm`. Background calls share it, so it outlives one that was abandoned.
pub(crate) struct RawCommunicator {
    pub(crate) hccl: &'static Functions,
    pub(crate) device: Device,
    locks: &'static DeviceLocks,
    comm: HcclComm,
    gate: Gate,
    /// Keeps the transport off the device, and is `None` once the communicator is destroyed.
    reservation: Mutex<Option<HcclReservation>>,
}

// SAFETY: any thread with the communicator's context may use it.
unsafe impl Send for RawCommunicator {}
// SAFETY: the pointer is given out only with a pass of the gate, which holds destruction off.
// Operations also hold the device's `queuing` lock, and a division its `creating` lock. The one
// other call, `HcclGetCommAsyncError`, reads state that HCCL locks by itself.
unsafe impl Sync for RawCommunicator {}

/// A communicator that is not destroyed while this lives, unless its call is interruptible.
pub(crate) struct InUse<'a> {
    pub(crate) raw: &'a RawCommunicator,
    _pass: Pass<'a>,
}

impl InUse<'_> {
    /// HCCL's pointer, for one call that starts at once. It fails once destruction is waiting.
    pub(crate) fn pointer(&self) -> Result<HcclComm> {
        if self.raw.gate.is_shut() { Err(being_destroyed()) } else { Ok(self.raw.comm) }
    }
}

fn being_destroyed() -> Error {
    error::poisoned("it is being destroyed")
}

impl RawCommunicator {
    /// # Safety
    /// `comm` is a new communicator of `device`'s context, and nothing else owns it.
    pub(crate) unsafe fn new(hccl: &'static Functions, device: Device, comm: HcclComm) -> Self {
        let reservation = Mutex::new(Some(HcclReservation::new(device.index().0)));
        let (locks, gate) = (DeviceLocks::of(device), Gate::default());
        Self { hccl, device, locks, comm, gate, reservation }
    }

    pub(crate) fn enter(&self, interruptible: Option<Interruptible>) -> Result<InUse<'_>> {
        let pass = self.gate.enter(interruptible).ok_or_else(being_destroyed)?;
        Ok(InUse { raw: self, _pass: pass })
    }

    /// The device's `queuing` lock, if it is free and this thread may queue operations.
    ///
    /// HCCL notes a thread's device at its first operation, and never looks again. So a thread may
    /// queue on that device only.
    pub(crate) fn try_lock_device(&self) -> Option<MutexGuard<'static, ()>> {
        thread_local!(static OWN: OnceCell<Device> = const { OnceCell::new() });
        let is_own = OWN.with(|own| *own.get_or_init(|| self.device) == self.device);
        is_own.then(|| self.locks.queuing.try_lock()).flatten()
    }

    /// Waits for the device's `queuing` lock, or until the communicator is being destroyed.
    pub(crate) fn lock_device(&self) -> Result<MutexGuard<'static, ()>> {
        while !self.gate.is_shut() {
            if let Some(lock) = self.locks.queuing.try_lock_for(POLL) {
                return Ok(lock);
            }
        }
        Err(being_destroyed())
    }

    /// Fails if HCCL has seen a transfer fail. A chip that cannot tell passes.
    pub(crate) fn check_transfers(&self) -> Result<()> {
        let (Ok(_in_use), mut status) = (self.enter(None), HcclResult::HCCL_SUCCESS) else {
            return Ok(());
        };
        // SAFETY: the communicator is live, and the pointer is to a live status.
        let asked = unsafe { call!(self.hccl, HcclGetCommAsyncError(self.comm, &mut status)) };
        if asked.is_ok() { error::check("an RDMA transfer", Ok(status)) } else { Ok(()) }
    }

    /// Destroys the communicator, which also stops what HCCL runs on streams of its own. After a
    /// success, no call uses it any more. `abort` empties the stream, unless that is idle.
    pub(crate) fn destroy(self: &Arc<Self>, abort: &dyn Fn()) -> Result<()> {
        self.gate.shut(abort, || {
            let raw = Arc::clone(self);
            // SAFETY: the gate says when.
            let destroy = move || Ok(unsafe { raw.destroy_here() });
            let stuck = || Err(Error::stuck("HcclCommDestroy has not returned"));
            // Without a thread nothing has been tried, so it can be tried again.
            let Ok(mut call) = BackgroundCall::start(self.device, destroy) else {
                return Attempt::Busy;
            };
            let attempt = call.wait(DESTROY_TIMEOUT).unwrap_or_else(stuck);
            attempt.unwrap_or_else(|error| Attempt::Over(Err(error)))
        })
    }

    /// # Safety
    /// The device's context is bound. No call can start, and any that is under way may be
    /// interrupted.
    unsafe fn destroy_here(&self) -> Attempt {
        let mut reservation = self.reservation.lock();
        if reservation.is_none() {
            return Attempt::Over(Ok(()));
        }
        // SAFETY: the communicator is ours and live, and the caller's promise covers its users.
        let result = unsafe { self.hccl.HcclCommDestroy(self.comm) };
        if result == Ok(HcclResult::HCCL_E_AGAIN) {
            return Attempt::Busy;
        }
        *reservation = None;
        Attempt::Over(error::check("HcclCommDestroy", result))
    }
}

impl Drop for RawCommunicator {
    /// It is usually destroyed by now. This is for the communicator of an abandoned call, whose
    /// thread drops it if that call ever returns.
    fn drop(&mut self) {
        if let Ok(_context) = self.device.bind() {
            // SAFETY: every call borrows `self`, so there is none.
            unsafe { self.destroy_here() };
        }
        // If it could not be destroyed, it still exists, so the device stays reserved.
        mem::forget(self.reservation.get_mut().take());
    }
}
