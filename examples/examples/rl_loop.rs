//! A small RL service on tokio. Rollout actors play, a trainer learns from their batches, and its
//! weights go back to them. One rollout actor is killed on the way, and recovers.

use std::time::Duration;

use anyhow::Result;
use ray_ascend::ray::ObjectRef;
use ray_ascend::{DType, ErrorKind, Store, Tensor, WeightSync, Weights, actor};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

const TOKENS: usize = 100_000;

/// Its tensors travel together through the store, and Ray carries the rest.
#[derive(Serialize, Deserialize)]
struct Batch {
    policy_version: Option<u64>,
    tokens: Vec<Tensor>,
    rewards: Tensor,
}

fn policy() -> Result<Weights> {
    Ok(Weights::register("policy", [("skill", Tensor::zeros(DType::F32, &[1])?)])?)
}

struct Rollout(Weights);

#[actor]
impl Rollout {
    fn new() -> Result<Self> {
        policy().map(Self)
    }

    fn play(&self, episodes: usize) -> Result<Batch> {
        let policy = self.0.read();
        let skill = policy["skill"].as_slice::<f32>()?[0];
        let episode = |_| Tensor::from_vec(vec![7i64; TOKENS], &[TOKENS]);
        Ok(Batch {
            policy_version: policy.version(),
            tokens: (0..episodes).map(episode).collect::<Result<_, _>>()?,
            rewards: Tensor::from_vec(vec![skill + 1.0; episodes], &[episodes])?,
        })
    }
}

struct Trainer(Weights);

#[actor]
impl Trainer {
    fn new() -> Result<Self> {
        let mut weights = policy()?;
        weights.update(0, |_| anyhow::Ok(()))?;
        Ok(Self(weights))
    }

    /// Makes version `step` from the batches that arrived, and says what they held.
    fn learn(&mut self, step: u64, batches: Vec<ObjectRef<Batch>>) -> Result<String> {
        let (mut tokens, mut rewards) = (0, Vec::new());
        for batch in batches {
            let batch = match batch.get() {
                Err(error) if ErrorKind::from(&error) == ErrorKind::ActorDied => continue,
                batch => batch?,
            };
            anyhow::ensure!(batch.policy_version == Some(step - 1), "a batch is off policy");
            tokens += batch.tokens.iter().map(Tensor::len).sum::<usize>();
            rewards.extend_from_slice(batch.rewards.as_slice::<f32>()?);
        }
        let mean = rewards.iter().sum::<f32>() / rewards.len() as f32;
        let skill = Tensor::from_slice(&[mean], &[1])?;
        self.0
            .update(step, |policy| policy.values_mut().try_for_each(|one| one.copy_from(&skill)))?;
        Ok(format!("{tokens} tokens, mean reward {mean}"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let _store = Store::start(&ray)?;
    let trainer = Trainer::remote().spawn(&ray)?;
    let spawn = || Rollout::remote().max_restarts(3).spawn(&ray);
    let rollouts = [spawn()?, spawn()?];
    let sync = WeightSync::new("policy");

    for step in 1..=3 {
        // One that has crashed is back after this, and the sync gives it the weights again.
        for rollout in &rollouts {
            rollout.ready().await?;
        }
        sync.send_async(&ray, [&trainer], &rollouts).await?;

        if step == 2 {
            rollouts[0].crash()?;
            println!("a rollout actor was killed");
        }
        let batches = rollouts.iter().map(|rollout| rollout.play(4));
        let report = timeout(Duration::from_secs(60), trainer.learn(step, batches)).await??;
        println!("step {step}: {report}");
    }
    Ok(())
}
