//! The sender's side of the direct route. The [parent module](super) explains the protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ascend_tensor::ipc::Export;
use ascend_tensor::{Device, Tensor};
use parking_lot::Mutex;

use super::buffered::Placed;
use super::client::DeviceClient;
use super::ipc;
use super::snapshot::Snapshot;
use crate::format::packed::Table;
use crate::handle::{Npu, Packed, Place};
use crate::store::{Connection, Lease};
use crate::{Client, Error, ErrorKind, Owner, Result};

/// The ways in which a put may offer its snapshot.
#[derive(Clone, Copy)]
pub(crate) struct Ways {
    pub(crate) ipc: bool,
    pub(crate) hccl: bool,
}

#[derive(Debug)]
pub(super) struct Offer {
    pub(super) connection: Connection,
    /// If it is offered by HCCL.
    pub(super) device_client: Option<Arc<DeviceClient>>,
    pub(super) device: Device,
    pub(super) packed: Packed,
    /// The [`Owner`] is gone. This is outside `state`, so that dropping an owner waits for no lock.
    is_released: AtomicBool,
    /// Held for the whole of a staging or a withdrawal, so that the snapshot is not freed while it
    /// is being staged.
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Every segment but the table's, until it is withdrawn.
    snapshot: Vec<Tensor>,
    /// If it is offered by IPC.
    export: Option<Export>,
    /// The payloads in the store, once they are staged and until the owner takes them.
    staged: Option<Lease>,
    /// Whether the put succeeded. If not, no reader has the handle, so the snapshot is never
    /// leaked.
    is_published: bool,
    /// Set if staging failed while it published. It is never tried again, because the failed
    /// attempt deletes its keys at some later time, which would delete a new attempt's too.
    publishing_error: Option<Error>,
    /// Any other failure is tried again after one timeout.
    staging_last_failed: Option<Instant>,
    /// The snapshot is leaked if withdrawing still fails twice the timeout after this.
    withdrawing_first_failed: Option<Instant>,
    has_read_lock: bool,
}

/// What the store says of an offer.
#[derive(Clone, Copy)]
pub(super) struct News {
    pub(super) is_requested: bool,
    /// By any process, or with its worker. The owner may live on for long.
    pub(super) is_deleted: bool,
}

/// What a withdrawal finds.
enum Readers {
    /// One holds the read lock or a lane, or may yet take a lane.
    Fetching,
    Finished,
    /// One left the sending flag: it gave up or died, so a send may be pending.
    Unfinished,
}

/// Kept by an [`Owner`]. Dropping it tells the `yr-offers` thread to withdraw the offer.
#[derive(Debug)]
pub(crate) struct OfferGuard(pub(super) Arc<Offer>);

impl Client {
    /// Puts by the direct route, or gives `None` if the caller should stage the tensors instead.
    /// `layout` starts with the encoded table.
    pub(crate) fn put_on_device(
        &self,
        device: Device,
        ways: Ways,
        table: &Table,
        layout: &[Placed],
    ) -> Result<Option<Owner>> {
        let snapshot = match Snapshot::take(&self.connection, device, table, layout) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            snapshot => snapshot?,
        };
        let export = ways.ipc.then(|| self.offers.export(&snapshot.whole)).flatten();
        let (ipc, ipc_only) = (export.as_ref().and_then(ipc::address_of), !ways.hccl);
        if ipc_only && ipc.is_none() {
            return Ok(None);
        }
        let npu = Some(Npu { ipc, ipc_only, ..Npu::of(&self.connection, device) });
        let packed = Packed { npu, ..Packed::new(&self.connection, table.segments.len()) };
        let state = State { snapshot: snapshot.segments, export, ..State::default() };
        let offered = match self.offer(device, &packed, ways, state) {
            Err(error) if matches!(error.kind(), ErrorKind::Other | ErrorKind::InvalidInput) => {
                self.device_clients.note_failure(&error);
                return Ok(None);
            }
            offered => offered?,
        };
        let lease =
            self.connection.write([packed.key(0)].into(), &table.segments[..1], &layout[..1])?;
        offered.0.state.lock().is_published = true;
        let owner = Owner::new(Place::Packed(packed), Some(lease));
        Ok(Some(Owner { offered: Some(offered), ..owner }))
    }

    fn offer(
        &self,
        device: Device,
        packed: &Packed,
        ways: Ways,
        state: State,
    ) -> Result<OfferGuard> {
        let slot = self.device_clients.offering.slot(device);
        let connect = || DeviceClient::reuse(&mut slot.lock(), &self.connection, device);
        let device_client = ways.hccl.then(connect).transpose()?;

        let (keys, buffers) = (packed.device_keys(1..packed.segments), state.snapshot.clone());
        let offered = self.offers.add(Offer {
            connection: self.connection.without_deadline(),
            device_client: device_client.clone(),
            device,
            packed: packed.clone(),
            is_released: AtomicBool::new(false),
            state: Mutex::new(state),
        })?;
        let Some(device_client) = device_client else { return Ok(offered) };
        // SAFETY: nothing writes the snapshot. `Offer::withdraw` frees it only if the offer is
        // deleted and no sending flag is there after that, or if no reader ever had the handle.
        let offer = move |_: &_| unsafe { device_client.offer(&keys, &buffers) };
        let outcome = self.connection.request_once("offering", Some(&packed.key('*')), offer);
        outcome.map(|()| offered).inspect_err(|_| *slot.lock() = None)
    }
}

impl Offer {
    pub(super) fn is_published(&self) -> bool {
        self.state.lock().is_published
    }

    /// The size of its snapshot, if that is still the only place of a live object's payloads.
    pub(super) fn waiting_bytes(&self) -> usize {
        let state = self.state.lock();
        if self.is_waiting(&state) { state.snapshot.iter().map(Tensor::byte_len).sum() } else { 0 }
    }

    pub(super) fn stage_if_waiting(&self, connection: &Connection) -> Result<()> {
        let state = &mut *self.state.lock();
        if self.is_waiting(state) { self.stage(connection, state) } else { Ok(()) }
    }

    fn is_waiting(&self, state: &State) -> bool {
        state.is_published
            && !self.is_released.load(Ordering::Relaxed)
            && !state.snapshot.is_empty()
            && state.staged.is_none()
            && state.publishing_error.is_none()
    }

    /// Stages the offer or withdraws it, if either is due. Returns whether it needs no more
    /// watching.
    pub(super) fn update(&self, News { is_requested, is_deleted }: News) -> bool {
        let (state, timeout) = (&mut *self.state.lock(), self.connection.timeout());
        let is_released = is_deleted || self.is_released.load(Ordering::Relaxed);
        let is_needed =
            is_requested || self.device_client.is_some() && super::has_communicator(self.device);
        if is_needed
            && !is_released
            && state.staging_last_failed.is_none_or(|then| then.elapsed() > timeout)
            && let Err(error) = self.stage(&self.connection, state)
        {
            tracing::warn!(%error, "an NPU object could not be staged");
            state.staging_last_failed = Some(Instant::now());
        }
        (is_released || state.staged.is_some()) && self.withdraw(state)
    }

    fn stage(&self, connection: &Connection, state: &mut State) -> Result<()> {
        if let Some(error) = &state.publishing_error {
            return Err(error.clone());
        }
        if state.staged.is_none() && state.snapshot.is_empty() {
            return Err(self.connection.gone(&self.packed.key(0)));
        }
        if state.staged.is_none() {
            let sizes: Vec<usize> = state.snapshot.iter().map(Tensor::byte_len).collect();
            let layout = Placed::in_a_row(&state.snapshot, 1);
            let keys = self.packed.keys()[1..].into();
            let buffers = connection.create_filled(&keys, &sizes, &layout)?;
            // Without the caller's deadline, since a failure here is for good.
            let lease = self.connection.publish(keys, buffers);
            let lease = lease.inspect_err(|error| state.publishing_error = Some(error.clone()))?;
            state.staged = Some(lease.into_part());
        }
        Ok(())
    }

    /// Frees the snapshot, or leaks it if a reader may still fetch it. Returns `false` if it has
    /// done neither, and must be called again.
    fn withdraw(&self, state: &mut State) -> bool {
        let lock_time = self.connection.timeout() * 2;
        match self.end_offer(state, lock_time) {
            Ok(Readers::Fetching) => {
                state.withdrawing_first_failed = None;
                return false;
            }
            Ok(Readers::Finished) => (),
            Ok(Readers::Unfinished) => state.leak_snapshot("a reader did not finish its fetch"),
            Err(error) => {
                let since = state.withdrawing_first_failed.get_or_insert_with(Instant::now);
                if since.elapsed() < lock_time {
                    return false;
                }
                // Closing an export ends its readers' access, but nothing ends a pending send.
                if self.device_client.is_some() {
                    state.leak_snapshot(error);
                }
            }
        }
        (state.export, state.snapshot) = (None, Vec::new());
        true
    }

    /// Waits for the readers by IPC. Then takes the read lock, deletes the offer from the
    /// datasystem, and looks for the sending flag.
    fn end_offer(&self, state: &mut State, lock_time: Duration) -> Result<Readers> {
        if state.export.is_some() && state.is_published {
            if !ipc::can_close(&self.connection, &self.packed)? {
                return Ok(Readers::Fetching);
            }
            state.export = None;
        }
        let Some(device_client) = self.device_client.clone() else { return Ok(Readers::Finished) };
        state.has_read_lock =
            state.has_read_lock || self.connection.claim(self.packed.read_lock_key(), lock_time)?;
        if !state.has_read_lock {
            return Ok(Readers::Fetching);
        }
        let keys = self.packed.device_keys(1..self.packed.segments);
        self.connection.request_once("withdrawing", None, move |_| device_client.delete(&keys))?;
        // Look only after the deletion: a reader that sets the flag later finds nothing to fetch.
        let is_sending = self.connection.exist(&[self.packed.sending_flag_key()])?.contains(&true);
        Ok(if is_sending { Readers::Unfinished } else { Readers::Finished })
    }
}

impl State {
    fn leak_snapshot(&mut self, cause: impl fmt::Display) {
        let snapshot = mem::take(&mut self.snapshot);
        if self.is_published {
            tracing::warn!(%cause, "an NPU object's snapshot may still be read, so it is leaked");
            mem::forget(snapshot);
        }
    }
}

impl OfferGuard {
    /// Ends the offer, once any staging that is under way has finished. Gives the lease of the
    /// staged segments, if there are any.
    pub(crate) fn end(self) -> Option<Lease> {
        let mut state = self.0.state.lock();
        self.0.is_released.store(true, Ordering::Relaxed);
        state.staged.take()
    }

    /// Puts the segments in the store, unless they are there.
    pub(crate) fn stage(&self) -> Result<()> {
        self.0.stage(&self.0.connection, &mut self.0.state.lock())
    }
}

impl Drop for OfferGuard {
    fn drop(&mut self) {
        self.0.is_released.store(true, Ordering::Relaxed);
    }
}
