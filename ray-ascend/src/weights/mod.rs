//! Versioned weights, and their sync from one actor to many.

mod steps;
mod sync;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
pub use sync::WeightSync;
use uuid::Uuid;

use crate::{Error, Result, Tensor};

static REGISTERED: Mutex<BTreeMap<String, Weak<RwLock<State>>>> = Mutex::new(BTreeMap::new());

/// An actor's named tensors, which a [`WeightSync`] can read or overwrite in place.
///
/// They have a version only while they hold all of one.
#[derive(Debug)]
pub struct Weights(Arc<RwLock<State>>);

#[derive(Debug)]
struct State {
    tensors: BTreeMap<String, Tensor>,
    version: Option<u64>,
    /// Counts writes, so that a sync notices any that are not its own.
    edits: u64,
}

/// [`Weights`] that nothing can change while this is held.
#[derive(Debug)]
pub struct WeightsGuard<'a>(RwLockReadGuard<'a, State>);

impl Weights {
    /// Makes `tensors` known in this actor by `name`, until the result is dropped.
    /// They have no version until an [update](Self::update) or a sync.
    pub fn register(
        name: &str,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Self> {
        let mut registered = REGISTERED.lock();
        if registered.get(name).is_some_and(|weights| weights.strong_count() > 0) {
            return Err(Error::invalid(format!(
                "this actor has weights named {name:?} already. Choose another name"
            )));
        }
        let mut named = BTreeMap::new();
        for (key, tensor) in tensors {
            let key = key.into();
            if named.contains_key(&key) {
                return Err(Error::invalid(format!(
                    "the name {key:?} is given twice. Give each tensor its own"
                )));
            }
            named.insert(key, tensor);
        }
        // So that no count of earlier weights of this name can match.
        let edits = Uuid::new_v4().as_u64_pair().0 / 2;
        let weights = Arc::new(RwLock::new(State { tensors: named, version: None, edits }));
        registered.insert(name.to_owned(), Arc::downgrade(&weights));
        Ok(Self(weights))
    }

    /// The version that every tensor holds. There is none during a sync, or after a failed one.
    pub fn version(&self) -> Option<u64> {
        self.read().version()
    }

    /// Borrows the tensors. Drop any clone of one before the next sync, which writes in place.
    pub fn read(&self) -> WeightsGuard<'_> {
        WeightsGuard(self.0.read_recursive())
    }

    /// Changes the tensors, which then are `version`. If `change` fails they have no version.
    pub fn update<T, E>(
        &mut self,
        version: u64,
        change: impl FnOnce(&mut BTreeMap<String, Tensor>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut state = self.0.write();
        state.begin_edit();
        let output = change(&mut state.tensors)?;
        state.version = Some(version);
        Ok(output)
    }

    fn named(name: &str) -> Result<Self> {
        REGISTERED.lock().get(name).and_then(Weak::upgrade).map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "this actor has no weights named {name:?}. Keep the result of \
                 `Weights::register` in it"
            ))
        })
    }
}

impl State {
    fn begin_edit(&mut self) {
        self.version = None;
        self.edits += 1;
    }
}

impl WeightsGuard<'_> {
    /// See [`Weights::version`].
    pub fn version(&self) -> Option<u64> {
        self.0.version
    }
}

impl Deref for WeightsGuard<'_> {
    type Target = BTreeMap<String, Tensor>;

    fn deref(&self) -> &Self::Target {
        &self.0.tensors
    }
}
