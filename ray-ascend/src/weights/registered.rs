//! An actor's weights, which a sync finds by their name.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use ray_ascend_weights::internals::Binding;
use uuid::Uuid;
use yr_transport::Client;

use super::sync::{Inbox, Outbox};
use super::{
    Layout, LayoutError, Prefetch, PublishOptions, Publisher, PullOptions, Puller, ReceiveOptions,
    SendOptions, Stats,
};
use crate::{Error, Result, Tensor};

const UNVERSIONED: &str = "the weights have no version. Give them one with `update`";

static REGISTERED: Mutex<BTreeMap<String, Weak<Shared>>> = Mutex::new(BTreeMap::new());

/// Named tensors, which a [`WeightSync`](crate::WeightSync) or a [pull](Self::pull) overwrites in
/// place.
///
/// They have a version only while they hold all of one.
#[derive(Debug)]
pub struct Weights(pub(super) Arc<Shared>);

/// Take `state` before any of the other locks.
#[derive(Debug)]
pub(super) struct Shared {
    pub(super) state: RwLock<State>,
    publisher: Mutex<Publisher>,
    pub(super) outbox: Mutex<Outbox>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) tensors: BTreeMap<String, Tensor>,
    pub(super) layout: Layout,
    /// Made again after each update, which may replace tensors.
    binding: OnceLock<Arc<Binding>>,
    pub(super) version: Option<u64>,
    /// Counts writes, so that whoever has read or written the tensors notices those of others.
    pub(super) edits: u64,
    /// With the count of edits after its last write.
    puller: (Puller, u64),
    pub(super) inbox: Inbox,
}

/// [`Weights`] that nothing can change while this is held.
#[derive(Debug)]
pub struct WeightsGuard<'a>(RwLockReadGuard<'a, State>);

impl Weights {
    /// Makes `tensors` known in this process by `name`, until the result is dropped.
    /// They have no version until an [update](Self::update), a sync or a pull.
    ///
    /// Each is the whole of the checkpoint's tensor of its name. Clones of one tensor are tied.
    pub fn register(
        name: &str,
        tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<Self> {
        Self::register_with(name, Layout::new(), tensors)
    }

    /// Like [`register`](Self::register), where the tensors that `layout` names hold its pieces.
    pub fn register_with(
        name: &str,
        layout: Layout,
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
        let publisher = Mutex::new(Publisher::new(name, layout.clone()));
        let puller = (Puller::new(name, layout.clone()), edits);
        let (binding, inbox, outbox) = Default::default();
        let state = State { tensors: named, layout, binding, version: None, edits, puller, inbox };
        state.binding()?;
        let weights = Arc::new(Shared { state: RwLock::new(state), publisher, outbox });
        registered.insert(name.to_owned(), Arc::downgrade(&weights));
        Ok(Self(weights))
    }

    /// The version that every tensor holds. There is none during a sync, or after a failed one.
    pub fn version(&self) -> Option<u64> {
        self.read().version()
    }

    /// Borrows the tensors. Drop any clone of one before the next sync, which writes in place.
    pub fn read(&self) -> WeightsGuard<'_> {
        WeightsGuard(self.0.state.read_recursive())
    }

    /// Changes the tensors, which then are `version`. If `change` fails they have no version.
    pub fn update<T, E>(
        &mut self,
        version: u64,
        change: impl FnOnce(&mut BTreeMap<String, Tensor>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut state = self.0.state.write();
        state.begin_edit();
        state.binding.take();
        let output = change(&mut state.tensors)?;
        state.version = Some(version);
        Ok(output)
    }

    /// Stores the tensors as one rank's share of their version. See [`Publisher::publish`].
    pub fn publish(&self, client: &Client, options: &PublishOptions) -> Result<()> {
        let weights = self.read();
        let mut publisher = self.0.publisher.lock();
        let Some(version) = weights.version() else {
            publisher.refuse(client, None, UNVERSIONED, options);
            return Err(Error::invalid(UNVERSIONED));
        };
        Ok(publisher.publish(client, version, &*weights, options)?)
    }

    /// Sends the tensors as one rank's share of their version. See [`Publisher::send`].
    pub fn send(&self, client: &Client, options: &SendOptions) -> Result<()> {
        let weights = self.read();
        let mut publisher = self.0.publisher.lock();
        let Some(version) = weights.version() else {
            publisher.refuse_send(client, None, UNVERSIONED, options);
            return Err(Error::invalid(UNVERSIONED));
        };
        Ok(publisher.send(client, version, &*weights, options)?)
    }

    /// Overwrites the tensors with a published version, and gives its number. See [`Puller::pull`].
    pub fn pull(&mut self, client: &Client, options: &PullOptions) -> Result<u64> {
        self.overwrite(|puller, tensors| puller.pull(client, tensors, options))
    }

    /// Begins to bring a version to this host, for the next pull. See [`Puller::prefetch`].
    pub fn prefetch(&mut self, client: &Client, options: &PullOptions) -> Result<Prefetch> {
        let State { tensors, puller: (puller, _), .. } = &mut *self.0.state.write();
        Ok(puller.prefetch(client, &*tensors, options)?)
    }

    /// The published tensors that the last pull left. See [`Puller::not_taken`].
    pub fn not_taken(&self, client: &Client) -> Result<Vec<String>> {
        Ok(self.read().0.puller.0.not_taken(client)?)
    }

    /// Overwrites the tensors with what is sent, and gives its version. See [`Puller::receive`].
    pub fn receive(&mut self, client: &Client, options: &ReceiveOptions) -> Result<u64> {
        self.overwrite(|puller, tensors| puller.receive(client, tensors, options))
    }

    /// What syncs, pulls and receives have written into the tensors so far.
    pub fn stats(&self) -> Stats {
        let state = self.read().0;
        let (mut all, pulled) = (state.inbox.reader.stats, state.puller.0.stats());
        all.writes += pulled.writes;
        all.bytes_read += pulled.bytes_read;
        all.plans += pulled.plans;
        all.bytes_by_device += pulled.bytes_by_device;
        all.bytes_by_route += pulled.bytes_by_route;
        all
    }

    fn overwrite(
        &mut self,
        call: impl FnOnce(&mut Puller, &mut BTreeMap<String, Tensor>) -> yr_transport::Result<u64>,
    ) -> Result<u64> {
        let state = &mut *self.0.state.write();
        let (puller, last_edit) = &mut state.puller;
        if *last_edit != state.edits {
            puller.forget();
        }
        let writes = puller.stats().writes;
        let version = call(puller, &mut state.tensors);
        if puller.stats().writes != writes
            || version.as_ref().is_ok_and(|new| state.version != Some(*new))
        {
            state.begin_edit();
            (state.version, state.puller.1) = (state.puller.0.version(), state.edits);
        }
        Ok(version?)
    }

    pub(super) fn named(name: &str) -> Result<Self> {
        REGISTERED.lock().get(name).and_then(Weak::upgrade).map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "this actor has no weights named {name:?}. Keep the result of \
                 `Weights::register` in it"
            ))
        })
    }
}

impl State {
    pub(super) fn begin_edit(&mut self) {
        self.version = None;
        self.edits += 1;
    }

    /// It was made from `tensors` in the order of their names.
    pub(super) fn binding(&self) -> Result<Arc<Binding>> {
        if let Some(binding) = self.binding.get() {
            return Ok(Arc::clone(binding));
        }
        let named: Vec<_> = self.tensors.iter().map(|(name, tensor)| (&**name, tensor)).collect();
        let binding = Binding::new(&self.layout, &named).map_err(Error::invalid)?;
        Ok(Arc::clone(self.binding.get_or_init(|| Arc::new(binding))))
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

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::invalid(error)
    }
}
