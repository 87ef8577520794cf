//! The actor, which is a trainer or a worker.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ray_ascend::weights::{
    Layout, PublishOptions, PullOptions, ReceiveOptions, Route, SendOptions,
};
use ray_ascend::{Tensor, Weights, actor, store_client};

use crate::model;

pub(crate) const NAME: &str = "model";

pub(crate) struct Shard {
    weights: Option<Weights>,
    layout: Layout,
    /// What the layout was made from, and whether the tensors are on the NPU.
    share: Option<([usize; 3], bool)>,
}

#[actor]
impl Shard {
    fn new() -> Self {
        Self { weights: None, layout: Layout::new(), share: None }
    }

    /// Keeps the weights that it has, if they are of this share.
    fn hold(&mut self, axis: usize, rank: usize, ranks: usize, on_npu: bool) -> Result<()> {
        let share = Some(([axis, rank, ranks], on_npu));
        if self.share == share {
            return Ok(());
        }
        (self.weights, self.layout, self.share) = (None, model::layout(axis, rank, ranks), share);
        let mut tensors = Vec::new();
        for local in self.layout.tensors() {
            let zeros = Tensor::zeros(model::DTYPE, local.shape())?;
            let zeros = if on_npu { ray_ascend::device()?.upload(&zeros)? } else { zeros };
            tensors.push((local.name(), zeros));
        }
        self.weights = Some(Weights::register_with(NAME, self.layout.clone(), tensors)?);
        Ok(())
    }

    fn train(&mut self, version: u64) -> Result<()> {
        self.weights.as_mut().context("no weights")?.update(version, |tensors| {
            for local in self.layout.tensors() {
                let tensor = tensors.get_mut(local.name()).context("no tensor")?;
                tensor.write_bytes(&model::bytes(&local.pieces()[0], version))?;
            }
            Ok(())
        })
    }

    /// The version that it claims. This fails unless every byte is of that version.
    fn checked_version(&self) -> Result<Option<u64>> {
        let Some(weights) = self.weights.as_ref().map(Weights::read) else { return Ok(None) };
        let Some(version) = weights.version() else { return Ok(None) };
        for local in self.layout.tensors() {
            let name = local.name();
            let is_right = weights[name].to_bytes()? == model::bytes(&local.pieces()[0], version);
            ensure!(is_right, "it claims version {version}, but matrix {name} has other bytes");
        }
        Ok(Some(version))
    }

    fn publish(&self, rank: usize, ranks: usize, attempt: u64) -> Result<()> {
        let options = PublishOptions::new(rank, ranks).attempt(attempt).deltas(true);
        Ok(self.weights.as_ref().context("no weights")?.publish(&store_client()?, &options)?)
    }

    /// Takes the newest version that is whole now.
    fn pull(&mut self) -> Result<u64> {
        let options = PullOptions::new().team("alone", 0, 1).wait(Duration::ZERO);
        Ok(self.weights.as_mut().context("no weights")?.pull(&store_client()?, &options)?)
    }

    fn send(&self, rank: usize, ranks: usize, workers: usize, wait: Duration) -> Result<()> {
        let options = SendOptions::new(rank, ranks, workers).wait(wait);
        let options = options.avoid(Route::Ipc).avoid(Route::Hccl).avoid(Route::Ring);
        Ok(self.weights.as_ref().context("no weights")?.send(&store_client()?, &options)?)
    }

    fn receive(&mut self, rank: usize, ranks: usize, wait: Duration) -> Result<u64> {
        let options = ReceiveOptions::new(rank, ranks).wait(wait);
        Ok(self.weights.as_mut().context("no weights")?.receive(&store_client()?, &options)?)
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}
