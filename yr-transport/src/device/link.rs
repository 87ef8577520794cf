//! The datasystem's HCCL calls, which we make in its place.
//!
//! The datasystem finds a peer and makes a communicator with it: a *link*. Left to itself, it would
//! never tell us that a send had ended, never stop one, and take a failed receive for a success. So
//! the bridge hands its calls to the hooks here, on the datasystem's own threads.
//!
//! Each transfer runs on a [`Stream`] of ours, and its hook returns only once it is over. So, like a
//! collective, it holds its tensor until it is proven idle, and has a deadline. After any failure
//! the link is destroyed, which stops the transfer, and keeps the next from pairing with its peer.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{ptr, slice};

use ascend_tensor::trial::{FastRoute, SAMPLE_BYTES, Verdict, pattern};
use ascend_tensor::{DType, Device, DeviceIndex, Error, Event, Result, Stream, Submission};
use cann::HcclUse;
use parking_lot::Mutex;
use yr_datasystem_sys::{Functions, yr_hccl_hooks, yr_span, yr_text};

use super::loan::Ticket;
use crate::store::STEP_BYTES;
use crate::store::native::BridgePtr;

/// For the sample that the two ends of a link exchange as soon as it is made.
const GREETING_TIMEOUT: Duration = Duration::from_secs(60);

/// By the names that the datasystem has for them. HCCL's own addresses would not do, since it may
/// reuse that of a link which we have destroyed and the datasystem still holds.
static LINKS: Mutex<BTreeMap<usize, Arc<Link>>> = Mutex::new(BTreeMap::new());
static NEXT_NAME: AtomicUsize = AtomicUsize::new(1);

thread_local! {
    /// Held from `begin_setup` to `end_setup`.
    static SETUP: Cell<Option<(Device, HcclUse)>> = const { Cell::new(None) };
}

/// Puts the hooks in place, and says whether the datasystem will call them.
pub(super) fn hook() -> bool {
    static HOOKS: yr_hccl_hooks = yr_hccl_hooks {
        begin_setup: Some(begin_setup),
        end_setup: Some(end_setup),
        transfer: Some(transfer),
        close: Some(close),
    };
    static IS_HOOKED: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: the hooks are static, and no device client is made before this.
        yr_datasystem_sys::functions().is_ok_and(|api| unsafe { api.yr_hook_hccl(&HOOKS) })
    });
    *IS_HOOKED
}

extern "C" fn begin_setup(device: i32) -> bool {
    let index = device.cast_unsigned();
    let setup = Device::open(DeviceIndex(index)).ok().zip(HcclUse::join(index));
    let may_begin = setup.is_some();
    SETUP.set(setup);
    may_begin
}

/// # Safety
/// `communicator` is null, or a new one of the device that this thread's `begin_setup` was given.
unsafe extern "C" fn end_setup(communicator: *mut c_void) -> *mut c_void {
    let (Some((device, _in_use)), Ok(api), false) =
        (SETUP.take(), yr_datasystem_sys::functions(), communicator.is_null())
    else {
        return ptr::null_mut();
    };
    let raw = Mutex::new(Some(BridgePtr(communicator)));
    match Link::new(Arc::new(Communicator { api, device, raw })) {
        Ok(link) => {
            let name = NEXT_NAME.fetch_add(1, Ordering::Relaxed);
            LINKS.lock().insert(name, Arc::new(link));
            ptr::without_provenance_mut(name)
        }
        Err(error) => {
            tracing::warn!(%error, "a link to another NPU could not be made");
            ptr::null_mut()
        }
    }
}

extern "C" fn transfer(name: *mut c_void, is_send: bool, peer: u32, memory: yr_span) -> bool {
    let Some(link) = LINKS.lock().get(&name.addr()).cloned() else { return false };
    // Held to the end, so that the datasystem's client also outlasts the closing of the link.
    let _lent = Ticket::from_span(memory).and_then(Ticket::redeem);
    let in_use = HcclUse::join(link.stream.device().index().0);
    let outcome = match in_use {
        Some(_) => link.transfer(Transfer { is_send, peer, length: memory.length }, memory),
        None => Err(refusal("a communicator has reserved the device")),
    };
    if let Err(error) = &outcome {
        tracing::warn!(%error, is_send, "a transfer by HCCL failed");
        close(name);
        drop(link);
    }
    outcome.is_ok()
}

extern "C" fn close(name: *mut c_void) {
    let link = LINKS.lock().remove(&name.addr());
    // Only now, since destroying it takes a while.
    drop(link);
}

fn refusal(reason: &str) -> Error {
    Error::Aborted(reason.to_owned())
}

#[derive(Clone, Copy)]
struct Transfer {
    is_send: bool,
    peer: u32,
    length: usize,
}

struct Link {
    stream: Stream,
    communicator: Arc<Communicator>,
}

impl Link {
    fn new(communicator: Arc<Communicator>) -> Result<Self> {
        // HCCL runs a part of a transfer on streams of its own, which no abort of ours reaches.
        let stopped = Arc::clone(&communicator);
        let stream = Stream::new(communicator.device)?.stopped_by(move |_| stopped.destroy());
        Ok(Self { stream, communicator })
    }

    fn transfer(&self, transfer: Transfer, memory: yr_span) -> Result<()> {
        let Some(ticket) = Ticket::from_span(memory) else { return self.greet(transfer) };
        let lent = ticket.redeem().ok_or_else(|| refusal("its object or its get has ended"))?;
        let timeout = lent.timeout.saturating_mul(1 + (transfer.length / STEP_BYTES) as u32);
        let mut tensor = lent.tensor.lock();
        if tensor.byte_len() != transfer.length {
            return Err(refusal("the datasystem asked for another size than it was given"));
        }
        let mut work = self.stream.begin("a transfer by HCCL", timeout)?;
        let address = if transfer.is_send {
            work.read(&tensor)?.cast_mut()
        } else {
            work.write(&mut tensor)?
        };
        // SAFETY: `work` gave the address, for this use, and the tensor has that length.
        let event = unsafe { self.launch(work, transfer, address) }?;
        drop(tensor);
        event.wait()?;
        // Only now, so that the sender is not left waiting.
        match FastRoute::ObjectsByHccl.is_off(self.stream.device()) && !transfer.is_send {
            true => Err(refusal("its link has failed its trial")),
            false => Ok(()),
        }
    }

    /// The datasystem does not read its greeting of one byte, and would free it even under a stuck
    /// transfer. So both ends put a sample of ours in its place, which is the link's trial.
    fn greet(&self, transfer: Transfer) -> Result<()> {
        if transfer.length != 1 {
            return Err(refusal("another user of the datasystem shares this process"));
        }
        let (device, given) = (self.stream.device(), pattern(SAMPLE_BYTES));
        let mut sample = device.zeros(DType::U8, &[SAMPLE_BYTES])?;
        if transfer.is_send {
            sample.write_bytes(&given)?;
        }
        let mut work = self.stream.begin("a greeting by HCCL", GREETING_TIMEOUT)?;
        let (address, transfer) =
            (work.update(&mut sample)?, Transfer { length: SAMPLE_BYTES, ..transfer });
        // SAFETY: `work` gave the address, for reading and writing the whole sample.
        unsafe { self.launch(work, transfer, address) }?.wait()?;
        FastRoute::ObjectsByHccl.judge(device, Verdict::of(&sample.to_bytes()?, &given));
        Ok(())
    }

    /// # Safety
    /// `work` holds the transfer's length of device memory at `address`, writable for a receive.
    unsafe fn launch(
        &self,
        work: Submission,
        transfer: Transfer,
        address: *mut u8,
    ) -> Result<Event> {
        let Communicator { api, raw, .. } = &*self.communicator;
        let Transfer { is_send, peer, length } = transfer;
        work.launch(|stream| {
            let raw = raw.lock();
            let raw = raw.as_ref().ok_or_else(|| refusal("its link has been destroyed"))?;
            let memory = yr_span { data: address.cast(), length };
            // SAFETY: the lock keeps the communicator alive, the launch has bound its context, and
            // the caller vouches for the memory.
            unsafe { check(api.yr_hccl_transfer(raw.get(), is_send, peer, memory, stream)) }
        })
    }
}

/// HCCL's own object for a link.
struct Communicator {
    api: &'static Functions,
    device: Device,
    /// Locked during each call, and `None` once it is destroyed.
    raw: Mutex<Option<BridgePtr<c_void>>>,
}

impl Communicator {
    /// Returns whether HCCL is now sure to touch none of its transfers' memory.
    fn destroy(&self) -> bool {
        let Ok(_context) = self.device.bind() else { return false };
        // A communicator that is being made waits for this, if it still can.
        let _in_use = HcclUse::join(self.device.index().0);
        let Some(raw) = self.raw.lock().take() else { return true };
        // SAFETY: it was taken out under the lock, so no call uses it or will.
        let destroyed = unsafe { check(self.api.yr_hccl_destroy(raw.get())) };
        destroyed.inspect_err(|error| tracing::warn!(%error, "a link was not destroyed")).is_ok()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// # Safety
/// `failure` is what the bridge's last call on this thread gave.
unsafe fn check(failure: yr_text) -> Result<()> {
    // SAFETY: the caller's promise.
    let text = unsafe { slice::from_raw_parts(failure.data.cast(), failure.length) };
    if text.is_empty() { Ok(()) } else { Err(refusal(&String::from_utf8_lossy(text))) }
}
