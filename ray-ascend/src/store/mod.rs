//! A datasystem worker on each node that needs one.

mod client;
mod coverage;
mod node;
mod policy;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use client::client;
pub(crate) use client::with_client;
use deadline::Background;
use parking_lot::Mutex;
pub use policy::NodeWorker;
use ray_actor::Ray;
use yr_transport::{Client, StoreStats, WorkerOptions};

use self::coverage::Coverage;
use self::node::{HEAD, START_TIMEOUT, StoreNodeHandle};
use crate::{Error, Result};

const UPDATE_PERIOD: Duration = Duration::from_secs(1);

/// Set if this process has started the job's [`Store`].
static THREAD: Mutex<Weak<Background>> = Mutex::new(Weak::new());

/// The datasystem workers that the YR transport uses: one on every node that can run this program,
/// also on later ones. A worker that has no client and no object retires until it is needed again,
/// so that an autoscaler can remove its node.
///
/// They are removed when the last clone is dropped, or when the job ends. Where
/// `YR_DS_WORKER_HOST` names a worker, that one is used and none is started.
#[derive(Clone, Debug)]
#[must_use = "dropping it removes the workers"]
pub struct Store {
    /// It owns the workers, and removes them as it ends.
    _thread: Option<Arc<Background>>,
}

impl Store {
    /// Starts the workers, unless the job has them already, and waits until they are ready.
    ///
    /// They follow [`WorkerOptions::from_env`], but take free ports where no variable gives one.
    pub fn start(ray: &Ray) -> Result<Self> {
        Self::start_with(ray, &NodeWorker::options_from_env()?)
    }

    /// Like [`Store::start`], with options. Each worker's host is its node's address, and its
    /// node's own `YR_DS_WORKER_ARGS` override the options.
    pub fn start_with(ray: &Ray, options: &WorkerOptions) -> Result<Self> {
        if client::is_external() {
            Client::from_env()?.health_check()?;
            return Ok(Self { _thread: None });
        }
        let mut current = THREAD.lock();
        let thread = match current.upgrade() {
            None if !node::is_running(ray, HEAD)? => Some(Arc::new(follow_nodes(ray, options)?)),
            // Either this process or another of the job has started them.
            thread => thread,
        };
        *current = thread.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(Self { _thread: thread })
    }

    /// How full each node's store is, by the node's address. A node whose worker has retired is
    /// left out. Where `YR_DS_WORKER_HOST` names the worker, or Python started the store, there is
    /// only this node's.
    pub fn stats(&self) -> Result<BTreeMap<String, StoreStats>> {
        let ray =
            Ray::current().ok_or_else(|| Error::invalid("the job has ended. Keep its `Ray`"))?;
        if client::is_external() || node::pythons_head(&ray)?.is_some() {
            return Ok([(ray.node_address().to_owned(), client()?.store_stats()?)].into());
        }
        let nodes = ray.nodes()?.into_iter().map(|node| node::node_name(&node.address));
        let mut all = BTreeMap::new();
        for name in nodes.chain([HEAD.to_owned()]) {
            let Some(node) = ray.named_actor::<StoreNodeHandle>(&name)? else { continue };
            match node.stats().get_timeout(START_TIMEOUT) {
                Err(error) if error.kind() == ray_actor::ErrorKind::ActorDied => (),
                found => all.extend(found?),
            }
        }
        Ok(all)
    }

    /// Removes the workers, if this is the last clone, and waits until they are gone.
    pub fn stop(self) {}
}

fn follow_nodes(ray: &Ray, options: &WorkerOptions) -> Result<Background> {
    let mut coverage = Coverage::start(ray.clone(), options.clone())?;
    let thread = Background::start("store-nodes", move |stop| {
        while !stop.comes_within(UPDATE_PERIOD) {
            // A new node's failure is reported to the actors that need its worker.
            let _ = coverage.update();
        }
    });
    thread.map_err(|error| Error::Other(error.to_string()))
}
