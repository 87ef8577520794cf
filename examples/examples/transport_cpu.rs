//! A rollout goes from one actor to another through shared memory. It needs no NPU.

use anyhow::{Context, Result};
use ray_ascend::{Store, Tensor, Tensors, actor};

struct Sampler;

#[actor]
impl Sampler {
    fn new() -> Self {
        Self
    }

    fn rollout(&self, steps: usize) -> Result<Tensors> {
        let tokens = Tensor::from_vec((0..).take(steps).collect::<Vec<i64>>(), &[steps])?;
        let rewards = Tensor::from_vec(vec![0.5f32; steps], &[steps])?;
        Ok(Tensors::new([("tokens", &tokens), ("rewards", &rewards)])?)
    }
}

struct Learner {
    reward: f32,
}

#[actor]
impl Learner {
    fn new() -> Self {
        Self { reward: 0.0 }
    }

    fn learn(&mut self, rollout: Tensors) -> Result<f32> {
        let rewards = rollout.get("rewards").context("the rollout has no rewards")?;
        self.reward += rewards.as_slice::<f32>()?.iter().sum::<f32>();
        Ok(self.reward)
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let _store = Store::start(&ray)?;
    let (sampler, learner) = (Sampler::remote().spawn(&ray)?, Learner::remote().spawn(&ray)?);

    // The driver only passes a ref on. The learner reads the sampler's bytes in place.
    let rollout = sampler.rollout(100_000);
    println!("total reward {}", learner.learn(rollout).get()?);
    Ok(())
}
