//! The datasystem's device plugin inside actors, each of which sees its own NPU as device 0.

use std::fs;
use std::path::Path;

use anyhow::Result;
use ascend_sim_cdylib::{Layout, Toolkit};
use ray_ascend::{DType, Store, Tensor, Tensors, WeightSync, Weights, actor, store_client};
use testkit::{role, test_as, with_npu_files};

use crate::support::value;

/// Large enough for the direct route.
fn bytes(seed: u8) -> Vec<u8> {
    (0..4 << 20).map(|at| (at % 251) as u8 ^ seed).collect()
}

struct Model(Weights);

#[actor]
impl Model {
    fn new(seed: u8) -> Result<Self> {
        let tensor = Tensor::from_bytes(&bytes(seed), DType::U8, &[4 << 20])?;
        let mut weights =
            Weights::register("model", [("w", ray_ascend::device()?.upload(&tensor)?)])?;
        weights.update(seed.into(), |_| anyhow::Ok(()))?;
        Ok(Self(weights))
    }

    fn give(&self) -> Result<Tensors> {
        Ok(Tensors::new([&self.0.read()["w"].duplicate()?])?)
    }

    /// Whether the tensor is that of `seed`, and how many gets have gone by HCCL.
    fn take(&self, tensors: Tensors, seed: u8) -> Result<(bool, u64)> {
        let stats = store_client()?.stats();
        Ok((tensors.as_slice()[0].to_bytes()? == bytes(seed), stats.direct_gets - stats.ipc_gets))
    }

    /// Whether the weights are those of `seed`, and how many of their bytes came by HCCL.
    fn holds(&self, seed: u8) -> Result<(bool, u64)> {
        Ok((self.0.read()["w"].to_bytes()? == bytes(seed), self.0.stats().bytes_by_route.hccl))
    }
}

#[test]
fn tensors_and_weights_go_from_device_to_device() {
    if role().is_none() {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("on-ray-cann");
        let cann = Toolkit::new(Layout::Split).install(folder).unwrap();
        let misuse = tempfile::NamedTempFile::new().unwrap();
        let mut driver =
            test_as("device_route::tensors_and_weights_go_from_device_to_device", "driver");
        driver.envs(cann.variables()).env("RAY_ASCEND_SIM", "2");
        driver.env("RAY_ASCEND_SIM_LOG", misuse.path()).env("RAY_ADDRESS", "local");
        // As with an older CANN. These actors would otherwise use IPC.
        driver.env("RAY_ASCEND_SIM_FAULTS", "aclrtIpcMemGetExportKey=missing");
        let output = with_npu_files(&driver, 2).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
        return assert_eq!(fs::read_to_string(misuse).unwrap(), "");
    }
    let ray = ray_ascend::init().unwrap();
    let _store = Store::start(&ray).unwrap();
    let [a, b] = [1, 2].map(|seed| Model::remote(seed).resource("NPU", 1).spawn(&ray).unwrap());
    assert_eq!(value(b.take(a.give(), 1)), (true, 1));
    assert_eq!(value(a.take(b.give(), 2)), (true, 1));
    WeightSync::new("model").bucket_bytes(2 << 20).send(&ray, &a, [&b]).unwrap();
    assert_eq!(value(b.holds(1)), (true, 4 << 20));
}
