//! A trainer or a worker of a timed sync, in a process of its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ray_ascend::tensor::DeviceIndex;
use ray_ascend::weights::{
    Layout, PublishOptions, Publisher, PullOptions, Puller, ReceiveOptions, Route, SendOptions,
};
use ray_ascend::yr::Client;
use ray_ascend::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::model::{Model, Rank, flip};
use crate::bench::memory::Gauge;
use crate::children;

/// The name of the weights, and of the job. The store is the benchmark's alone.
const NAME: &str = "bench";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Role {
    pub(super) model: PathBuf,
    pub(super) store: SocketAddr,
    pub(super) rank: Rank,
    pub(super) workers: usize,
    /// Its place among the processes, if they use NPUs.
    pub(super) npu: Option<u32>,
    pub(super) is_on_npu: bool,
    pub(super) is_by_hccl: bool,
    /// The share of the elements that each step changes, if they travel as deltas.
    pub(super) changed: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Order {
    /// Gives the bytes that it holds.
    Load(Role),
    /// Goes from the step before to this one. Step 0 has the files' values.
    Train(u32),
    /// Sends, receives, publishes or pulls this step's version.
    Sync(u32),
    /// Gives the hash of the tensors with every change up to this step undone.
    HashAsFirst(u32),
    /// Gives the bytes that it has read, and the plans that it has made.
    Totals,
    WatchMemory,
    ExtraMemory,
}

struct Holder {
    role: Role,
    client: Client,
    device: Option<Device>,
    layout: Layout,
    tensors: BTreeMap<String, Tensor>,
    publisher: Publisher,
    puller: Puller,
    memory: Gauge,
}

pub(crate) fn serve() -> Result<()> {
    let mut loaded = None;
    children::serve(|order| {
        if let Order::Load(role) = &order {
            loaded = Some(Holder::new(role.clone())?);
        }
        loaded.as_mut().context("no model is loaded")?.obey(&order)
    })
}

impl Holder {
    fn new(role: Role) -> Result<Self> {
        let open = |place: u32| Device::open(DeviceIndex(place % Device::count()?.max(1)));
        let (model, device) = (Model::open(&role.model)?, role.npu.map(open).transpose()?);
        let layout = model.layout(role.rank)?;
        let place = |tensor: Result<Tensor>| match device.filter(|_| role.is_on_npu) {
            Some(device) => Ok(device.upload(&tensor?)?),
            None => tensor,
        };
        let tensors: Result<Vec<_>> = match role.rank {
            Rank::Trainer { .. } => model.read_rows(&layout).map(place).collect(),
            Rank::Worker { .. } => {
                layout.tensors().iter().map(|one| place(resident_zeros(one.shape()))).collect()
            }
        };
        let names = layout.tensors().iter().map(|tensor| tensor.name().to_owned());
        Ok(Self {
            client: Client::connect(role.store)?,
            tensors: names.zip(tensors?).collect(),
            publisher: Publisher::new(NAME, layout.clone()),
            puller: Puller::new(NAME, layout.clone()),
            memory: Gauge::new()?,
            role,
            device,
            layout,
        })
    }

    fn obey(&mut self, order: &Order) -> Result<Value> {
        Ok(match *order {
            Order::Load(_) => json!(self.tensors.values().map(Tensor::byte_len).sum::<usize>()),
            Order::Train(step) => json!(self.train(step)?),
            Order::Sync(step) => json!(self.sync(step.into())?),
            Order::HashAsFirst(step) => json!(self.hash_as_first(step)?),
            Order::Totals => json!([self.puller.stats().bytes_read, self.puller.stats().plans]),
            Order::WatchMemory => json!(self.memory.watch()),
            Order::ExtraMemory => json!(self.memory.growth()?),
        })
    }

    fn share(&self) -> f64 {
        self.role.changed.unwrap_or(1.0)
    }

    fn train(&mut self, step: u32) -> Result<()> {
        let (share, tensors) = (self.share(), self.tensors.values_mut());
        for (tensor, local) in tensors.zip(self.layout.tensors()).filter(|_| step > 0) {
            let dtype = tensor.dtype();
            let change = |bytes: &mut [u8]| flip(bytes, dtype, local, [step - 1, step], share);
            if tensor.is_cpu() {
                change(tensor.as_bytes_mut()?);
            } else {
                let mut bytes = tensor.to_bytes()?;
                change(&mut bytes);
                tensor.write_bytes(&bytes)?;
            }
        }
        Ok(())
    }

    fn sync(&mut self, version: u64) -> Result<()> {
        let Self { role, client, tensors, publisher, puller, .. } = self;
        let through = self.device.filter(|_| role.is_by_hccl);
        match (role.rank, role.changed) {
            (Rank::Trainer { rank, size }, None) => {
                let mut options = SendOptions::new(rank, size, role.workers).cast(DType::BF16);
                if let Some(device) = through {
                    options = options.through(device).avoid(Route::Ipc);
                }
                publisher.send(client, version, &*tensors, &options.job(NAME))?;
            }
            (Rank::Worker { rank, size }, None) => {
                let mut options = ReceiveOptions::new(rank, size);
                if let Some(device) = through {
                    options = options.through(device);
                }
                puller.receive(client, tensors, &options)?;
            }
            (Rank::Trainer { rank, size }, Some(_)) => {
                let options = PublishOptions::new(rank, size).cast(DType::BF16).deltas(true);
                publisher.publish(client, version, &*tensors, &options.job(NAME))?;
            }
            (Rank::Worker { .. }, Some(_)) => {
                puller.pull(client, tensors, &PullOptions::new().version(version))?;
            }
        }
        Ok(())
    }

    fn hash_as_first(&self, step: u32) -> Result<String> {
        ensure!(self.puller.version() == Some(step.into()), "a worker lacks version {step}");
        let mut hash = Sha256::new();
        for (tensor, local) in self.tensors.values().zip(self.layout.tensors()) {
            let mut bytes = tensor.to_bytes()?;
            flip(&mut bytes, tensor.dtype(), local, [0, step], self.share());
            hash.update(bytes);
        }
        Ok(format!("{:x}", hash.finalize()))
    }
}

/// The kernel gives memory only as it is written, which would count as the sync's.
fn resident_zeros(shape: &[usize]) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(DType::BF16, shape)?;
    tensor.as_bytes_mut()?.fill(0);
    Ok(tensor)
}
