//! Activations go from one NPU to another, by each of the two transports.

use anyhow::Result;
use ray_ascend::{Group, Store, Tensor, Tensors, Transport, Via, actor};

struct Stage;

#[actor]
impl Stage {
    fn new() -> Self {
        Self
    }

    fn forward(&self, input: Vec<f32>) -> Result<Tensors> {
        let activations =
            ray_ascend::device()?.upload(&Tensor::from_slice(&input, &[input.len()])?)?;
        Ok(Tensors::new([&activations])?)
    }

    fn inspect(&self, activations: Tensors) -> Result<(Vec<f32>, bool)> {
        let first = &activations.as_slice()[0];
        Ok((first.to_vec()?, first.device() == Some(ray_ascend::device()?)))
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let spawn = || Stage::remote().resource("NPU", 1).spawn(&ray);
    let (first, second) = (spawn()?, spawn()?);
    let _store = Store::start(&ray)?;
    let _group = Group::create(&ray, "pipeline", [&first, &second])?;

    for transport in [Transport::Yr, Transport::Hccl] {
        let activations = first.via(transport).forward(vec![1.0, 2.0, 3.0]);
        let (values, is_on_npu) = second.inspect(activations).get()?;
        println!("{transport:?}: {values:?}, on the reader's NPU: {is_on_npu}");
    }
    Ok(())
}
