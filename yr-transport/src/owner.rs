use std::time::Duration;

use crate::device::offer::OfferGuard;
use crate::handle::Place;
use crate::store::Lease;
use crate::store::marks::Mark;
use crate::{Handle, Result};

/// Keeps an object in the store. Dropping it deletes the object, without waiting.
///
/// If its process is killed, the object goes within the [lease](crate::ClientOptions::lease).
/// Tensors that readers already hold stay valid either way.
#[derive(Debug)]
#[must_use = "the object is deleted when its owner is dropped"]
pub struct Owner {
    pub(crate) handle: Handle,
    /// An inline object has none.
    pub(crate) lease: Option<Lease>,
    /// Only for an object that was put by the direct route.
    pub(crate) offered: Option<OfferGuard>,
}

impl Owner {
    pub(crate) fn new(place: Place, lease: Option<Lease>) -> Self {
        Self { handle: Handle(place), lease, offered: None }
    }

    fn change_mark(&self, mark: Mark) -> bool {
        let stored = self.lease.as_ref().zip(self.handle.packed());
        stored.is_some_and(|(lease, packed)| lease.connection.change_mark(packed, mark))
    }

    /// What readers need to get the object.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Deletes the object, so that later gets fail. On another host it may be
    /// [found](crate::Client::contains), or relayed, for some more milliseconds. If this fails, the
    /// object is left to its lease. An object on an NPU first finishes any staging that is under way.
    pub fn release(self) -> Result<()> {
        if self.change_mark(Mark::Released) {
            return Ok(());
        }
        self.lease
            .into_iter()
            .chain(self.offered.and_then(OfferGuard::end))
            .try_for_each(Lease::release)
    }

    /// Stops renewing an [adopted](crate::Client::adopt) object, and leaves it to its other owners
    /// or its lease.
    pub fn abandon(self) {
        drop(self.lease.map(Lease::abandon));
    }

    /// Leaves the object in the store for `ttl` from now, rounded up to whole seconds, whatever
    /// becomes of this process. With [`Duration::MAX`] it stays until
    /// [`Client::delete`](crate::Client::delete). An object on an NPU is staged first.
    /// If this fails, the object is deleted.
    pub fn detach(self, ttl: Duration) -> Result<Handle> {
        self.change_mark(Mark::Detached);
        self.offered.iter().try_for_each(OfferGuard::stage)?;
        // Detach the table's lease last, so that a failure never leaves it without its payloads.
        let leases = self.offered.and_then(OfferGuard::end).into_iter().chain(self.lease);
        Lease::detach_all(leases.collect(), ttl)?;
        Ok(self.handle)
    }
}
