//! Handles to actors.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_bytes::ByteBuf;

use crate::connection::Connection;
use crate::error::Result;
use crate::ids::ActorId;
use crate::ray::Ray;
use crate::records::{self, ActorStatus};

/// An actor of any type. Each generated `NameHandle` dereferences to one.
///
/// An actor ends once its creator has dropped every handle to it, and every ref to a result of it
/// that may hold tensors, and its calls have run. One that has a name, or whose handle was passed to
/// remote code, lives until it is [killed](Self::kill) or its creator ends.
#[derive(Clone)]
pub struct ActorHandle {
    actor: Arc<Actor>,
    route_options: Option<Arc<dyn Any + Send + Sync>>,
}

struct Actor {
    connection: Arc<Connection>,
    id: ActorId,
    /// Ray can't count handles in other processes, so only an unshared actor ends with its handle.
    ends_with_handle: AtomicBool,
    /// What must last as long as the actor: its placement group, and the arguments for a restart.
    _kept: Box<dyn Any + Send + Sync>,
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
        connection: &Arc<Connection>,
        id: ActorId,
        ends_with_handle: bool,
        kept: impl Any + Send + Sync,
    ) -> Self {
        let (connection, ends_with_handle) = (Arc::clone(connection), ends_with_handle.into());
        let actor = Arc::new(Actor { connection, id, ends_with_handle, _kept: Box::new(kept) });
        Self { actor, route_options: None }
    }

    /// The actor's id.
    pub fn id(&self) -> ActorId {
        self.actor.id
    }

    /// What the cluster knows of the actor.
    pub fn status(&self) -> Result<ActorStatus> {
        records::actor_status(&self.actor.connection.native, &self.actor.id)
    }

    /// Ends the actor for good. Its pending calls fail.
    pub fn kill(&self) -> Result<()> {
        self.actor.connection.native.kill_actor(&self.actor.id, false)
    }

    pub(crate) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.actor))
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.actor.connection
    }
}

/// A handle that does not keep its actor alive.
pub(crate) struct WeakHandle(Weak<Actor>);

impl WeakHandle {
    pub(crate) fn upgrade(&self) -> Option<ActorHandle> {
        Some(ActorHandle { actor: self.0.upgrade()?, route_options: None })
    }
}

impl Ray {
    /// The actor of this name in the job's namespace.
    pub fn named_actor<H: TypedHandle>(&self, name: &str) -> Result<Option<H>> {
        let connection = self.connection();
        let id = connection.native.find_actor(name)?;
        Ok(id.map(|id| H::from_untyped(ActorHandle::new(connection, id, false, ()))))
    }
}

/// A handle that offers `options` to the [`Route`](crate::extension::Route) of each of its results.
pub fn with_route_options(actor: &ActorHandle, options: impl Any + Send + Sync) -> ActorHandle {
    ActorHandle { route_options: Some(Arc::new(options)), ..actor.clone() }
}

/// What [`with_route_options`] set, if that is a `T`.
pub fn route_options<T: Any>(actor: &ActorHandle) -> Option<&T> {
    actor.route_options.as_ref()?.downcast_ref()
}

impl Drop for Actor {
    fn drop(&mut self) {
        if *self.ends_with_handle.get_mut() {
            self.connection.native.release(&self.id.creation_result());
        }
    }
}

impl Serialize for ActorHandle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Actor { connection, id, ends_with_handle, .. } = &*self.actor;
        ends_with_handle.store(false, Ordering::Relaxed);
        serializer.serialize_bytes(&connection.native.export_actor(id).map_err(ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for ActorHandle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let exported = ByteBuf::deserialize(deserializer)?;
        let ray =
            Ray::current().ok_or_else(|| de::Error::custom("an actor handle needs a `Ray`"))?;
        records::check_exported_handle(&exported).map_err(de::Error::custom)?;
        let id = ray.connection().native.import_actor(&exported).map_err(de::Error::custom)?;
        Ok(Self::new(ray.connection(), id, false, ()))
    }
}

impl fmt::Debug for ActorHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ActorHandle({})", self.actor.id)
    }
}
