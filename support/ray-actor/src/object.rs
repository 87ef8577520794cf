//! Refs to results and stored values.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::native::Id;
use crate::session::Session;
use crate::value::Route;
use crate::{
    ActorId, ActorState, Error, ErrorKind, Ray, Result, Value, cluster, envelope, reactor,
};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Waits are cut into slices, so that the connection can close. They grow with the wait, because
/// each new one starts a download from another node afresh.
const SLICES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));

/// The future result of a call, or a value in Ray's store.
///
/// [Get](Self::get) it, `.await` it, or pass it to another call, which then waits for the value.
/// Clones share it, and the value is freed with the last of them. Dropping it cancels nothing.
#[must_use = "a failure shows only when the ref is used; `let _ =` ignores it"]
pub struct ObjectRef<T> {
    /// A call that could not be made fails like any other.
    pub(crate) object: Result<Arc<Object>>,
    value: PhantomData<fn() -> T>,
}

/// A ref of any type.
#[derive(Debug)]
pub struct Object {
    pub(crate) reference: Arc<Reference>,
    call: String,
    actor: Option<ActorId>,
    pub(crate) route: Option<Box<dyn Route>>,
    /// The results of calls that took this ref, if it must outlast them.
    readers: Mutex<Vec<Arc<Reference>>>,
}

/// One count in Ray's table of references.
pub(crate) struct Reference {
    pub(crate) session: Arc<Session>,
    pub(crate) id: Id,
    stored_bytes: usize,
}

impl<T: Value> ObjectRef<T> {
    /// Waits for the value, for up to 30 minutes.
    pub fn get(&self) -> Result<T> {
        self.get_timeout(DEFAULT_TIMEOUT)
    }

    /// Waits for the value, for up to `timeout`.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        let object = untyped(self)?;
        let bytes = object.fetch(timeout)?;
        let payload = envelope::open(&bytes).map_err(|error| match error.kind() {
            // The callee names the call in its own errors, and Ray does not.
            ErrorKind::ActorDied => error.during(&object.call),
            _ => error,
        })?;
        T::decode(payload).map_err(|cause| object.unreadable(&cause))
    }
}

impl<T> ObjectRef<T> {
    /// Whether the value or a failure is there, so that a get would not wait.
    pub fn is_ready(&self) -> bool {
        self.object.as_ref().map_or(true, |object| object.reference.is_ready())
    }
}

impl Ray {
    /// Stores a value once, to pass to many calls.
    ///
    /// Ray cannot move a Rust value to disk, so this is refused if the process's live values would
    /// fill most of the node's store. Send tensors by a direct transport instead.
    pub fn put<T: Value + Serialize>(&self, value: &T) -> Result<ObjectRef<T>> {
        let reference = Reference::put(self.session(), &envelope::seal_value(value)?)?;
        Ok(typed(Ok(Object::new(reference, "put", None, None))))
    }

    /// Waits until `needed` of `refs` are ready or the time is up, and gives the indices of all
    /// that are ready.
    pub fn wait<T>(
        &self,
        refs: &[ObjectRef<T>],
        needed: usize,
        timeout: Duration,
    ) -> Result<Vec<usize>> {
        let native = &self.session().native;
        let id =
            |index: usize| refs[index].object.as_ref().ok().map(|object| &*object.reference.id);
        let (mut pending, mut ready): (Vec<_>, Vec<_>) =
            (0..refs.len()).partition(|&index| id(index).is_some());
        let mut slices = slices(timeout);
        // The first look takes no time, and finds all that is ready already.
        let (mut wanted, mut slice) = (pending.len(), Some(Duration::ZERO));
        while let Some(time) = slice {
            let ids: Vec<_> = pending.iter().filter_map(|&index| id(index)).collect();
            let found: HashSet<Id> = native.wait(&ids, wanted, time)?.into_iter().collect();
            ready.extend(
                pending.extract_if(.., |index| id(*index).is_some_and(|id| found.contains(id))),
            );
            let lacking = needed.min(refs.len()).saturating_sub(ready.len());
            // One ref may stand in several places, so asking for all that lack could overshoot.
            (wanted, slice) = (1, slices.next().filter(|_| lacking > 0));
        }
        ready.sort_unstable();
        Ok(ready)
    }
}

/// At least one slice, and as many as fit in `timeout`.
fn slices(timeout: Duration) -> impl Iterator<Item = Duration> {
    let (start, mut is_first) = (Instant::now(), true);
    std::iter::from_fn(move || {
        let left = timeout.saturating_sub(start.elapsed());
        let goes_on = std::mem::take(&mut is_first) || !left.is_zero();
        goes_on.then(|| left.min((start.elapsed() / 2).clamp(SLICES.0, SLICES.1)))
    })
}

/// Gives a ref its type.
pub fn typed<T>(object: Result<Arc<Object>>) -> ObjectRef<T> {
    ObjectRef { object, value: PhantomData }
}

/// The ref without its type, unless its call could not be made.
pub fn untyped<T>(typed: &ObjectRef<T>) -> Result<Arc<Object>> {
    typed.object.clone()
}

impl Object {
    pub(crate) fn new(
        reference: Arc<Reference>,
        call: &str,
        actor: Option<ActorId>,
        route: Option<Box<dyn Route>>,
    ) -> Arc<Self> {
        Arc::new(Self { reference, call: call.to_owned(), actor, route, readers: Mutex::default() })
    }

    pub(crate) fn without_route(&self) -> Arc<Self> {
        Self::new(Arc::clone(&self.reference), &self.call, self.actor, None)
    }

    pub(crate) fn fetch(&self, timeout: Duration) -> Result<Vec<u8>> {
        let Reference { session, id, .. } = &*self.reference;
        for slice in slices(timeout) {
            match session.native.get(id, slice) {
                Err(error) if error.kind() == ErrorKind::TimedOut => (),
                outcome => return outcome.map_err(|error| self.explain(error).during(&self.call)),
            }
        }
        let state =
            self.actor.and_then(|actor| cluster::actor_status(&session.native, &actor).ok());
        let hint = match state.map(|status| status.state) {
            Some(ActorState::Starting) => {
                "Its actor has not started: it waits for resources that others hold, or its \
                 `new` still runs"
            }
            Some(ActorState::Restarting) => "Its actor is restarting",
            _ => {
                "It still runs or waits its turn, or Ray's store is full of results that are still held"
            }
        };
        Err(ErrorKind::TimedOut
            .because(format!("{}: no result after {timeout:?}. {hint}", self.call)))
    }

    pub(crate) fn unreadable(&self, cause: &dyn fmt::Display) -> Error {
        ErrorKind::InvalidInput.because(format!("{}: cannot read the result: {cause}", self.call))
    }

    /// Our workers never fail a call at Ray's level, so one that does is not ours.
    fn explain(&self, error: Error) -> Error {
        let text = error.to_string();
        let is_rust = self.call.contains("::");
        if is_rust
            && ["creation task", "initialization method", "Executable function not found"]
                .iter()
                .any(|sign| text.contains(sign))
        {
            return self.reference.session.launch.wrong_program("lacks, or has another build of,");
        }
        error
    }

    pub(crate) fn add_reader(&self, result: &Arc<Reference>) {
        // Ray keeps a plain result alive by itself. A stored value must also stay counted.
        if self.route.is_none() && self.reference.stored_bytes == 0 {
            return;
        }
        let mut readers = self.readers.lock();
        if readers.len() >= 16 && readers.len().is_power_of_two() {
            readers.retain(|reader| !reader.is_ready());
        }
        readers.push(Arc::clone(result));
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (route, mut awaited) = (self.route.take(), std::mem::take(self.readers.get_mut()));
        if route.is_some() || !awaited.is_empty() {
            let own = Arc::clone(&self.reference);
            awaited.push(Arc::clone(&own));
            reactor::when_ready(awaited, move || drop((route, own)));
        }
    }
}

impl Reference {
    pub(crate) fn new(session: &Arc<Session>, id: Id) -> Arc<Self> {
        Arc::new(Self { session: Arc::clone(session), id, stored_bytes: 0 })
    }

    pub(crate) fn put(session: &Arc<Session>, value: &[u8]) -> Result<Arc<Self>> {
        let held = session.stored_bytes.fetch_add(value.len(), Ordering::Relaxed);
        let mut reference =
            Self { session: Arc::clone(session), id: Id::new(), stored_bytes: value.len() };
        // A put into a full store would never return.
        if held + value.len() > 1 << 20 {
            let nodes = cluster::nodes(&session.native)?;
            let node = nodes.iter().find(|node| node.address == session.node_address);
            let capacity = node.and_then(|node| node.resources.get("object_store_memory"));
            if let Some(capacity) = capacity.filter(|&all| (held + value.len()) as f64 > all * 0.8)
            {
                return Err(ErrorKind::StoreFull.because(format!(
                    "cannot put {} bytes beside the {held} that this process holds in Ray's store \
                     of {capacity}. Drop refs, or send tensors by a direct transport",
                    value.len()
                )));
            }
        }
        reference.id = session.native.put(value)?;
        Ok(Arc::new(reference))
    }

    fn is_ready(&self) -> bool {
        self.session
            .native
            .wait(&[&self.id], 1, Duration::ZERO)
            .map_or(true, |ready| !ready.is_empty())
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        if !self.id.is_empty() {
            self.session.native.release(&self.id);
        }
        self.session.stored_bytes.fetch_sub(self.stored_bytes, Ordering::Relaxed);
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&cluster::hex(&self.id))
    }
}

impl<T> Clone for ObjectRef<T> {
    fn clone(&self) -> Self {
        typed(self.object.clone())
    }
}

impl<T> fmt::Debug for ObjectRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ObjectRef").field(&self.object.as_ref().map(|object| &object.call)).finish()
    }
}
