//! Which nodes have a datasystem worker, and for how long. Rust's actors and Python's both follow
//! this, and add only the calls to Ray.
//!
//! The *head* stays on one node. Another node gets a *joiner* when a process there asks for one.
//! Any actor makes its node look busy to an autoscaler, so a joiner retires once its worker has no
//! client and no object.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use sdk_loader::variable;
use yr_transport::{StoreStats, Worker, WorkerOptions};

use crate::{Error, Result};

/// Whoever was given the address has this long to connect, before the worker counts as unused.
const CONNECT_TIME: Duration = Duration::from_secs(30);

/// One node's part in a job's store. Rust programs use [`Store`](super::Store) instead: this is for
/// running the store in another language's actors, as the Python package does.
#[derive(Debug)]
pub struct NodeWorker {
    /// `None` once it has retired or was stopped.
    worker: Option<Worker>,
    node: String,
    may_retire: bool,
    address_given: Instant,
    /// In the head: the addresses of the nodes where a process waits for a worker.
    wanted: BTreeSet<String>,
    /// In the head: the ids of the nodes that have had a joiner.
    seen: BTreeSet<String>,
}

impl NodeWorker {
    /// [`WorkerOptions::from_env`], with free ports where no variable gives one.
    pub fn options_from_env() -> Result<WorkerOptions> {
        let mut options = WorkerOptions::from_env()?;
        if variable("YR_DS_WORKER_PORT").is_none() {
            options = options.port(0);
        }
        if variable("YR_DS_METASTORE_PORT").is_none() {
            options = options.metastore_port(0);
        }
        Ok(options)
    }

    /// Starts the worker of this node, whose address is `node`. It joins `metastore`, if one is
    /// given. The node's own `YR_DS_WORKER_ARGS` override the options.
    pub fn start(
        mut options: WorkerOptions,
        node: &str,
        metastore: Option<SocketAddr>,
    ) -> Result<Self> {
        let host = node.parse().map_err(|_| {
            Error::invalid("the node's address is no IP address. Start it with --node-ip-address")
        })?;
        // With etcd, any worker may come to keep the index, so none can go. At a fixed port,
        // programs outside the job may count on it, unless the node itself may be removed.
        let has_free_port = options == options.clone().port(0);
        let is_autoscaled = variable("RAY_NODE_TYPE_NAME").is_some();
        let may_retire = metastore.is_some() && (has_free_port || is_autoscaled);

        if let Some(metastore) = metastore {
            options = options.join(metastore);
        }
        let own = variable("YR_DS_WORKER_ARGS").unwrap_or_default();
        let worker = options.host(host).arguments(own.split_whitespace()).start();
        let no_store = |error| Error::from(error).so(format!("node {node} has no store"));
        Ok(Self {
            worker: Some(worker.map_err(no_store)?),
            node: node.to_owned(),
            may_retire,
            address_given: Instant::now(),
            wanted: BTreeSet::new(),
            seen: BTreeSet::new(),
        })
    }

    /// Where clients connect, unless it has retired. It then stays for long enough that they can.
    pub fn address(&mut self) -> Option<SocketAddr> {
        self.address_given = Instant::now();
        self.worker.as_ref().map(Worker::address)
    }

    /// What other workers join. There is none with etcd.
    pub fn metastore(&self) -> Option<SocketAddr> {
        self.worker.as_ref()?.metastore()
    }

    /// Its node's address, and how full its store is.
    pub fn stats(&self) -> Option<(String, StoreStats)> {
        Some((self.node.clone(), self.worker.as_ref()?.store_stats()?))
    }

    /// In the head: gives its own address to a process whose `node` gets no other worker. Otherwise
    /// that node's joiner becomes [due](Self::due).
    pub fn ask(&mut self, node: String, can_have_joiner: bool) -> Option<SocketAddr> {
        if node == self.node || !can_have_joiner {
            return self.address();
        }
        self.wanted.insert(node);
        None
    }

    /// In the head: the addresses of the nodes on which to start a joiner now.
    ///
    /// `bare` has the ids of those that have none, by their addresses. With `ahead`, a node gets
    /// its first joiner before any process asks.
    pub fn due(&mut self, mut bare: BTreeMap<String, String>, ahead: bool) -> Vec<String> {
        let (wanted, has_etcd) = (mem::take(&mut self.wanted), self.metastore().is_none());
        bare.retain(|address, id| {
            let is_early = ahead && (has_etcd || !self.seen.contains(id));
            *address != self.node && (is_early || wanted.contains(address))
        });
        self.seen.extend(bare.values().cloned());
        bare.into_keys().collect()
    }

    /// Stops a worker that has no client and no object. Says whether the worker is now gone.
    pub fn retire_if_unused(&mut self) -> bool {
        let is_due = self.may_retire && self.address_given.elapsed() > CONNECT_TIME;
        self.worker.take_if(|worker| is_due && worker.is_unused());
        self.worker.is_none()
    }

    /// Stops the worker, and waits until its ports are free.
    pub fn stop(&mut self) {
        self.worker = None;
    }
}
