//! All of a client's offers, and the thread that looks after them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ascend_tensor::ipc::Export;
use ascend_tensor::{Device, Tensor};
use parking_lot::{Mutex, RwLock};

use super::offer::{News, Offer, OfferGuard};
use crate::Result;
use crate::store::Connection;

/// How soon a request for staging is noticed.
const WATCH_PERIOD: Duration = Duration::from_millis(10);

/// Read while any client's offers are staged or withdrawn.
static UPDATING: RwLock<()> = RwLock::new(());

/// A client's offers that still hold a snapshot. The `yr-offers` thread runs exactly while there
/// are any.
///
/// The lock is held only to change or copy the list, and never with an offer's `state`.
#[derive(Debug, Default)]
pub(crate) struct Offers {
    watched: Mutex<Vec<Arc<Offer>>>,
    /// CANN has shown that it has no IPC, so no snapshot is taken for that again.
    cannot_export: AtomicBool,
}

impl Offers {
    pub(crate) fn can_export(&self) -> bool {
        !self.cannot_export.load(Ordering::Relaxed)
    }

    pub(super) fn export(&self, snapshot: &Tensor) -> Option<Export> {
        let note = |error: &ascend_tensor::Error| {
            deadline::log::warn_once("an NPU object is not offered by IPC", error);
            self.cannot_export.fetch_or(error.is_unsupported(), Ordering::Relaxed);
        };
        Export::new(snapshot).inspect_err(note).ok()
    }

    /// Whether a snapshot of so many `bytes` may be offered by IPC alone. If those that are would
    /// then take too much, this first stages them, oldest first. So a sender that is ahead of its
    /// readers finds the store full, instead of filling its device.
    pub(crate) fn make_room(
        &self,
        connection: &Connection,
        device: Device,
        bytes: usize,
    ) -> Result<bool> {
        let in_store =
            connection.worker().capacity_bytes.map_or(usize::MAX, |bytes| bytes as usize / 2);
        let most = in_store.min(device.memory_info()?.total / 4);
        let mut older = self.watched.lock().clone();
        older.retain(|offer| offer.device == device && !offer.is_offered_by_hccl());
        if older.iter().map(|offer| offer.waiting_bytes()).sum::<usize>() + bytes > most {
            older.iter().try_for_each(|offer| offer.stage_if_waiting(connection))?;
        }
        Ok(bytes <= most)
    }

    pub(super) fn add(self: &Arc<Self>, offer: Offer) -> Result<OfferGuard> {
        let (mut offers, offer) = (self.watched.lock(), Arc::new(offer));
        if offers.is_empty() {
            let watched = Arc::clone(self);
            deadline::spawn("yr-offers", move || watched.watch())?;
        }
        offers.push(Arc::clone(&offer));
        Ok(OfferGuard(offer))
    }

    fn watch(&self) {
        let (mut pause, mut last_answer) = (WATCH_PERIOD, Instant::now());
        loop {
            thread::sleep(pause);
            let (offers, start) = (self.watched.lock().clone(), Instant::now());
            let news = look(&offers).inspect(|_| last_answer = Instant::now());
            // Without a worker nothing is renewed. On some clusters an object outlasts three leases.
            let is_deleted =
                last_answer.elapsed() > offers[0].connection.options().lease.saturating_mul(3);
            // Pause for ten times as long as looking took, so that many offers cannot load the
            // worker.
            pause = (start.elapsed() * 10).clamp(WATCH_PERIOD, WATCH_PERIOD * 50);

            let silence = News { is_requested: false, is_deleted, is_silent: true };
            let news = news.unwrap_or_else(|_| vec![silence; offers.len()]);
            let updating = UPDATING.read();
            // All of them first, so that a communicator does not wait for any staging.
            offers.iter().zip(&news).for_each(|(offer, &news)| offer.make_way(news));
            let done = offers.iter().zip(news).filter(|(offer, news)| offer.update(*news));
            let ended: HashSet<_> = done.map(|(offer, _)| Arc::as_ptr(offer)).collect();
            drop(updating);
            let mut watched = self.watched.lock();
            watched.retain(|offer| !ended.contains(&Arc::as_ptr(offer)));
            if watched.is_empty() {
                return;
            }
        }
    }
}

/// The news of each offer.
fn look(offers: &[Arc<Offer>]) -> Result<Vec<News>> {
    // First, since a table that is missing may also be one that is still to come.
    let were_published: Vec<_> = offers.iter().map(|offer| offer.is_published()).collect();
    let keys = offers.iter().flat_map(|offer| [offer.packed.request_key(), offer.packed.key(0)]);
    let exist = offers[0].connection.exist(&keys.collect::<Vec<_>>())?;
    let news = |(&[is_requested, has_table], was_published): (&[bool; 2], bool)| News {
        is_requested,
        is_deleted: was_published && !has_table,
        is_silent: false,
    };
    Ok(exist.as_chunks().0.iter().zip(were_published).map(news).collect())
}

/// Keeps every offer as it is from now on, and so from calling ACL. For a process that is about to
/// finalize ACL before its C exit handlers run, as one with torch_npu does.
pub fn freeze_offers() {
    mem::forget(UPDATING.try_write_for(Duration::from_millis(250)));
}
