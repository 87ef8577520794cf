//! Two workers fit a line, each on half of the samples, and get what one process gets on all.

use anyhow::{Result, ensure};
use ray_ascend::train::{Scaling, TrainContext, WorkerGroup};
use ray_ascend::{ReduceOp, Tensor, actor};

const SAMPLES: usize = 16;

/// Gradient descent on this rank's samples of y = 3x + 1. `sum` adds up the ranks' gradients.
fn fit(rank: usize, ranks: usize, sum: impl Fn([i64; 2]) -> Result<[i64; 2]>) -> Result<[f64; 2]> {
    // Sums of integers don't depend on their order, so every split gives the same bits.
    const SCALE: f64 = 1e9;
    let [mut slope, mut bias] = [0.0; 2];
    for _ in 0..200 {
        let mut gradient = [0; 2];
        for x in (rank..SAMPLES).step_by(ranks).map(|sample| sample as f64 / 8.0 - 1.0) {
            let error = slope * x + bias - (3.0 * x + 1.0);
            gradient[0] += (error * x * SCALE) as i64;
            gradient[1] += (error * SCALE) as i64;
        }
        let [by_slope, by_bias] = sum(gradient)?.map(|total| total as f64 / SCALE / SAMPLES as f64);
        (slope, bias) = (slope - by_slope / 2.0, bias - by_bias / 2.0);
    }
    Ok([slope, bias])
}

struct Trainer;

#[actor]
impl Trainer {
    fn new() -> Self {
        Self
    }

    fn train(&self) -> Result<[f64; 2]> {
        let context = TrainContext::current()?;
        let group = context.communicator()?;
        fit(context.rank, context.world_size, |gradient| {
            let mut gradient = group.device().upload(&Tensor::from_slice(&gradient, &[2])?)?;
            group.all_reduce(&mut gradient, ReduceOp::Sum)?;
            Ok(gradient.to_vec()?[..].try_into()?)
        })
    }
}

fn main() -> Result<()> {
    let ray = ray_ascend::init()?;
    let workers = WorkerGroup::start(&ray, &Scaling::new(2), Trainer::remote)?;
    let results: Vec<_> = workers.iter().map(TrainerHandle::train).collect();

    let alone @ [slope, bias] = fit(0, 1, Ok)?;
    for result in results {
        ensure!(result.get()? == alone, "a worker's result differs from one process's");
    }
    println!("every worker found y = {slope:.3}x + {bias:.3}");
    Ok(())
}
