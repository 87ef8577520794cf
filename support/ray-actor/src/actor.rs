//! Handles to actors.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use crate::call::Call;
use crate::native::Target;
use crate::object::{Object, typed};
use crate::session::Session;
use crate::value::Argument;
use crate::{ActorId, ActorStatus, ObjectRef, PlacementGroup, Ray, Result, Value, cluster};

/// An actor of any type. Each generated `NameHandle` dereferences to one.
///
/// An actor ends once its creator has dropped every handle and ref to it, and its calls have run.
/// One that has a name, or whose handle was passed to remote code, lives until it is
/// [killed](Self::kill) or its creator ends.
#[derive(Clone)]
pub struct ActorHandle {
    actor: Arc<Actor>,
    preference: &'static str,
}

struct Actor {
    session: Arc<Session>,
    id: ActorId,
    /// Ray can't count handles in other processes, so only an unshared actor ends with its handle.
    ends_with_handle: AtomicBool,
    _needs: Needs,
}

/// What must last as long as an actor, which Ray may construct again.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) _arguments: Vec<Arc<Object>>,
    pub(crate) _group: Option<PlacementGroup>,
}

/// A typed handle, as [`macro@crate::actor`] generates them, or the untyped one.
pub trait TypedHandle: Clone {
    /// Wraps a handle. Calls fail if the actor is of another type.
    fn from_untyped(actor: ActorHandle) -> Self;

    /// The handle without its type.
    fn untyped(&self) -> &ActorHandle;
}

impl TypedHandle for ActorHandle {
    fn from_untyped(actor: ActorHandle) -> Self {
        actor
    }

    fn untyped(&self) -> &ActorHandle {
        self
    }
}

impl ActorHandle {
    pub(crate) fn new(
        session: &Arc<Session>,
        id: ActorId,
        ends_with_handle: bool,
        needs: Needs,
    ) -> Self {
        let (session, ends_with_handle) = (Arc::clone(session), ends_with_handle.into());
        Self {
            actor: Arc::new(Actor { session, id, ends_with_handle, _needs: needs }),
            preference: "",
        }
    }

    /// The actor's id.
    pub fn id(&self) -> ActorId {
        self.actor.id
    }

    /// Resolves once `new` and this caller's earlier calls have run, or fails as `new` did.
    pub fn ready(&self) -> ObjectRef<()> {
        nothing::remote().run_in(self)
    }

    /// What the cluster knows of the actor.
    pub fn status(&self) -> Result<ActorStatus> {
        cluster::actor_status(&self.actor.session.native, &self.actor.id)
    }

    /// Ends the actor for good. Its pending calls fail.
    pub fn kill(&self) -> Result<()> {
        self.actor.session.native.kill_actor(&self.actor.id, false)
    }

    /// Ends the actor's process as a crash would, so that it restarts if it may.
    pub fn crash(&self) -> Result<()> {
        self.actor.session.native.kill_actor(&self.actor.id, true)
    }

    pub(crate) fn call<T: Value>(&self, call: Call) -> ObjectRef<T> {
        let Actor { session, id, .. } = &*self.actor;
        let route = T::route(self);
        let ticket = route.as_ref().map(|route| route.ticket()).unwrap_or_default();
        let name = call.callee.function.clone();
        let result = call.start(session, Target::Actor(id), Some(self), &ticket);
        typed(result.map(|reference| Object::new(reference, &name, Some(*id), route)))
    }
}

#[crate::remote]
fn nothing() {}

impl Ray {
    /// The actor of this name in the job's namespace.
    pub fn named_actor<H: TypedHandle>(&self, name: &str) -> Result<Option<H>> {
        let session = self.session();
        let id = session.native.find_actor(name)?;
        Ok(id.map(|id| H::from_untyped(ActorHandle::new(session, id, false, Needs::default()))))
    }
}

/// Calls the method that is registered under `name`.
pub fn method<T: Value>(actor: &ActorHandle, name: &str, arguments: Vec<Argument>) -> ObjectRef<T> {
    actor.call(Call::rust(name, arguments))
}

/// A handle whose results take the route of this name.
pub fn with_preference(actor: &ActorHandle, preference: &'static str) -> ActorHandle {
    ActorHandle { preference, ..actor.clone() }
}

/// What [`with_preference`] set, or nothing.
pub fn preference(actor: &ActorHandle) -> &'static str {
    actor.preference
}

impl Drop for Actor {
    fn drop(&mut self) {
        if *self.ends_with_handle.get_mut() {
            self.session.native.release(&self.id.lifeline());
        }
    }
}

impl Serialize for ActorHandle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Actor { session, id, ends_with_handle, .. } = &*self.actor;
        ends_with_handle.store(false, Ordering::Relaxed);
        serializer.serialize_bytes(&session.native.export_actor(id).map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for ActorHandle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let exported = ByteBuf::deserialize(deserializer)?;
        let ray =
            Ray::current().ok_or_else(|| de::Error::custom("an actor handle needs a `Ray`"))?;
        cluster::check_exported_handle(&exported).map_err(de::Error::custom)?;
        let id = ray.session().native.import_actor(&exported).map_err(de::Error::custom)?;
        Ok(Self::new(ray.session(), id, false, Needs::default()))
    }
}

impl fmt::Debug for ActorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ActorHandle({})", self.actor.id)
    }
}
