//! The demo's actors.

use std::path::PathBuf;

use anyhow::Result;
use ray_ascend::{Device, ReduceOp, Tensor, Tensors, actor, collective, store_client};

use super::model::{self, Fingerprint, Layout, Model};
use crate::simulation;

pub(super) const GROUP: &str = "demo";
const CHECK_LENGTH: u32 = 8;

pub(super) struct Trainer(Model);

#[actor]
impl Trainer {
    fn new() -> Result<Self> {
        // Connecting takes a moment, which should not count as the put's.
        store_client()?;
        Ok(Self(Model::new()))
    }

    fn load(&mut self, file: Option<PathBuf>) -> Result<usize> {
        self.0 = model::load(file)?;
        Ok(model::byte_len(&self.0))
    }

    fn weights(&self) -> Result<Tensors> {
        Ok(Tensors::new(&self.0)?)
    }
}

pub(super) struct Worker {
    device: Device,
    weights: Model,
}

#[actor]
impl Worker {
    fn new() -> Result<Self> {
        // Each node decides, since a cluster's driver often runs on one without NPUs.
        simulation::unless_there_is_an_npu(simulation::MOST_DEVICES);
        store_client()?;
        Ok(Self { device: ray_ascend::device()?, weights: Model::new() })
    }

    /// The device, and whether it is simulated.
    fn describe(&self) -> (String, bool) {
        let name = format!("NPU {} ({})", self.device.physical_id().0, self.device.chip_name());
        (name, ray_ascend::tensor::is_simulated())
    }

    fn upload(&mut self, weights: Tensors) -> Result<Layout> {
        let uploaded = self.device.upload_all(weights.as_slice())?;
        self.weights = weights.iter().map(|(name, _)| name.to_owned()).zip(uploaded).collect();
        Ok(model::layout(&self.weights))
    }

    fn broadcast(&mut self, layout: Layout) -> Result<()> {
        let group = collective::get(GROUP)?;
        if group.rank() != 0 {
            let empty =
                self.device.empty_all(layout.iter().map(|(_, dtype, shape)| (*dtype, shape)))?;
            self.weights = layout.into_iter().map(|(name, ..)| name).zip(empty).collect();
        }
        Ok(group.broadcast_many(self.weights.values_mut(), 0)?)
    }

    fn check(&self) -> Result<Vec<i32>> {
        let group = collective::get(GROUP)?;
        let own = check_values(u32::try_from(group.rank())? + 1);
        let mut sum = self.device.upload(&Tensor::from_slice(&own, &[own.len()])?)?;
        group.all_reduce(&mut sum, ReduceOp::Sum)?;
        Ok(sum.to_vec()?)
    }

    fn read_back(&self) -> Result<Fingerprint> {
        Fingerprint::of(&self.weights)
    }
}

/// What [`Worker::check`] must give in a group of this size.
pub(super) fn expected_check(workers: u32) -> Vec<i32> {
    check_values((1..=workers).sum())
}

fn check_values(factor: u32) -> Vec<i32> {
    (1..=CHECK_LENGTH).map(|index| (index * factor).cast_signed()).collect()
}
