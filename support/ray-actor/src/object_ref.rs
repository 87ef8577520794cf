//! Typed refs to results and stored values.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use crate::envelope;
use crate::error::{ErrorKind, Result};
use crate::ids::Id;
use crate::object::Object;
use crate::ray::Ray;
use crate::reference::slices;
use crate::value::{Arg, Argument, Value};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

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
    /// fill most of the node's store. Send tensors by a tensor transport instead.
    pub fn put<T: Value + Serialize>(&self, value: &T) -> Result<ObjectRef<T>> {
        Ok(typed(Ok(Object::put(self.connection(), &envelope::seal_value(value)?)?)))
    }

    /// Waits until `needed` of `refs` are ready or the time is up, and gives the indices of all
    /// that are ready.
    pub fn wait<T>(
        &self,
        refs: &[ObjectRef<T>],
        needed: usize,
        timeout: Duration,
    ) -> Result<Vec<usize>> {
        let native = &self.connection().native;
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

/// Gives a ref its type.
pub fn typed<T>(object: Result<Arc<Object>>) -> ObjectRef<T> {
    ObjectRef { object, value: PhantomData }
}

/// The ref without its type, unless its call could not be made.
pub fn untyped<T>(typed: &ObjectRef<T>) -> Result<Arc<Object>> {
    typed.object.clone()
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

impl<T> Arg<T> for ObjectRef<T> {
    fn into_argument(self) -> Argument {
        Argument::Object(self.object)
    }
}

impl<T> Arg<T> for &ObjectRef<T> {
    fn into_argument(self) -> Argument {
        Argument::Object(self.object.clone())
    }
}
