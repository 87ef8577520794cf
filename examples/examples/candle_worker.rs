//! A candle model that follows the Python trainer of `python/train_for_candle.py`.
//!
//! As a program of its own, outside Ray, it prints the newest version and its logits for the tokens
//! that it is given. The trainer also starts it as an actor.

use anyhow::Result;
use candle_core::{Device, Module};
use candle_nn::{Activation, Sequential, VarBuilder};
use ray_ascend::tensor::ForCandle;
use ray_ascend::weights::{Published, PullOptions};
use ray_ascend::yr::Client;
use ray_ascend::{DType, Tensor, actor};

const VOCABULARY: usize = 96;
const WIDTH: usize = 32;

/// The trainer's model, under the same names.
fn model(weights: &VarBuilder) -> Result<Sequential> {
    Ok(candle_nn::seq()
        .add(candle_nn::embedding(VOCABULARY, WIDTH, weights.pp("embed"))?)
        .add(candle_nn::linear(WIDTH, 4 * WIDTH, weights.pp("up"))?)
        .add(Activation::Silu)
        .add(candle_nn::linear(4 * WIDTH, WIDTH, weights.pp("down"))?)
        .add(candle_nn::rms_norm(WIDTH, 1e-5, weights.pp("norm"))?)
        .add(candle_nn::linear_no_bias(WIDTH, VOCABULARY, weights.pp("head"))?))
}

/// The newest version's number, and its logits.
fn logits(store: &Client, tokens: &[u32]) -> Result<(u64, candle_core::Tensor)> {
    let newest = Published::find(store, "policy", &PullOptions::new().cast(DType::F32))?;
    let mut tensors = ForCandle::zeros(newest.tensors())?;
    newest.read(store, tensors.iter_mut())?;
    let weights =
        VarBuilder::from_tensors(tensors.finish()?, candle_core::DType::F32, &Device::Cpu);
    let logits = model(&weights)?.forward(&candle_core::Tensor::new(tokens, &Device::Cpu)?)?;
    Ok((newest.version(), logits))
}

struct Policy;

#[actor]
impl Policy {
    fn new() -> Self {
        Self
    }

    fn logits(&self, tokens: Vec<u32>) -> Result<(u64, Tensor)> {
        let (version, logits) = logits(&ray_ascend::store_client()?, &tokens)?;
        Ok((version, (&logits).try_into()?))
    }
}

fn main() -> Result<()> {
    let tokens =
        std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<_>, _>>()?;
    let (version, logits) = logits(&Client::find()?, &tokens)?;
    println!("[{version}, {:?}]", logits.to_vec2::<f32>()?);
    Ok(())
}
