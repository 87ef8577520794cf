//! A datasystem worker on every node.

mod node;

use std::collections::BTreeMap;
use std::env;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use node::client;
pub(crate) use node::with_client;
use node::{HEAD, StoreNode, StoreNodeHandle, node_name};
use parking_lot::Mutex;
use ray_actor::{ActorState, Ray};
use yr_transport::{Client, WorkerOptions};

use crate::{Error, Result, calls};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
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
    /// They take free ports, unless a variable of [`WorkerOptions::from_env`] is set.
    pub fn start(ray: &Ray) -> Result<Self> {
        let is_ours = |name: &str| name.starts_with("YR_DS_") && name != "YR_DS_TOKEN";
        let is_configured = env::vars_os().any(|(name, _)| name.to_str().is_some_and(is_ours));
        Self::start_with(
            ray,
            &if is_configured { WorkerOptions::from_env()? } else { WorkerOptions::new() },
        )
    }

    /// Like [`Store::start`], with options. Each worker's host is its node's address.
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

struct Workers {
    ray: Ray,
    /// Those of the workers that join the head.
    options: WorkerOptions,
    head: StoreNodeHandle,
    joiners: BTreeMap<String, StoreNodeHandle>,
}

impl Workers {
    fn start(ray: Ray, options: WorkerOptions) -> Result<Self> {
        let here = format!("node:{}", ray.node_address());
        let head = StoreNode::remote(&options).name(HEAD).resource(here, 0.001).spawn(&ray)?;
        let mut workers = Self { ray, options, head, joiners: BTreeMap::new() };
        if let Some(metastore) = workers.head.metastore().get_timeout(START_TIMEOUT)? {
            workers.options = workers.options.clone().join(metastore);
        }
        workers.cover_nodes()?;
        let started = workers.joiners.values().map(StoreNodeHandle::address).collect();
        calls::all(&workers.ray, started, START_TIMEOUT)?;
        Ok(workers)
    }

    /// Gives a worker to each node that is new, or whose worker's actor has died.
    fn cover_nodes(&mut self) -> Result<()> {
        for node in self.ray.nodes()? {
            let state =
                self.joiners.get(&node.address).map(|joiner| joiner.status()).transpose()?;
            let is_bare = state.is_none_or(|status| status.state == ActorState::Dead);
            if is_bare && node.address != self.ray.node_address() {
                let joiner = StoreNode::remote(&self.options).name(node_name(&node.address));
                let joiner = joiner.on_node(&node).spawn(&self.ray)?;
                self.joiners.insert(node.address, joiner);
            }
        }
        Ok(())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let stop = |workers: Vec<&StoreNodeHandle>| {
            let stops: Vec<_> = workers.iter().map(|worker| worker.stop()).collect();
            let _ = self.ray.wait(&stops, stops.len(), STOP_TIMEOUT);
            workers.iter().for_each(|worker| drop(worker.kill()));
        };
        // The others can't end in order without the head.
        stop(self.joiners.values().collect());
        stop(vec![&self.head]);
    }
}
