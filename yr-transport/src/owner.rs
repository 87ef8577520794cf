use std::time::Duration;

use crate::store::Lease;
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
}

impl Owner {
    /// What readers need to get the object.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Deletes the object, and waits until no reader can get it.
    pub fn release(self) -> Result<()> {
        self.lease.map_or(Ok(()), Lease::release)
    }

    /// Leaves the object in the store for `ttl` from now, rounded up to whole seconds, whatever
    /// becomes of this process. With [`Duration::MAX`] it stays until
    /// [`Client::delete`](crate::Client::delete). If this fails, the object is deleted.
    pub fn detach(self, ttl: Duration) -> Result<Handle> {
        self.lease.map_or(Ok(()), |lease| lease.detach(ttl))?;
        Ok(self.handle)
    }
}
