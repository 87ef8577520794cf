//! Starts and ends the store's actors, as the [policy](super::policy) says. The head is on the
//! driver's node if that is usable.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ray_actor::{ActorState, Node, ObjectRef, Ray};
use yr_transport::WorkerOptions;

use super::node::{HEAD, START_TIMEOUT, StoreNode, StoreNodeHandle, node_name};
use crate::{Error, Result, calls};

const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Coverage {
    ray: Ray,
    options: WorkerOptions,
    head: NodeActor,
    /// The head's. There is none in etcd mode.
    metastore: Option<SocketAddr>,
    /// By their nodes' addresses.
    joiners: BTreeMap<String, NodeActor>,
}

struct NodeActor {
    actor: StoreNodeHandle,
    /// The answer to the last question whether it has retired. It fails if the worker did not start.
    has_retired: ObjectRef<bool>,
}

impl Coverage {
    pub(super) fn start(ray: Ray, options: WorkerOptions) -> Result<Self> {
        let head = NodeActor::spawn_head(&ray, &options)?;
        let mut coverage = Self { ray, options, head, metastore: None, joiners: BTreeMap::new() };
        coverage.meet_head()?;
        coverage.add_joiners()?;
        let started = coverage.joiners.values().map(|joiner| joiner.has_retired.clone()).collect();
        calls::all(&coverage.ray, started, START_TIMEOUT)?;
        Ok(coverage)
    }

    /// One round: replaces a dead head, forgets joiners that have ended, and starts new ones.
    pub(super) fn update(&mut self) -> Result<()> {
        if self.head.has_ended() {
            self.head = NodeActor::spawn_head(&self.ray, &self.options)?;
            self.meet_head()?;
        }
        self.joiners.retain(|_, joiner| !joiner.has_ended());
        self.add_joiners()
    }

    fn add_joiners(&mut self) -> Result<()> {
        let mut bare = self.ray.usable_nodes()?;
        bare.retain(|node| !self.joiners.contains_key(&node.address));
        let ids = BTreeMap::from_iter(bare.iter().map(|one| (one.address.clone(), one.id.clone())));
        for address in self.head.actor.due(ids).get_timeout(STOP_TIMEOUT)? {
            let Some(node) = bare.iter().find(|node| node.address == address) else { continue };
            let name = node_name(&address);
            let joiner = NodeActor::spawn(&self.ray, &self.options, self.metastore, &name, node)?;
            self.joiners.insert(address, joiner);
        }
        Ok(())
    }

    fn meet_head(&mut self) -> Result<()> {
        self.metastore = self.head.actor.metastore().get_timeout(START_TIMEOUT)?;
        if self.metastore.is_some() {
            // They are of no use without the metastore that they joined.
            self.joiners.values().for_each(|joiner| drop(joiner.actor.kill()));
        }
        Ok(())
    }
}

impl NodeActor {
    fn spawn_head(ray: &Ray, options: &WorkerOptions) -> Result<Self> {
        let nodes = ray.usable_nodes()?;
        let node = nodes.iter().min_by_key(|node| node.address != ray.node_address());
        let none = || Error::Other("no node can run the store. See `ray-ascend doctor`".to_owned());
        Self::spawn(ray, options, None, HEAD, node.ok_or_else(none)?)
    }

    fn spawn(
        ray: &Ray,
        options: &WorkerOptions,
        metastore: Option<SocketAddr>,
        name: &str,
        node: &Node,
    ) -> Result<Self> {
        let actor = StoreNode::remote(options, metastore).name(name).on_node(node).spawn(ray)?;
        Ok(Self { has_retired: actor.retire_if_unused(), actor })
    }

    /// Never waits. It kills an actor whose worker has retired or did not start, which then counts
    /// as ended in a later round, when its name is free again.
    fn has_ended(&mut self) -> bool {
        if self.actor.status().is_ok_and(|status| status.state == ActorState::Dead) {
            return true;
        }
        match self.has_retired.is_ready().then(|| self.has_retired.get()) {
            Some(Ok(false)) => self.has_retired = self.actor.retire_if_unused(),
            Some(_) => drop(self.actor.kill()),
            None => (),
        }
        false
    }
}

impl Drop for Coverage {
    fn drop(&mut self) {
        let stop = |all: Vec<&NodeActor>| {
            let stops: Vec<_> = all.iter().map(|one| one.actor.stop()).collect();
            let _ = self.ray.wait(&stops, stops.len(), STOP_TIMEOUT);
            all.iter().for_each(|one| drop(one.actor.kill()));
        };
        // The others can't end in order without the head.
        stop(self.joiners.values().collect());
        stop(vec![&self.head]);
    }
}
