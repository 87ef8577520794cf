//! The trainers and workers of a timed sync.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ray_ascend::weights::{Layout, Stats};
use ray_ascend::{DType, Tensor, Weights, actor};
use sha2::{Digest, Sha256};

use super::model::{Model, Rank, flip};
use crate::bench::memory::Gauge;
use crate::simulation;

pub(super) const WEIGHTS: &str = "bench";

/// A trainer or a worker.
pub(super) struct Holder {
    weights: Weights,
    layout: Layout,
    is_simulated: bool,
    memory: Gauge,
}

#[actor]
impl Holder {
    pub(super) fn new(path: PathBuf, rank: Rank, has_npu: bool, on_npu: bool) -> Result<Self> {
        if has_npu {
            simulation::unless_there_is_an_npu(simulation::MOST_DEVICES);
        }
        let (model, device) = (Model::open(&path)?, on_npu.then(ray_ascend::device).transpose()?);
        let layout = model.layout(rank)?;
        let place = |tensor: Result<Tensor>| match (tensor?, device) {
            (tensor, Some(device)) => Ok(device.upload(&tensor)?),
            (tensor, None) => Ok(tensor),
        };
        let tensors: Result<Vec<_>> = match rank {
            Rank::Trainer { .. } => model.read_rows(&layout).map(place).collect(),
            Rank::Worker { .. } => {
                layout.tensors().iter().map(|one| place(resident_zeros(one.shape()))).collect()
            }
        };
        let names = layout.tensors().iter().map(|tensor| tensor.name());
        let weights = Weights::register_with(WEIGHTS, layout.clone(), names.zip(tensors?))?;
        let is_simulated = has_npu && ray_ascend::tensor::is_simulated();
        Ok(Self { weights, layout, is_simulated, memory: Gauge::new()? })
    }

    /// Goes from the step before to this one. Step 0 has the files' values.
    pub(super) fn train(&mut self, step: u32, share: f64) -> Result<()> {
        self.weights.update(step.into(), |tensors| {
            for (tensor, local) in
                tensors.values_mut().zip(self.layout.tensors()).filter(|_| step > 0)
            {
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
        })
    }

    /// The hash of the tensors with every change up to `step` undone.
    pub(super) fn hash_as_first(&self, step: u32, share: f64) -> Result<String> {
        let (weights, mut hash) = (self.weights.read(), Sha256::new());
        ensure!(weights.version() == Some(step.into()), "a worker lacks version {step}");
        for (tensor, local) in weights.values().zip(self.layout.tensors()) {
            let mut bytes = tensor.to_bytes()?;
            flip(&mut bytes, tensor.dtype(), local, [0, step], share);
            hash.update(bytes);
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    pub(super) fn byte_len(&self) -> usize {
        self.weights.read().values().map(Tensor::byte_len).sum()
    }

    pub(super) fn stats(&self) -> Stats {
        self.weights.stats()
    }

    pub(super) fn is_simulated(&self) -> bool {
        self.is_simulated
    }

    pub(super) fn watch_memory(&mut self) {
        self.memory.watch();
    }

    pub(super) fn extra_memory(&mut self) -> Result<usize> {
        self.memory.growth()
    }
}

/// The kernel gives memory only as it is written, which would count as the sync's.
fn resident_zeros(shape: &[usize]) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(DType::BF16, shape)?;
    tensor.as_bytes_mut()?.fill(0);
    Ok(tensor)
}
