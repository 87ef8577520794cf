//! The connection to a cluster, as users hold it.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex};

use crate::connection::Connection;
use crate::error::Result;
use crate::ids::ActorId;
use crate::records::{self, ActorStatus, Node};

/// Ray allows a process one connection. This is `Some` until that has finished closing.
static CURRENT: Mutex<Option<Weak<OpenConnection>>> = Mutex::new(None);
static CLOSED: Condvar = Condvar::new();

/// The connection to a Ray cluster. Clones share it, and any thread may use one.
///
/// When the last clone is dropped, the job ends with its actors, and so does a private cluster.
/// They also end if the process dies.
#[derive(Clone, Debug)]
pub struct Ray(Arc<OpenConnection>);

impl Ray {
    /// This process's connection, which an actor or a remote function always has.
    pub fn current() -> Option<Self> {
        CURRENT.lock().as_ref()?.upgrade().map(Self)
    }

    /// The head's `host:port`.
    pub fn address(&self) -> &str {
        &self.connection().addresses.head
    }

    /// The IP address of this process's node.
    pub fn node_address(&self) -> &str {
        &self.connection().addresses.node
    }

    /// The cluster's live nodes, by address.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        records::nodes(&self.connection().native)
    }

    /// Those of the [nodes](Self::nodes) that can run this program. Its actors, functions and
    /// placement groups use no other. A node that has just joined is inspected first, which takes
    /// a few seconds.
    pub fn usable_nodes(&self) -> Result<Vec<Node>> {
        Ok(self.connection().scheduler.inspector.survey()?.usable.clone())
    }

    /// What the cluster knows of an actor.
    pub fn actor_status(&self, actor: ActorId) -> Result<ActorStatus> {
        records::actor_status(&self.connection().native, &actor)
    }

    /// Gives the process's connection. If it has none, `connect` makes it, and no other thread
    /// connects meanwhile.
    pub(crate) fn current_or(connect: impl FnOnce() -> Result<OpenConnection>) -> Result<Self> {
        let mut current = CURRENT.lock();
        while let Some(open) = &*current {
            match open.upgrade() {
                Some(open) => return Ok(Self(open)),
                None => CLOSED.wait(&mut current),
            }
        }
        let open = Arc::new(connect()?);
        *current = Some(Arc::downgrade(&open));
        Ok(Self(open))
    }

    /// Like [`Ray::current`], but does not wait for a connection that is being made.
    pub(crate) fn current_unless_busy() -> Option<Self> {
        CURRENT.try_lock()?.as_ref()?.upgrade().map(Self)
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.0.connection
    }
}

/// Dropping this closes the connection.
#[derive(Debug)]
pub(crate) struct OpenConnection {
    pub(crate) connection: Arc<Connection>,
    /// The processes that a driver has started for this connection, which end after it.
    pub(crate) helpers: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.connection.native.close();
        self.helpers = None;
        *CURRENT.lock() = None;
        CLOSED.notify_all();
    }
}
