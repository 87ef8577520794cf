//! The demo's resharded sync: a small generated Llama, from FSDP2's shards in float32 to vLLM's
//! tensor-parallel layout in bfloat16.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use ray_ascend::ray::{Ray, TypedHandle};
use ray_ascend::tensor::bf16;
use ray_ascend::weights::{Layout, LocalTensor, ModelConfig};
use ray_ascend::{DType, Tensor, WeightSync, Weights, remote};

use super::Stages;
use crate::ask_all;

const NAME: &str = "resharded";
const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024,
    "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 1,
    "vocab_size": 5001, "tie_word_embeddings": true}"#;

/// This actor's weights, and their layout.
static HELD: OnceLock<(Weights, Layout)> = OnceLock::new();

pub(super) fn run(
    ray: &Ray,
    trainers: &[impl TypedHandle],
    workers: &[impl TypedHandle],
    stages: &Stages,
) -> Result<()> {
    let (sources, targets) = (trainers.len(), workers.len());
    stages.say(&format!(
        "Next, {sources} trainers hold a small Llama's rows in float32, and the workers want \
         vLLM's fused slices in bfloat16."
    ));
    ask_all(0..sources, |rank| hold_shards::remote(rank, sources).run_in(&trainers[rank]))?;
    ask_all(0..targets, |rank| hold_slices::remote(rank, targets).run_in(&workers[rank]))?;
    let sync = WeightSync::new(NAME).cast(DType::BF16);
    stages.time("reshard and cast it", || sync.send_from(ray, trainers, workers))?;
    let checked = ask_all(workers, |one| check::remote().run_in(one))?;
    for (rank, (read, held)) in checked.into_iter().enumerate() {
        stages.say(&format!("Worker {rank} read {read} bytes for its {held}, and all are right."));
    }
    Ok(())
}

#[remote]
fn hold_shards(rank: usize, trainers: usize) -> Result<()> {
    let layout = Layout::fsdp2(ModelConfig::from_json(CONFIG)?.checkpoint(), rank, trainers)?;
    let mut weights =
        register(&layout, |local| Ok(Tensor::from_vec(values(local), local.shape())?))?;
    weights.update(1, |_| anyhow::Ok(()))?;
    HELD.get_or_init(|| (weights, layout));
    Ok(())
}

#[remote]
fn hold_slices(rank: usize, workers: usize) -> Result<()> {
    let (layout, device) =
        (ModelConfig::from_json(CONFIG)?.vllm(rank, workers)?, ray_ascend::device()?);
    let weights = register(&layout, |local| Ok(device.zeros(DType::BF16, local.shape())?))?;
    HELD.get_or_init(|| (weights, layout));
    Ok(())
}

fn register(layout: &Layout, make: impl Fn(&LocalTensor) -> Result<Tensor>) -> Result<Weights> {
    let tensors = layout.tensors().iter().map(|local| Ok((local.name(), make(local)?)));
    Ok(Weights::register_with(NAME, layout.clone(), tensors.collect::<Result<BTreeMap<_, _>>>()?)?)
}

/// The bytes that the worker has read, and those that it holds. It fails if one is wrong.
#[remote]
fn check() -> Result<(u64, usize)> {
    let (weights, layout) = HELD.get().context("the worker has restarted")?;
    let tensors = weights.read();
    for local in layout.tensors() {
        let expected = values(local).into_iter().map(bf16::from_f32);
        let is_right = tensors[local.name()].to_vec::<bf16>()?.into_iter().eq(expected);
        ensure!(is_right, "{:?} has other values than the trainers'", local.name());
    }
    Ok((weights.stats().bytes_read, tensors.values().map(Tensor::byte_len).sum()))
}

/// A tensor's elements, each of which follows from its name and place in the checkpoint.
fn values(local: &LocalTensor) -> Vec<f32> {
    let mut values = vec![0.0; local.shape().iter().product()];
    // Backwards, since of two tied pieces the first counts.
    for piece in local.pieces().iter().rev() {
        let name =
            piece.name().bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % 65_521);
        let (start, width) = (piece.view(local.shape()).start, piece.extent().get(1).unwrap_or(&1));
        let (top, left) = (piece.offset()[0], piece.offset().get(1).unwrap_or(&0));
        for at in 0..piece.extent()[0] * width {
            let (row, column) = (top + at / width, left + at % width);
            values[start + at] =
                ((name + row * 7919 + column * 4099) % 65_521) as f32 / 65_521.0 - 0.5;
        }
    }
    values
}
