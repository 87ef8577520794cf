//! The sender's side of the direct route.
//!
//! A put copies the tensors into a snapshot on their device, offers that to the datasystem, and
//! stores only the table. A reader that can't take the direct route stores a request, and a thread
//! here then stages the snapshot in the host store, which makes it an ordinary packed object.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use ascend_tensor::{DType, Device, Tensor};
use parking_lot::Mutex;

use super::queue::Queue;
use super::session::Session;
use super::staging::{Piece, within};
use crate::format::packed::Table;
use crate::handle::{Npu, Packed, Place};
use crate::store::{Lease, Store};
use crate::{Client, Error, ErrorKind, Handle, Owner, Result};

/// How soon a request for staging is noticed.
const WATCH_PERIOD: Duration = Duration::from_millis(10);

/// A client's offers that still hold a snapshot. A thread watches them while there are any.
#[derive(Debug, Default)]
pub(crate) struct Offers(Mutex<Vec<Arc<Offer>>>);

#[derive(Debug)]
struct Offer {
    store: Store,
    session: Arc<Session>,
    device: Device,
    packed: Packed,
    is_disowned: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Every segment but the table's, until it is withdrawn.
    snapshot: Vec<Tensor>,
    staged: Option<Lease>,
    /// Whether the put succeeded, so that readers may have the handle.
    is_known: bool,
    /// Ends staging for good: the failed attempt deletes its keys at some later time.
    publishing_error: Option<Error>,
    staging_last_failed: Option<Instant>,
    withdrawing_first_failed: Option<Instant>,
    has_turn: bool,
}

/// What a withdrawal finds.
enum Readers {
    Fetching,
    Finished,
    /// One gave up or died, so a send may be pending.
    Unfinished,
}

/// An [`Owner`]'s hold on its offer.
#[derive(Debug)]
pub(crate) struct Offered(Arc<Offer>);

impl Client {
    /// Gives `None` where the direct route can't serve. `pieces` lie as `table` says.
    pub(crate) fn put_on_device(
        &self,
        device: Device,
        table: &Table,
        pieces: &[Piece],
    ) -> Result<Option<Owner>> {
        let snapshot = match take_snapshot(&self.store, device, table, pieces) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(None),
            snapshot => snapshot?,
        };
        let packed =
            Packed { npu: Some(Npu::of(&self.store, device)), ..Packed::new(table.segments.len()) };
        let offered = match self.offer(device, &packed, snapshot) {
            Err(error) if matches!(error.kind(), ErrorKind::Other | ErrorKind::InvalidInput) => {
                self.sessions.note_failure(&error);
                return Ok(None);
            }
            offered => offered?,
        };
        let lease = self.store.write([packed.key(0)].into(), &table.segments[..1], &pieces[..1])?;
        offered.0.state.lock().is_known = true;
        Ok(Some(Owner {
            handle: Handle(Place::Packed(packed)),
            lease: Some(lease),
            offered: Some(offered),
        }))
    }

    fn offer(&self, device: Device, packed: &Packed, snapshot: Vec<Tensor>) -> Result<Offered> {
        let slot = self.sessions.offering.slot(device);
        let session = Session::reuse(&mut slot.lock(), &self.store, device)?;

        let (keys, buffers) = (packed.device_keys(1..packed.segments), snapshot.clone());
        let offered = self.offers.add(Offer {
            store: self.store.without_deadline(),
            session: Arc::clone(&session),
            device,
            packed: packed.clone(),
            is_disowned: AtomicBool::new(false),
            state: Mutex::new(State { snapshot, ..State::default() }),
        })?;
        // SAFETY: nothing writes the snapshot. `Offer::withdraw` frees it only if the offer is
        // deleted and no reader's mark is there after that, or if no reader ever had the handle.
        let offer = move |_: &_| unsafe { session.offer(&keys, &buffers) };
        let outcome = self.store.request_once("offering", Some(&packed.key('*')), offer);
        outcome.map(|()| offered).inspect_err(|_| *slot.lock() = None)
    }
}

fn take_snapshot(
    store: &Store,
    device: Device,
    table: &Table,
    pieces: &[Piece],
) -> Result<Vec<Tensor>> {
    let queue = Queue::new(device, store.deadline)?;
    let (mut snapshot, mut start) = (Vec::new(), table.segments[0]);
    for &size in &table.segments[1..] {
        let mut segment = device.empty(DType::U8, &[size])?;
        queue.gather(&mut segment, within(pieces, start..start + size).1)?;
        snapshot.push(segment);
        start += size;
    }
    queue.finish().map(|()| snapshot)
}

impl Offers {
    fn add(self: &Arc<Self>, offer: Offer) -> Result<Offered> {
        let (mut offers, offer) = (self.0.lock(), Arc::new(offer));
        if offers.is_empty() {
            let watched = Arc::clone(self);
            let watcher = thread::Builder::new().name("yr-offers".into());
            watcher.spawn(move || watched.watch()).map_err(crate::store::no_thread)?;
        }
        offers.push(Arc::clone(&offer));
        Ok(Offered(offer))
    }

    fn watch(&self) {
        let mut pause = WATCH_PERIOD;
        loop {
            thread::sleep(pause);
            let (offers, start) = (self.0.lock().clone(), Instant::now());
            let requests: Vec<String> =
                offers.iter().map(|offer| offer.packed.request_key()).collect();
            let requested =
                offers[0].store.exist(&requests).unwrap_or_else(|_| vec![false; offers.len()]);
            // However many offers there are, looking takes a small part of the time.
            pause = (start.elapsed() * 10).clamp(WATCH_PERIOD, WATCH_PERIOD * 50);

            let tended = offers.iter().zip(requested);
            let done: Vec<_> =
                tended.filter(|(offer, is_requested)| offer.tend(*is_requested)).collect();
            let mut watched = self.0.lock();
            watched.retain(|offer| !done.iter().any(|(done, _)| Arc::ptr_eq(offer, done)));
            if watched.is_empty() {
                return;
            }
        }
    }
}

impl Offer {
    /// Returns whether the snapshot is gone.
    fn tend(&self, is_requested: bool) -> bool {
        let (state, timeout) = (&mut *self.state.lock(), self.store.timeout());
        let is_disowned = self.is_disowned.load(Ordering::Relaxed);
        let is_needed = is_requested || super::has_communicator(self.device);
        if is_needed
            && !is_disowned
            && state.staging_last_failed.is_none_or(|then| then.elapsed() > timeout)
            && let Err(error) = self.stage(state)
        {
            tracing::warn!(%error, "an NPU object could not be staged");
            state.staging_last_failed = Some(Instant::now());
        }
        (is_disowned || state.staged.is_some()) && self.withdraw(state)
    }

    fn stage(&self, state: &mut State) -> Result<()> {
        if let Some(error) = &state.publishing_error {
            return Err(error.clone());
        }
        if state.staged.is_none() {
            let sizes: Vec<usize> = state.snapshot.iter().map(Tensor::byte_len).collect();
            let pieces = Piece::in_a_row(&state.snapshot, 1);
            let keys = self.packed.keys()[1..].into();
            let buffers = self.store.create_filled(&keys, &sizes, &pieces)?;
            let lease = self.store.publish(keys, buffers);
            let lease = lease.inspect_err(|error| state.publishing_error = Some(error.clone()))?;
            state.staged = Some(lease.into_part());
        }
        Ok(())
    }

    /// Frees the snapshot once no reader can fetch it, and leaks it if that can't be made sure.
    fn withdraw(&self, state: &mut State) -> bool {
        let turn = self.store.timeout() * 2;
        match self.take_last_turn(state, turn) {
            Ok(Readers::Fetching) => return false,
            Ok(Readers::Finished) => state.snapshot.clear(),
            Ok(Readers::Unfinished) => state.abandon_snapshot("a reader did not finish its fetch"),
            Err(error) => {
                if state.withdrawing_first_failed.get_or_insert_with(Instant::now).elapsed() < turn
                {
                    return false;
                }
                state.abandon_snapshot(error);
            }
        }
        true
    }

    fn take_last_turn(&self, state: &mut State, turn: Duration) -> Result<Readers> {
        state.has_turn = state.has_turn || self.store.claim(self.packed.turn_key(), turn)?;
        if !state.has_turn {
            return Ok(Readers::Fetching);
        }
        let (session, keys) =
            (Arc::clone(&self.session), self.packed.device_keys(1..self.packed.segments));
        self.store.request_once("withdrawing", None, move |_| session.delete(&keys))?;
        // In this order: a reader that leaves its mark from now on finds nothing to fetch.
        let is_marked = self.store.exist(&[self.packed.sending_key()])?.contains(&true);
        Ok(if is_marked { Readers::Unfinished } else { Readers::Finished })
    }
}

impl State {
    fn abandon_snapshot(&mut self, cause: impl fmt::Display) {
        let snapshot = mem::take(&mut self.snapshot);
        if self.is_known {
            tracing::warn!(%cause, "an NPU object's snapshot may still be read, so it is leaked");
            mem::forget(snapshot);
        }
    }
}

impl Offered {
    /// The lease of the staged segments, if there are any.
    pub(crate) fn end(self) -> Option<Lease> {
        let mut state = self.0.state.lock();
        self.0.is_disowned.store(true, Ordering::Relaxed);
        state.staged.take()
    }

    /// Puts the segments in the host store, unless they are there.
    pub(crate) fn stage(&self) -> Result<()> {
        self.0.stage(&mut self.0.state.lock())
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        self.0.is_disowned.store(true, Ordering::Relaxed);
    }
}
