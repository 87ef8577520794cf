//! The connection to a cluster, as users hold it.

use std::sync::Arc;

use crate::connection::Connection;
use crate::error::Result;
use crate::ids::ActorId;
use crate::process::{OpenConnection, PROCESS};
use crate::records::{self, ActorStatus, Node};

/// The connection to a Ray cluster. Clones share it, and any thread may use one.
///
/// When the last clone is dropped, the job ends with its actors, and so does a private cluster.
/// They also end if the process dies.
#[derive(Clone, Debug)]
pub struct Ray(Arc<OpenConnection>);

impl Ray {
    /// This process's connection, which an actor or a remote function always has.
    pub fn current() -> Option<Self> {
        PROCESS.connection.lock().as_ref()?.upgrade().map(Self)
    }

    /// The head's `host:port`.
    pub fn address(&self) -> &str {
        &self.connection().address
    }

    /// The IP address of this process's node.
    pub fn node_address(&self) -> &str {
        &self.connection().node_address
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
        let mut current = PROCESS.connection.lock();
        while let Some(open) = &*current {
            match open.upgrade() {
                Some(open) => return Ok(Self(open)),
                None => PROCESS.connection_closed.wait(&mut current),
            }
        }
        let open = Arc::new(connect()?);
        *current = Some(Arc::downgrade(&open));
        Ok(Self(open))
    }

    /// Like [`Ray::current`], but does not wait for a connection that is being made.
    pub(crate) fn current_unless_busy() -> Option<Self> {
        PROCESS.connection.try_lock()?.as_ref()?.upgrade().map(Self)
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.0.connection
    }
}
