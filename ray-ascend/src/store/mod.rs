//! A datasystem worker on every node.

mod node;
mod workers;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use node::HEAD;
pub use node::client;
pub(crate) use node::with_client;
use parking_lot::Mutex;
use ray_actor::Ray;
use sdk_loader::variable;
use workers::Workers;
use yr_transport::{Client, WorkerOptions};

use crate::{Error, Result};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const NODE_POLL: Duration = Duration::from_secs(2);

/// The datasystem workers that the YR transport uses: one on every node, also on later ones.
///
/// They are removed when the last clone is dropped, or when the job ends. Where
/// `YR_DS_WORKER_HOST` names a worker, that one is used and none is started.
#[derive(Clone, Debug)]
#[must_use = "dropping it removes the workers"]
pub struct Store {
    _manager: Option<Arc<Manager>>,
}

/// The thread that owns the workers. Dropping the sender makes it remove them.
#[derive(Debug)]
struct Manager(Option<(Sender<()>, JoinHandle<()>)>);

impl Store {
    /// Starts the workers, unless the job has them already, and waits until they are ready.
    ///
    /// They follow [`WorkerOptions::from_env`], but take free ports where no variable gives one.
    pub fn start(ray: &Ray) -> Result<Self> {
        let mut options = WorkerOptions::from_env()?;
        if variable("YR_DS_WORKER_PORT").is_none() {
            options = options.port(0);
        }
        if variable("YR_DS_METASTORE_PORT").is_none() {
            options = options.metastore_port(0);
        }
        Self::start_with(ray, &options)
    }

    /// Like [`Store::start`], with options. Each worker's host is its node's address, and its
    /// node's own `YR_DS_WORKER_ARGS` override the options.
    pub fn start_with(ray: &Ray, options: &WorkerOptions) -> Result<Self> {
        static CURRENT: Mutex<Weak<Manager>> = Mutex::new(Weak::new());
        if node::is_external() {
            Client::from_env()?.health_check()?;
            return Ok(Self { _manager: None });
        }
        let mut current = CURRENT.lock();
        let manager = match current.upgrade() {
            None if !node::is_running(ray, HEAD)? => Some(Arc::new(Manager::start(ray, options)?)),
            // Either this process or another of the job has started them.
            manager => manager,
        };
        *current = manager.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(Self { _manager: manager })
    }

    /// Removes the workers, if this is the last clone, and waits until they are gone.
    pub fn stop(self) {}
}

impl Manager {
    fn start(ray: &Ray, options: &WorkerOptions) -> Result<Self> {
        let mut workers = Workers::start(ray.clone(), options.clone())?;
        let (stop, stopped) = mpsc::channel();
        let follow_nodes = move || {
            while stopped.recv_timeout(NODE_POLL) == Err(RecvTimeoutError::Timeout) {
                // A new node's failure is reported to the actors that need its worker.
                let _ = workers.cover_nodes();
            }
        };
        let thread = thread::Builder::new().name("store-nodes".to_owned()).spawn(follow_nodes);
        let thread =
            thread.map_err(|error| Error::Other(format!("cannot start a thread: {error}")))?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
