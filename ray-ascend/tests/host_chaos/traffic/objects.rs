//! One put of a plain object, and one round of gets.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use ray_ascend::yr::Handle;

use super::{PAUSE, Traffic};
use crate::agent::{Outcome, Request};
use crate::plan::{Role, Site};

/// An object for any other host to get. It stays on offer when its host is lost.
pub(super) struct Offer {
    id: u64,
    handle: Handle,
    /// Set before its owner lets it go. Only then may a get say `Expired`.
    is_released: AtomicBool,
}

/// The putters whose objects a getter takes.
pub(super) fn sources(getter: Site) -> impl Iterator<Item = Site> {
    Site::PUTTERS.into_iter().filter(move |&putter| putter != getter)
}

impl Traffic<'_> {
    /// Puts an object, and releases the last one, whoever may be reading it.
    pub(super) fn put(&self, site: Site) {
        let (place, id) = ((site, Role::Putter), self.next_number());
        let Some(Outcome::Object(handle)) = self.call(place, &Request::Put { id }) else { return };
        let offer = Arc::new(Offer { id, handle, is_released: false.into() });
        let last = self.offers.lock().unwrap().insert(site, offer);
        // Most gets of the last one should succeed.
        thread::sleep(2 * PAUSE);
        last.inspect(|last| last.is_released.store(true, SeqCst));
        if let Some(Outcome::Done) = self.call(place, &Request::Release { below: id }) {
            self.reach(place, None, id);
        }
    }

    pub(super) fn get(&self, site: Site) {
        let place = (site, Role::Getter);
        for source in sources(site) {
            let Some(offer) = self.offers.lock().unwrap().get(&source).cloned() else { continue };
            let request = Request::Get { id: offer.id, handle: offer.handle.clone() };
            let came_too_late = |outcome: &Outcome| {
                matches!(outcome, Outcome::Failed { is_expired: true, .. })
                    && (offer.is_released.load(SeqCst) || self.judge.is_leaving(source))
            };
            if let Some(Outcome::Done) = self.call_unless(place, &request, came_too_late) {
                self.reach(place, Some(source), offer.id);
            }
            thread::sleep(PAUSE);
        }
    }
}
