//! What one call leaves for the next, such as a peer's ring.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use uuid::Uuid;

/// A process may be in a few syncs by turns, such as a trainer's and a late joiner's.
pub(super) const CALLS_REMEMBERED: usize = 4;

/// Something for each peer of the last few calls.
#[derive(Debug, Default)]
pub(super) struct Peers<P>(Mutex<HashMap<Uuid, Remembered<P>>>);

#[derive(Debug, Default)]
struct Remembered<P> {
    calls_since: usize,
    peer: Arc<Mutex<P>>,
}

impl<P: Default> Peers<P> {
    pub(super) fn get(&self, id: Uuid) -> Arc<Mutex<P>> {
        let mut all = self.0.lock();
        let known = all.entry(id).or_default();
        known.calls_since = 0;
        Arc::clone(&known.peer)
    }

    pub(super) fn end_call(&mut self) {
        self.0.get_mut().retain(|_, known| {
            known.calls_since += 1;
            known.calls_since <= CALLS_REMEMBERED
        });
    }
}
