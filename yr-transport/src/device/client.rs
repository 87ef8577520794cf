//! The datasystem's device client (its `HeteroClient`), made safe.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{mem, ptr, thread};

use ascend_tensor::trial::FastRoute;
use ascend_tensor::{Device, DeviceIndex, PhysicalId, Tensor};
use parking_lot::Mutex;
use yr_datasystem_sys::{Functions, yr_device_client, yr_status};

use super::fetch::POLL;
use super::link;
use super::loan::{Loan, Ticket};
use crate::store::Connection;
use crate::store::native::{BridgePtr, Failure, Outcome, check, close_in_background, texts};
use crate::{Error, Result};

/// A failed transfer can cost a whole timeout, so a client gives the route up after this many.
const MOST_FAILURES: usize = 3;
/// The longest timeout that the datasystem accepts for a fetch.
const LONGEST_WAIT: Duration = Duration::from_secs(1800);
/// The datasystem's thread still uses its client for a moment after a transfer, and tells no end.
const AFTER_A_TRANSFER: Duration = Duration::from_millis(100);

/// The device clients of one [`Client`](crate::Client). Offers and fetches have separate ones,
/// because a failed fetch closes its client, and that must not end the offers.
#[derive(Debug, Default)]
pub(crate) struct DeviceClients {
    pub(super) offering: Slots,
    pub(super) fetching: Slots,
    failures: AtomicUsize,
}

impl DeviceClients {
    /// Whether to try the direct route by HCCL.
    pub(crate) fn can_serve(&self, device: Device) -> bool {
        !super::has_communicator(device)
            && self.failures.load(Ordering::Relaxed) < MOST_FAILURES
            && !FastRoute::ObjectsByHccl.is_off(device)
            && cann::Cann::get().is_ok_and(|cann| cann.libraries.is_shared())
            // Without a `/dev/davinci<N>`, the datasystem loads no device plugin.
            && !PhysicalId::all_on_host().is_empty()
            && link::hook()
    }

    pub(super) fn note_failure(&self, device: Device, error: &Error) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        if !FastRoute::ObjectsByHccl.is_off(device) {
            deadline::log::warn_once(
                "an object goes through the host, since HCCL has failed",
                error,
            );
        }
    }
}

/// Holds one device's client, once that is connected. A fetch keeps it locked from start to end, so
/// a `Client` makes one fetch at a time on each device. A put locks it only to connect.
pub(super) type Slot = Arc<Mutex<Option<Arc<DeviceClient>>>>;

/// A slot for each device. This lock is released before a slot's is taken.
#[derive(Debug, Default)]
pub(super) struct Slots(Mutex<HashMap<DeviceIndex, Slot>>);

impl Slots {
    pub(super) fn slot(&self, device: Device) -> Slot {
        Arc::clone(self.0.lock().entry(device.index()).or_default())
    }
}

#[derive(Debug)]
pub(super) struct DeviceClient {
    api: &'static Functions,
    client: BridgePtr<yr_device_client>,
    device: Device,
    first_registration: u32,
    /// Each of its loans has a clone, for as long as a transfer may be using that.
    borrower: Arc<()>,
}

impl DeviceClient {
    /// The client in `slot`, which is connected first if it has none that is current.
    pub(super) fn reuse(
        slot: &mut Option<Arc<Self>>,
        connection: &Connection,
        device: Device,
    ) -> Result<Arc<Self>> {
        // A restarted head has forgotten the links, and would never say when to destroy them.
        let current = slot.take().filter(|one| one.registration() == one.first_registration);
        let device_client = current.map_or_else(|| Self::connect(connection, device), Ok)?;
        Ok(Arc::clone(slot.insert(device_client)))
    }

    fn connect(connection: &Connection, device: Device) -> Result<Arc<Self>> {
        let (api, options, address) =
            (yr_datasystem_sys::functions()?, connection.options().clone(), connection.address());
        connection.request_once("connecting a device client", None, move |_| {
            let (host, mut client) = (address.ip().to_string(), ptr::null_mut());
            let options = options.to_raw(&host, address.port());
            // SAFETY: the options' texts outlive the call.
            check(api, unsafe { api.yr_device_connect(&options, &mut client) })?;
            let (client, borrower) = (BridgePtr(client), Arc::default());
            let mut connected = Self { api, client, device, first_registration: 0, borrower };
            connected.first_registration = connected.registration();
            Ok(Arc::new(connected))
        })
    }

    fn registration(&self) -> u32 {
        // SAFETY: the client is open.
        unsafe { self.api.yr_device_registration(self.client.get()) }
    }

    pub(super) fn borrow(&self, tensor: Tensor, timeout: Duration) -> Loan {
        Loan::new(tensor, timeout, Arc::clone(&self.borrower))
    }

    /// Lets readers fetch the tensors of these tickets, for as long as their loans last.
    pub(super) fn offer(&self, keys: &[String], tickets: &[Ticket]) -> Outcome<()> {
        assert_eq!(keys.len(), tickets.len());
        let (keys, memory) = (texts(keys), Vec::from_iter(tickets.iter().map(|one| one.to_span())));
        // SAFETY: the client is open, both arrays have the length given, and only our hooks use a
        // ticket.
        self.call(|client, device| unsafe {
            self.api.yr_device_offer(client, device, keys.as_ptr(), memory.as_ptr(), keys.len())
        })
    }

    /// Fills `buffers`, which are writable and on this device.
    pub(super) fn fetch(
        &self,
        keys: &[String],
        buffers: Vec<Tensor>,
        timeout: Duration,
    ) -> Outcome<Vec<Tensor>> {
        assert_eq!(keys.len(), buffers.len());
        let loans = Vec::from_iter(buffers.into_iter().map(|buffer| self.borrow(buffer, timeout)));
        let memory = Vec::from_iter(loans.iter().map(|loan| loan.ticket().to_span()));
        let (keys, wait_ms) = (texts(keys), timeout.min(LONGEST_WAIT).as_millis() as i32);
        // SAFETY: the client is open, both arrays have the length given, and only our hooks use a
        // ticket.
        self.call(|client, device| unsafe {
            let (count, keys, memory) = (keys.len(), keys.as_ptr(), memory.as_ptr());
            self.api.yr_device_fetch(client, device, keys, memory, count, wait_ms)
        })?;
        let filled = loans.into_iter().map(Loan::end).collect::<Option<_>>();
        filled.ok_or_else(|| device_failure("a fetch ended before its transfers"))
    }

    fn call(&self, call: impl FnOnce(*mut yr_device_client, i32) -> yr_status) -> Outcome<()> {
        let _context = self.device.bind().map_err(device_failure)?;
        check(self.api, call(self.client.get(), self.device.index().0.cast_signed()))
    }
}

impl Drop for DeviceClient {
    fn drop(&mut self) {
        let (api, client, device) = (self.api, self.client.take(), self.device);
        let borrower = mem::take(&mut self.borrower);
        close_in_background(move || {
            // Closing frees what the datasystem's threads use, and only then waits for them.
            while Arc::strong_count(&borrower) > 1 {
                thread::sleep(POLL);
            }
            thread::sleep(AFTER_A_TRANSFER);
            let Ok(_context) = device.bind() else { return };
            // SAFETY: this was the only pointer to the client.
            unsafe { api.yr_device_close(client.get()) };
        });
    }
}

fn device_failure(error: impl ToString) -> Failure {
    Failure { status: yr_status::YR_RUNTIME_ERROR, text: error.to_string() }
}
