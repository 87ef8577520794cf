//! The sender's side of the direct route. The [parent module](super) explains the protocol.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use ascend_tensor::ipc::Export;
use ascend_tensor::{Device, Tensor};
use cann::HcclUse;
use parking_lot::Mutex;

use super::buffered::Placed;
use super::client::DeviceClient;
use super::fetch::is_staged;
use super::ipc;
use super::loan::Loan;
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
    /// While it is offered by HCCL.
    by_hccl: Option<ByHccl>,
    /// The payloads in the store, once they are staged and until the owner takes them.
    staged: Option<Lease>,
    /// Whether the put succeeded. If not, no reader has the handle.
    is_published: bool,
    /// Set once staging has failed while it published. That attempt deletes its keys at some later
    /// time, even if they are a new attempt's by then. So the snapshot stays, to be staged again.
    publishing_error: Option<Error>,
    /// A failure is tried again after one timeout.
    staging_last_failed: Option<Instant>,
    /// The export is closed anyway if looking for its readers still fails twice the timeout later.
    closing_first_failed: Option<Instant>,
}

/// Dropping it ends the offer by HCCL, whatever the datasystem still believes.
#[derive(Debug)]
struct ByHccl {
    /// One for each segment of the snapshot. They end first, since closing the client waits.
    _loans: Vec<Loan>,
    _client: Arc<DeviceClient>,
    /// When it first had to wait for a reader.
    waiting_since: Option<Instant>,
    _in_use: HcclUse,
}

/// What the store says of an offer.
#[derive(Clone, Copy)]
pub(super) struct News {
    pub(super) is_requested: bool,
    /// By any process, or with its worker. The owner may live on for long.
    pub(super) is_deleted: bool,
    /// The worker did not answer, so asking it anything more would only cost a timeout.
    pub(super) is_silent: bool,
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
        let in_use = ways.hccl.then(|| HcclUse::begin(device.index().0)).flatten();
        let (ipc, ipc_only) = (export.as_ref().and_then(ipc::address_of), in_use.is_none());
        if ipc_only && ipc.is_none() {
            return Ok(None);
        }
        let host = self.connection.address().ip().to_string();
        let npu = Some(Npu { host, id: device.physical_id().0, ipc, ipc_only });
        let packed = Packed { npu, ..Packed::new(self.connection.address(), &table.segments) };
        let state = State { snapshot: snapshot.segments, export, ..State::default() };
        let offered = match self.offer(device, &packed, in_use, state) {
            Err(error) if matches!(error.kind(), ErrorKind::Other | ErrorKind::InvalidInput) => {
                self.device_clients.note_failure(device, &error);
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

    /// Offers by HCCL too if it is given a use of that.
    fn offer(
        &self,
        device: Device,
        packed: &Packed,
        in_use: Option<HcclUse>,
        mut state: State,
    ) -> Result<OfferGuard> {
        let add = |state| {
            self.offers.add(Offer {
                connection: self.connection.without_deadline(),
                device,
                packed: packed.clone(),
                is_released: AtomicBool::new(false),
                state: Mutex::new(state),
            })
        };
        let Some(_in_use) = in_use else { return add(state) };
        let slot = self.device_clients.offering.slot(device);
        let client = DeviceClient::reuse(&mut slot.lock(), &self.connection, device)?;
        let lend = |segment: &Tensor| client.borrow(segment.clone(), self.connection.timeout());
        let loans = Vec::from_iter(state.snapshot.iter().map(lend));

        let tickets = Vec::from_iter(loans.iter().map(Loan::ticket));
        let (keys, offering) = (packed.device_keys(1..packed.segments), Arc::clone(&client));
        state.by_hccl =
            Some(ByHccl { _loans: loans, _client: client, waiting_since: None, _in_use });
        let offered = add(state)?;
        let offer = move |_: &_| offering.offer(&keys, &tickets);
        let outcome = self.connection.request_once("offering", Some(&packed.key('*')), offer);
        outcome.map(|()| offered).inspect_err(|_| *slot.lock() = None)
    }
}

impl Offer {
    pub(super) fn is_published(&self) -> bool {
        self.state.lock().is_published
    }

    pub(super) fn is_offered_by_hccl(&self) -> bool {
        self.packed.npu.as_ref().is_some_and(|npu| !npu.ipc_only)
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

    /// Ends the offer by HCCL if a communicator is waiting for that.
    pub(super) fn make_way(&self, news: News) {
        if self.is_offered_by_hccl() && super::has_communicator(self.device) {
            let state = &mut *self.state.lock();
            // Until the put has returned, the datasystem may not have the offer yet.
            if state.is_published {
                self.end_by_hccl(state, news);
            }
        }
    }

    /// Stages the offer or withdraws it, if either is due. Returns whether it needs no more
    /// watching.
    pub(super) fn update(&self, news: News) -> bool {
        let (state, timeout) = (&mut *self.state.lock(), self.connection.timeout());
        let is_released = news.is_deleted || self.is_released.load(Ordering::Relaxed);
        let has_made_way = self.is_offered_by_hccl() && state.by_hccl.is_none();
        if (news.is_requested || has_made_way && state.staged.is_none())
            && !is_released
            && !news.is_silent
            && state.staging_last_failed.is_none_or(|then| then.elapsed() > timeout)
            && let Err(error) = self.stage(&self.connection, state)
        {
            tracing::warn!(%error, "an NPU object could not be staged");
            state.staging_last_failed = Some(Instant::now());
        }
        let is_safely_staged = state.staged.is_some() && state.publishing_error.is_none();
        (is_released || is_safely_staged) && self.withdraw(state, news)
    }

    fn stage(&self, connection: &Connection, state: &mut State) -> Result<()> {
        let keys = &self.packed.keys()[1..];
        if let Some(error) = &state.publishing_error {
            if state.staged.is_some() && !is_staged(connection, &self.packed)? {
                drop(state.staged.take().map(Lease::abandon));
            }
            // The failed attempt has not even ended while it holds its lease.
            if state.staged.is_none() && keys.iter().any(|key| connection.renews(key)) {
                return Err(error.clone());
            }
        }
        if state.staged.is_none() && state.snapshot.is_empty() {
            return Err(self.connection.gone(&self.packed.key(0)));
        }
        if state.staged.is_none() {
            let sizes: Vec<usize> = state.snapshot.iter().map(Tensor::byte_len).collect();
            let (layout, keys) = (Placed::in_a_row(&state.snapshot, 1), keys.into());
            let flag = connection.flag_as_unfilled(self.packed.filling_key())?;
            let buffers = connection.create_filled(&keys, &sizes, &layout)?;
            // Without the caller's deadline, since a failure here makes the snapshot stay.
            let lease = self.connection.publish(keys, buffers);
            let lease = lease.and_then(|lease| self.connection.delete(&flag).map(|()| lease));
            let lease = lease.inspect_err(|error| state.publishing_error = Some(error.clone()))?;
            state.staged = Some(lease.into_part());
        }
        Ok(())
    }

    /// Lets go of the snapshot. Returns `false` if it must be called again, because of a reader.
    fn withdraw(&self, state: &mut State, news: News) -> bool {
        self.end_by_hccl(state, news);
        self.end_by_ipc(state);
        let has_ended = state.by_hccl.is_none() && state.export.is_none();
        if has_ended {
            state.snapshot.clear();
        }
        has_ended
    }

    /// Ends the offer by HCCL, unless a reader has the read lock and may still finish in time.
    ///
    /// The requests only spare readers a failed fetch. It is safe to go on if they fail, since a
    /// send holds its own memory, and none can begin once the loans have ended.
    fn end_by_hccl(&self, state: &mut State, news: News) {
        let Some(offer) = &mut state.by_hccl else { return };
        let lock_time = self.connection.timeout() * 2;
        if !news.is_silent {
            let locked = self.connection.claim(self.packed.read_lock_key(), lock_time);
            if matches!(locked, Ok(false))
                && offer.waiting_since.get_or_insert_with(Instant::now).elapsed() < lock_time
            {
                return;
            }
            let keys = self.packed.device_keys(1..self.packed.segments);
            let deleted = locked.and_then(|_| {
                self.connection.request_once("withdrawing", None, move |host| host.withdraw(&keys))
            });
            if let Err(error) = deleted {
                tracing::debug!(%error, "the datasystem keeps an offer that has ended");
            }
        }
        state.by_hccl = None;
    }

    /// Closes the export, unless a reader is copying from it or may yet begin to.
    fn end_by_ipc(&self, state: &mut State) {
        if state.export.is_some() && state.is_published {
            match ipc::can_close(&self.connection, &self.packed) {
                Ok(true) => (),
                Ok(false) => {
                    state.closing_first_failed = None;
                    return;
                }
                Err(_) => {
                    let since = state.closing_first_failed.get_or_insert_with(Instant::now);
                    if since.elapsed() < self.connection.timeout() * 2 {
                        return;
                    }
                }
            }
        }
        state.export = None;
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

    /// Puts the segments in the store for good, unless they are there.
    pub(crate) fn stage(&self) -> Result<()> {
        let state = &mut *self.0.state.lock();
        match &state.publishing_error {
            // They could still be deleted, with nobody left to stage them again.
            Some(error) => Err(error.clone()),
            None => self.0.stage(&self.0.connection, state),
        }
    }
}

impl Drop for OfferGuard {
    fn drop(&mut self) {
        self.0.is_released.store(true, Ordering::Relaxed);
    }
}
