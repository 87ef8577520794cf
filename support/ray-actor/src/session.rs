//! The connection to a cluster.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::connect::{self, LocalCluster};
use crate::launch::Launch;
use crate::native::Native;
use crate::reactor::Reactor;
use crate::{Config, Node, Result};

/// A process has at most one connection. This is `Some` until it has finished closing.
static CURRENT: Mutex<Option<Weak<Connection>>> = Mutex::new(None);
static CLOSED: Condvar = Condvar::new();

/// The connection to a Ray cluster. Clones share it, and any thread may use one.
///
/// When the last clone is dropped, the job ends with its actors, and so does a private cluster.
/// They also end if the process dies.
#[derive(Clone, Debug)]
pub struct Ray(Arc<Connection>);

#[derive(Debug)]
struct Connection {
    session: Arc<Session>,
    cluster: Option<LocalCluster>,
}

/// What refs and handles need. They may outlive the connection, and then fail.
#[derive(Debug)]
pub(crate) struct Session {
    pub(crate) native: Native,
    pub(crate) launch: Launch,
    pub(crate) address: String,
    pub(crate) node_address: String,
    pub(crate) is_worker: bool,
    pub(crate) reactor: Reactor,
    pub(crate) known_nodes: Mutex<Vec<Node>>,
    /// The bytes that this process has put and still holds.
    pub(crate) stored_bytes: AtomicUsize,
}

impl Session {
    pub(crate) fn new(
        native: Native,
        launch: Launch,
        address: String,
        node_address: String,
    ) -> Arc<Self> {
        let (reactor, known_nodes, stored_bytes) = Default::default();
        let is_worker = crate::worker::is_worker();
        Arc::new(Self {
            native,
            launch,
            address,
            node_address,
            is_worker,
            reactor,
            known_nodes,
            stored_bytes,
        })
    }
}

impl Config {
    /// Connects, or starts a private cluster on loopback with its own ports and token.
    ///
    /// In an actor, or while another [`Ray`] is alive, this gives that connection instead and the
    /// settings have no effect. So tests that run at once share one cluster.
    pub fn init(&self) -> Result<Ray> {
        let mut current = CURRENT.lock();
        while let Some(connection) = &*current {
            match connection.upgrade() {
                Some(connection) => return Ok(Ray(connection)),
                None => CLOSED.wait(&mut current),
            }
        }
        // SAFETY: there is no connection, and the lock keeps it so.
        let (session, cluster) = unsafe { connect::as_driver(self) }?;
        Ok(Ray::publish(current, Connection { session, cluster }))
    }
}

impl Ray {
    /// [`Config::init`] with the defaults.
    pub fn init() -> Result<Self> {
        Config::new().init()
    }

    /// This process's connection, which an actor or a remote function always has.
    pub fn current() -> Option<Self> {
        CURRENT.lock().as_ref()?.upgrade().map(Self)
    }

    /// The head's `host:port`.
    pub fn address(&self) -> &str {
        &self.session().address
    }

    /// The IP address of this process's node.
    pub fn node_address(&self) -> &str {
        &self.session().node_address
    }

    /// Like [`Ray::current`], but does not wait for a connection that is being made.
    pub(crate) fn current_unless_busy() -> Option<Self> {
        CURRENT.try_lock()?.as_ref()?.upgrade().map(Self)
    }

    pub(crate) fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    pub(crate) fn in_worker(session: Arc<Session>) -> Self {
        Self::publish(CURRENT.lock(), Connection { session, cluster: None })
    }

    fn publish(mut current: MutexGuard<Option<Weak<Connection>>>, connection: Connection) -> Self {
        let connection = Arc::new(connection);
        *current = Some(Arc::downgrade(&connection));
        Self(connection)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.session.native.close();
        self.cluster = None;
        *CURRENT.lock() = None;
        CLOSED.notify_all();
    }
}
