//! Keeps one worker's actor on each node.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ray_actor::{ActorState, ObjectRef, Ray};
use yr_transport::WorkerOptions;

use super::START_TIMEOUT;
use super::node::{HEAD, StoreNode, StoreNodeHandle, node_name};
use crate::{Result, calls};

const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Workers {
    ray: Ray,
    options: WorkerOptions,
    head: Member,
    /// The head's. There is none in etcd mode.
    metastore: Option<SocketAddr>,
    joiners: BTreeMap<String, Member>,
}

struct Member {
    actor: StoreNodeHandle,
    started: ObjectRef<()>,
}

impl Workers {
    pub(super) fn start(ray: Ray, options: WorkerOptions) -> Result<Self> {
        let head = Member::spawn(&ray, &options, HEAD, ray.node_address())?;
        let mut workers = Self { ray, options, head, metastore: None, joiners: BTreeMap::new() };
        workers.meet_head()?;
        workers.cover_nodes()?;
        let started = workers.joiners.values().map(|joiner| joiner.started.clone()).collect();
        calls::all(&workers.ray, started, START_TIMEOUT)?;
        Ok(workers)
    }

    /// Gives a worker to each node that is new, or has lost its own.
    pub(super) fn cover_nodes(&mut self) -> Result<()> {
        if self.head.is_lost()? {
            self.head = Member::spawn(&self.ray, &self.options, HEAD, self.ray.node_address())?;
            self.meet_head()?;
        }
        let options = self.metastore.into_iter().fold(self.options.clone(), WorkerOptions::join);
        for node in self.ray.nodes()? {
            let is_bare = self.joiners.get(&node.address).map_or(Ok(true), Member::is_lost)?;
            if is_bare && node.address != self.ray.node_address() {
                let name = node_name(&node.address);
                let joiner = Member::spawn(&self.ray, &options, &name, &node.address)?;
                self.joiners.insert(node.address, joiner);
            }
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

impl Member {
    fn spawn(ray: &Ray, options: &WorkerOptions, name: &str, node: &str) -> Result<Self> {
        let actor = StoreNode::remote(options).name(name).resource(format!("node:{node}"), 0.001);
        let actor = actor.spawn(ray)?;
        Ok(Self { started: actor.ready(), actor })
    }

    /// Also ends an actor whose worker did not start, so that it counts as lost next time.
    fn is_lost(&self) -> Result<bool> {
        let is_dead = self.actor.status()?.state == ActorState::Dead;
        if !is_dead && self.started.is_ready() && self.started.get().is_err() {
            self.actor.kill()?;
        }
        Ok(is_dead)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let stop = |members: Vec<&Member>| {
            let stops: Vec<_> = members.iter().map(|member| member.actor.stop()).collect();
            let _ = self.ray.wait(&stops, stops.len(), STOP_TIMEOUT);
            members.iter().for_each(|member| drop(member.actor.kill()));
        };
        // The others can't end in order without the head.
        stop(self.joiners.values().collect());
        stop(vec![&self.head]);
    }
}
