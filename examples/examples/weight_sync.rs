//! A trainer keeps a worker's weights current, and a late worker catches up.

use anyhow::Result;
use ray_ascend::{DType, Store, Tensor, Transport, WeightSync, Weights, actor};

struct Model {
    weights: Weights,
}

#[actor]
impl Model {
    fn new() -> Result<Self> {
        let bias = ray_ascend::device()?.zeros(DType::F32, &[3])?;
        Ok(Self { weights: Weights::register("policy", [("bias", bias)])? })
    }

    fn train(&mut self, step: u16) -> Result<()> {
        let learnt = Tensor::from_vec(vec![f32::from(step) / 2.0; 3], &[3])?;
        Ok(self.weights.update(step.into(), |tensors| {
            tensors.values_mut().try_for_each(|tensor| tensor.copy_from(&learnt))
        })?)
    }

    fn report(&self) -> Result<String> {
        let weights = self.weights.read();
        Ok(format!("version {:?}: {:?}", weights.version(), weights["bias"].to_vec::<f32>()?))
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    // Halves let three actors fit on two NPUs. HCCL joins only different ones.
    let spawn = |share: f64| Model::remote().resource("NPU", share).spawn(&ray);
    let (trainer, worker) = (spawn(1.0)?, spawn(0.5)?);

    for step in 1..=2 {
        trainer.train(step).get()?;
        WeightSync::new("policy").via(Transport::Hccl).send(&ray, &trainer, [&worker])?;
        println!("worker has {}", worker.report().get()?);
    }

    // The store serves where no quicker route does, as between hosts for CPU tensors.
    let _store = Store::start(&ray)?;
    let late = spawn(0.5)?;
    WeightSync::new("policy").send(&ray, &trainer, [&late])?;
    println!("late worker has {}", late.report().get()?);
    Ok(())
}
