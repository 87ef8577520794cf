//! A trainer or a worker of a timed sync, in a process of its own.

use std::collections::BTreeMap;
use std::net::SocketAddr;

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
use super::{Arguments, Place, Via};
use crate::bench::memory::Gauge;
use crate::children;

/// The name of the weights, and of the job. The store is the benchmark's alone.
const NAME: &str = "bench";

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// With its place among the processes, and the store's address. Gives the bytes that it holds.
    Load(Arguments, usize, SocketAddr),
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
    arguments: Arguments,
    rank: Rank,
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
        if let Order::Load(arguments, place, store) = &order {
            loaded = Some(Holder::new(arguments.clone(), *place, *store)?);
        }
        loaded.as_mut().context("no model is loaded")?.obey(&order)
    })
}

impl Holder {
    fn new(arguments: Arguments, place: usize, store: SocketAddr) -> Result<Self> {
        let (model, rank) = (Model::open(&arguments.model)?, arguments.rank(place));
        let open = || Device::open(DeviceIndex(place as u32 % Device::count()?.max(1)));
        let (device, layout) =
            (arguments.needs_npus().then(open).transpose()?, model.layout(rank)?);
        let home = device.filter(|_| arguments.device == Place::Npu);
        let to_home = |tensor: Result<Tensor>| match home {
            Some(device) => Ok(device.upload(&tensor?)?),
            None => tensor,
        };
        let tensors: Result<Vec<_>> = match rank {
            Rank::Trainer { .. } => model.read_rows(&layout).map(to_home).collect(),
            Rank::Worker { .. } => {
                layout.tensors().iter().map(|one| to_home(resident_zeros(one.shape()))).collect()
            }
        };
        let names = layout.tensors().iter().map(|tensor| tensor.name().to_owned());
        Ok(Self {
            client: Client::connect(store)?,
            tensors: names.zip(tensors?).collect(),
            publisher: Publisher::new(NAME, layout.clone()),
            puller: Puller::new(NAME, layout.clone()),
            memory: Gauge::new()?,
            arguments,
            rank,
            device,
            layout,
        })
    }

    fn obey(&mut self, order: &Order) -> Result<Value> {
        Ok(match *order {
            Order::Load(..) => json!(self.tensors.values().map(Tensor::byte_len).sum::<usize>()),
            Order::Train(step) => json!(self.train(step)?),
            Order::Sync(step) => json!(self.sync(step.into())?),
            Order::HashAsFirst(step) => json!(self.hash_as_first(step)?),
            Order::Totals => json!([self.puller.stats().bytes_read, self.puller.stats().plans]),
            Order::WatchMemory => json!(self.memory.watch()?),
            Order::ExtraMemory => json!(self.memory.growth()?),
        })
    }

    fn share(&self) -> f64 {
        self.arguments.changed.unwrap_or(1.0)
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
        let Self { arguments, client, tensors, publisher, puller, .. } = self;
        let through = self.device.filter(|_| arguments.via == Via::Hccl);
        match (self.rank, arguments.changed) {
            (Rank::Trainer { rank, size }, None) => {
                let mut options = SendOptions::new(rank, size, arguments.tp.into());
                if let Some(device) = through {
                    options = options.through(device).avoid(Route::Ipc);
                }
                publisher.send(client, version, &*tensors, &options.cast(DType::BF16).job(NAME))?;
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
