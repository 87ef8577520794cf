//! The actor that runs one node's datasystem worker.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ray_actor::{ActorState, PythonActor, Ray, TypedHandle, actor};
use yr_transport::{StoreStats, WorkerOptions};

use super::policy::NodeWorker;
use crate::{Result, job};

/// The name of the actor whose worker the others join.
pub(super) const HEAD: &str = "ray-ascend/store/head";
/// The class of that actor where the Python package started the store.
const PYTHONS_HEAD: &str = "PythonStoreHead";
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(180);

pub(super) fn node_name(address: &str) -> String {
    format!("ray-ascend/store/{address}")
}

/// See [`NodeWorker`] for each method.
pub(super) struct StoreNode(NodeWorker);

#[actor]
impl StoreNode {
    pub(super) fn new(options: WorkerOptions, metastore: Option<SocketAddr>) -> Result<Self> {
        NodeWorker::start(options, job::context()?.ray().node_address(), metastore).map(Self)
    }

    fn address(&mut self) -> Option<SocketAddr> {
        self.0.address()
    }

    fn ask(&mut self, node: String, can_have_joiner: bool) -> Option<SocketAddr> {
        self.0.ask(node, can_have_joiner)
    }

    /// This and the next are for the Python package, which knows them by name.
    fn address_text(&mut self) -> Option<String> {
        self.address().map(|address| address.to_string())
    }

    fn ask_for_worker(&mut self, node: String) -> Result<Option<String>> {
        let is_usable = is_usable(job::context()?.ray(), &node)?;
        Ok(self.ask(node, is_usable).map(|address| address.to_string()))
    }

    fn due(&mut self, bare: BTreeMap<String, String>) -> Vec<String> {
        self.0.due(bare, true)
    }

    fn metastore(&self) -> Option<SocketAddr> {
        self.0.metastore()
    }

    fn stats(&self) -> Option<(String, StoreStats)> {
        self.0.stats()
    }

    fn retire_if_unused(&mut self) -> bool {
        self.0.retire_if_unused()
    }

    fn stop(&mut self) {
        self.0.stop();
    }
}

pub(super) fn is_usable(ray: &Ray, node: &str) -> Result<bool> {
    Ok(ray.usable_nodes()?.iter().any(|one| one.address == node))
}

pub(super) fn is_running(ray: &Ray, name: &str) -> Result<bool> {
    let found: Option<StoreNodeHandle> = ray.named_actor(name)?;
    Ok(found
        .map(|node| node.status())
        .transpose()?
        .is_some_and(|status| status.state != ActorState::Dead))
}

/// The head, if the Python package started the store.
pub(super) fn pythons_head(ray: &Ray) -> Result<Option<PythonActor>> {
    let Some(head) = ray.named_actor::<PythonActor>(HEAD)? else { return Ok(None) };
    Ok((head.untyped().status()?.class_name == PYTHONS_HEAD).then_some(head))
}
