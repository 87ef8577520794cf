//! The actor that runs one node's datasystem worker.

use std::collections::BTreeSet;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ray_actor::{ActorState, PythonActor, Ray, TypedHandle, actor};
use sdk_loader::variable;
use yr_transport::{StoreStats, Worker, WorkerOptions};

use crate::{Error, Result, job};

/// The name of the actor whose worker the others join.
pub(super) const HEAD: &str = "ray-ascend/store/head";
/// The class of that actor where the Python package started the store.
const PYTHONS_HEAD: &str = "PythonStoreHead";
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(180);
/// Whoever was given the address has this long to connect, before the worker counts as unused.
const CONNECT_TIME: Duration = Duration::from_secs(30);

pub(super) fn node_name(address: &str) -> String {
    format!("ray-ascend/store/{address}")
}

pub(super) struct StoreNode {
    worker: Option<Worker>,
    may_retire: bool,
    address_given: Instant,
    /// In the head: the nodes where a process waits for a worker.
    wanted: BTreeSet<String>,
}

#[actor]
impl StoreNode {
    /// The worker joins `metastore`, if one is given.
    pub(super) fn new(options: WorkerOptions, metastore: Option<SocketAddr>) -> Result<Self> {
        let host = job::context()?.ray().node_address().parse();
        let host = host.map_err(|_| {
            Error::invalid("the node's address is no IP address. Start it with --node-ip-address")
        })?;
        // With etcd, any worker may come to keep the index, so none can go. At a fixed
        // port, programs outside the job may count on it, unless the node itself may be removed.
        let has_free_port = options == options.clone().port(0);
        let is_autoscaled = variable("RAY_NODE_TYPE_NAME").is_some();
        let may_retire = metastore.is_some() && (has_free_port || is_autoscaled);

        let options = metastore.into_iter().fold(options.host(host), WorkerOptions::join);
        let own = variable("YR_DS_WORKER_ARGS").unwrap_or_default();
        let worker = Some(
            options
                .arguments(own.split_whitespace())
                .start()
                .map_err(|error| Error::from(error).so(format!("node {host} has no store")))?,
        );
        Ok(Self { worker, may_retire, address_given: Instant::now(), wanted: BTreeSet::new() })
    }

    fn address(&mut self) -> Option<SocketAddr> {
        self.address_given = Instant::now();
        self.worker.as_ref().map(Worker::address)
    }

    /// This and the next are for the Python package, which knows them by name.
    fn address_text(&mut self) -> Option<String> {
        self.address().map(|address| address.to_string())
    }

    /// In the head: gives its own address if `node` gets no other worker. Otherwise one will come.
    fn ask_for_worker(&mut self, node: String) -> Result<Option<String>> {
        let ray = job::context()?.ray().clone();
        if ray.node_address() == node || ray.usable_nodes()?.iter().all(|one| one.address != node) {
            return Ok(self.address_text());
        }
        self.want_worker_on(node);
        Ok(None)
    }

    fn metastore(&self) -> Option<SocketAddr> {
        self.worker.as_ref()?.metastore()
    }

    fn store_stats(&self) -> Option<(String, StoreStats)> {
        let worker = self.worker.as_ref()?;
        Some((worker.address().ip().to_string(), worker.store_stats()?))
    }

    fn want_worker_on(&mut self, node: String) {
        self.wanted.insert(node);
    }

    fn take_wanted(&mut self) -> BTreeSet<String> {
        mem::take(&mut self.wanted)
    }

    /// Stops a worker that has no client and no object. Says whether the worker is now gone.
    fn retire_if_unused(&mut self) -> bool {
        let is_due = self.may_retire && self.address_given.elapsed() > CONNECT_TIME;
        self.worker.take_if(|worker| is_due && worker.is_unused());
        self.worker.is_none()
    }

    fn stop(&mut self) {
        self.worker = None;
    }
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
