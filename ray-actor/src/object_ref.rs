//! Typed refs to results and stored values.

use std::borrow::Borrow;
use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use deadline::waits;
use serde::Serialize;

use crate::carrier;
use crate::envelope::{self, Cargo, Encoded};
use crate::error::Result;
use crate::ids::Id;
use crate::object::{DEFAULT_TIMEOUT, Object, Route};
use crate::ray::Ray;
use crate::reference::Reference;
use crate::value::{self, Arg, Argument, Value};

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

    /// Waits for the value and any tensors in it, for up to `timeout` in all.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        let object = untyped(self)?;
        T::unpack(object.open(T::FETCHES, timeout)?).map_err(|cause| object.unreadable(&cause))
    }
}

impl<T> ObjectRef<T> {
    /// Whether the value or a failure is there, so that a get has only its tensors to fetch.
    pub fn is_ready(&self) -> bool {
        self.object.as_ref().map_or(true, |object| object.reference.is_ready())
    }

    /// Keeps the call from running, unless it has started. One that has started runs to its end.
    ///
    /// A cancelled call fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled): at once
    /// if its actor has begun any call of this process, `new` too, and otherwise when its turn
    /// comes. This waits for that actor's process to answer, but not for the actor's turn.
    pub fn cancel(&self) {
        self.object.iter().for_each(|object| object.cancel());
    }
}

impl Ray {
    /// Stores a value once, to pass to many calls.
    ///
    /// Ray cannot move a Rust value to disk, so this is refused if the process's live values would
    /// fill most of the node's store. Send tensors by a tensor transport instead.
    pub fn put<T: Value + Serialize>(&self, value: &T) -> Result<ObjectRef<T>> {
        let (shared, route) = share(value::pack(value).map_err(envelope::unserializable)?)?;
        Ok(typed(Ok(Object::put(self.connection(), &envelope::seal(&shared)?, route)?)))
    }

    /// Waits until `needed` of `refs` are ready or the time is up, and gives the indices of all
    /// that are ready. A ref of an earlier connection is ready, since its get fails at once.
    pub fn wait<T>(
        &self,
        refs: &[ObjectRef<T>],
        needed: usize,
        timeout: Duration,
    ) -> Result<Vec<usize>> {
        let (connection, awaited) = (self.connection(), self.awaited(refs));
        let _wait = waits::begin(format!("{needed} of {} refs", refs.len()));
        // The reactor would find these too, but only after a moment.
        let unseen = awaited.iter().filter(|one| one.is_in_ray && !one.was_seen_ready());
        let found = connection.native.ready(unseen.clone().map(|one| &*one.id).collect())?;
        let found: HashSet<Id> = found.into_iter().collect();
        unseen.filter(|one| found.contains(&one.id)).for_each(|one| one.note_ready());

        if !timeout.is_zero() && seen_ready(&awaited).len() < needed {
            connection.reactor.wait(&awaited, needed, timeout);
        }
        Ok(seen_ready(&awaited))
    }

    /// A reference for each ref. Those that have failed already, or that are of an earlier
    /// connection, get one that is ready.
    pub(crate) fn awaited<T>(&self, refs: &[ObjectRef<T>]) -> Vec<Arc<Reference>> {
        let (connection, failed) =
            (self.connection(), Reference::outside_ray(&self.connection().native));
        failed.note_ready();
        let own = |one: &ObjectRef<T>| match &one.object {
            Ok(object) if Arc::ptr_eq(&object.connection, connection) => {
                Arc::clone(&object.reference)
            }
            _ => Arc::clone(&failed),
        };
        refs.iter().map(own).collect()
    }
}

pub(crate) fn seen_ready(references: &[Arc<Reference>]) -> Vec<usize> {
    (0..references.len()).filter(|&index| references[index].was_seen_ready()).collect()
}

/// A value whose cargo has been sent, and the route that keeps that.
type Shared = (Encoded, Option<Box<dyn Route>>);

/// Sends the cargo of a value of this process, if it has any. It can be fetched while the route lives.
pub(crate) fn share(mut encoded: Encoded) -> Result<Shared> {
    let Cargo::Here(load) = &encoded.cargo else { return Ok((encoded, None)) };
    let (location, route) = carrier::with(|carrier| carrier.share(load))?;
    encoded.cargo = Cargo::At(location);
    Ok((encoded, Some(route)))
}

/// The argument for a parameter of type `Vec<ObjectRef<T>>`.
pub fn refs<T>(refs: impl IntoIterator<Item: Borrow<ObjectRef<T>>>) -> Argument {
    Argument::Objects(refs.into_iter().map(|one| untyped(one.borrow())).collect())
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
        f.debug_tuple("ObjectRef")
            .field(&self.object.as_ref().map(|object| &object.origin.call))
            .finish()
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
