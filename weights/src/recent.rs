//! What one call leaves for the next, such as a plan or a peer's ring.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;

/// A process may be in a few syncs by turns, such as a trainer's and a late joiner's.
const CALLS_REMEMBERED: usize = 4;

/// A value for each key that the last few calls have used.
#[derive(Debug, Default)]
pub(crate) struct Recent<K, V>(Mutex<HashMap<K, Remembered<V>>>);

#[derive(Debug, Default)]
struct Remembered<V> {
    calls_since: usize,
    value: Arc<Mutex<V>>,
}

impl<K: Eq + Hash, V: Default> Recent<K, V> {
    pub(crate) fn get(&self, key: K) -> Arc<Mutex<V>> {
        let mut all = self.0.lock();
        let known = all.entry(key).or_default();
        known.calls_since = 0;
        Arc::clone(&known.value)
    }

    pub(crate) fn end_call(&mut self) {
        self.0.get_mut().retain(|_, known| {
            known.calls_since += 1;
            known.calls_since <= CALLS_REMEMBERED
        });
    }
}
