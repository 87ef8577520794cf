//! A gang of actors for data-parallel training, set up as Ray Train sets up its workers.

use std::net::{IpAddr, TcpListener};
use std::ops::Deref;
use std::sync::OnceLock;
use std::time::Duration;

use ray_actor::{PlacementGroup, Ray, Remote, Strategy, TypedHandle, remote};
use serde::{Deserialize, Serialize};

use crate::accelerators::Accelerator;
use crate::collective::{self, Communicator, Group, GroupOptions};
use crate::{Error, Result, calls, job};

const GROUP: &str = "train";

static CONTEXT: OnceLock<TrainContext> = OnceLock::new();

/// How many workers to start, and with what.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scaling {
    workers: usize,
    accelerator: Accelerator,
    strategy: Strategy,
    timeout: Duration,
    waits_for_nodes: bool,
    group: GroupOptions,
}

/// Actors that each hold one device. It dereferences to their handles, in rank order.
#[derive(Debug)]
pub struct WorkerGroup<H> {
    // Dropped first, while its members are still there.
    _group: Option<Group>,
    workers: Vec<H>,
}

/// A worker's place in its [`WorkerGroup`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrainContext {
    /// Its number among all workers. Those of one node are adjacent.
    pub rank: usize,
    /// The number of workers.
    pub world_size: usize,
    /// Its number among the workers of its node, in the order of their devices.
    pub local_rank: usize,
    /// The number of workers on its node.
    pub local_world_size: usize,
    /// Its node's number.
    pub node_rank: usize,
}

/// Where a worker landed. The order of these is that of the ranks.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Placement {
    node: String,
    /// The id's length and the id, so that 10 sorts after 9.
    device: (usize, String),
    free_port: u16,
}

impl Scaling {
    /// So many workers, each with one NPU, on as few nodes as possible.
    pub fn new(workers: usize) -> Self {
        Self {
            workers,
            accelerator: Accelerator::Npu,
            strategy: Strategy::Pack,
            timeout: Duration::from_secs(300),
            waits_for_nodes: false,
            group: GroupOptions::new(),
        }
    }

    /// Another kind of device. Such workers get no HCCL group.
    pub fn accelerator(self, accelerator: Accelerator) -> Self {
        Self { accelerator, ..self }
    }

    /// How the workers lie on the nodes.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// The time allowed for finding the devices, and for the workers' `new`: five minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Waits for an autoscaler's nodes, instead of failing when there are too few devices yet.
    pub fn wait_for_nodes(self) -> Self {
        Self { waits_for_nodes: true, ..self }
    }

    /// The settings of the HCCL group.
    pub fn group(self, group: GroupOptions) -> Self {
        Self { group, ..self }
    }
}

impl<H: TypedHandle> WorkerGroup<H> {
    /// Starts the actors that `worker` prepares in a placement group, and joins them by HCCL.
    ///
    /// Their methods, though not their `new`, have a [`TrainContext`]. Their child processes get
    /// `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE`, `NODE_RANK`, `MASTER_ADDR`,
    /// `MASTER_PORT`, `ACCELERATE_TORCH_DEVICE`, and a visible list of the node's workers' devices.
    pub fn start(
        ray: &Ray,
        scaling: &Scaling,
        mut worker: impl FnMut() -> Remote<H>,
    ) -> Result<Self> {
        let Scaling { workers: count, accelerator, strategy, timeout, .. } = *scaling;
        let (resource, is_npu) = (accelerator.resource(), accelerator == Accelerator::Npu);
        let wanted = PlacementGroup::of(vec![[(resource, 1.0)]; count]);
        let wanted = if scaling.waits_for_nodes { wanted.wait_for_nodes() } else { wanted };
        let reserved = wanted.strategy(strategy).timeout(timeout).reserve(ray)?;
        let spawn = |index| worker().resource(resource, 1).bundle(&reserved, index).spawn(ray);
        let workers = (0..count).map(spawn).collect::<Result<Vec<_>, _>>()?;

        let sites = workers.iter().map(|worker| locate::remote(resource).run_in(worker)).collect();
        let mut placed: Vec<_> =
            calls::all(ray, sites, timeout)?.into_iter().zip(workers).collect();
        placed.sort_by(|a, b| a.0.cmp(&b.0));

        let mut told = Vec::new();
        for (node_rank, node) in placed.chunk_by(|a, b| a.0.node == b.0.node).enumerate() {
            let devices = Vec::from_iter(node.iter().map(|(site, _)| &*site.device.1)).join(",");
            for (local_rank, (_, worker)) in node.iter().enumerate() {
                let context = TrainContext {
                    rank: told.len(),
                    world_size: count,
                    local_rank,
                    local_world_size: node.len(),
                    node_rank,
                };
                let variables = context.variables(&placed[0].0, accelerator, &devices);
                told.push(set_context::remote(context, variables).run_in(worker));
            }
        }
        calls::all(ray, told, timeout)?;

        let workers: Vec<_> = placed.into_iter().map(|(_, worker)| worker).collect();
        let group =
            is_npu.then(|| Group::create_with(ray, GROUP, &workers, &scaling.group)).transpose()?;
        Ok(Self { _group: group, workers })
    }
}

impl<H> Deref for WorkerGroup<H> {
    type Target = [H];

    fn deref(&self) -> &[H] {
        &self.workers
    }
}

impl TrainContext {
    /// This worker's context.
    pub fn current() -> Result<&'static Self> {
        CONTEXT.get().ok_or_else(|| {
            Error::invalid(
                "there is no training context here. Ask in a method, not the `new`, of an actor \
                 that a `WorkerGroup` started",
            )
        })
    }

    /// The HCCL group of all the workers, in which this one has [`rank`](Self::rank).
    pub fn communicator(&self) -> Result<Communicator> {
        job::device()?;
        collective::get(GROUP)
    }

    /// For the worker's child processes. `devices` are those of its node's workers.
    fn variables(
        &self,
        master: &Placement,
        kind: Accelerator,
        devices: &str,
    ) -> Vec<(String, String)> {
        let torch_device = if kind == Accelerator::Npu { "npu" } else { "cuda" };
        let variables = [
            ("RANK", self.rank.to_string()),
            ("WORLD_SIZE", self.world_size.to_string()),
            ("LOCAL_RANK", self.local_rank.to_string()),
            ("LOCAL_WORLD_SIZE", self.local_world_size.to_string()),
            ("NODE_RANK", self.node_rank.to_string()),
            ("MASTER_ADDR", master.node.clone()),
            ("MASTER_PORT", master.free_port.to_string()),
            ("ACCELERATE_TORCH_DEVICE", format!("{torch_device}:{}", self.local_rank)),
            (kind.visible_variable(), devices.to_owned()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }
}

#[remote]
fn locate(resource: &str) -> Result<Placement> {
    // CANN must have read this worker's own visible list before that is widened for its children.
    job::assigned_device()?;
    let context = job::context()?;
    let (node, device) =
        (context.ray().node_address().to_owned(), context.accelerator_ids(resource)?.concat());
    let host = node.parse().unwrap_or(IpAddr::from([0; 4]));
    let listener = TcpListener::bind((host, 0)).and_then(|listener| listener.local_addr());
    let free_port = listener
        .map_err(|error| Error::Other(format!("cannot find a free port on {node}: {error}")))?
        .port();
    Ok(Placement { node, device: (device.len(), device), free_port })
}

#[remote]
fn set_context(context: TrainContext, variables: Vec<(String, String)>) {
    variables.iter().for_each(|(name, value)| sdk_loader::set_variable(name, value));
    let _ = CONTEXT.set(context);
}
