//! Two actors, each with an NPU, sum a tensor.

use anyhow::Result;
use ray_ascend::{Group, ReduceOp, Tensor, actor, collective};

struct Worker {
    values: Tensor,
}

#[actor]
impl Worker {
    fn new(value: f32) -> Result<Self> {
        let values = ray_ascend::device()?.upload(&Tensor::from_vec(vec![value; 4], &[4])?)?;
        Ok(Self { values })
    }

    fn sum(&mut self) -> Result<Vec<f32>> {
        collective::get("workers")?.all_reduce(&mut self.values, ReduceOp::Sum)?;
        Ok(self.values.to_vec()?)
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let spawn = |value: f32| Worker::remote(value).resource("NPU", 1).spawn(&ray);
    let workers = [spawn(1.0)?, spawn(2.0)?];
    let _group = Group::create(&ray, "workers", &workers)?;

    // Both calls start before either is waited for, since each needs the other.
    for sum in workers.each_ref().map(WorkerHandle::sum) {
        println!("{:?}", sum.get()?);
    }
    Ok(())
}
