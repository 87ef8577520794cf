//! Times the plan of a large mixture-of-experts model, and of one with a ninth of the layers and a
//! quarter of the ranks. It prints a line of JSON for each.
//!
//! Trainers shard each expert's rows 8 ways and everything else over all ranks. Workers hold whole
//! experts, and are replicas of 8 tensor-parallel ranks for the rest.

use std::time::Instant;

use reshard::{Layout, LocalTensor, Piece, Planner, Replicas, Result};

const EXPERTS: usize = 256;
const EXPERT_SHARDS: usize = 8;
const TENSOR_PARALLEL: usize = 8;
const EXPERT: [usize; 2] = [2048, 7168];
const DENSE: [usize; 2] = [7168, 7168];
const DENSE_IN_LAYER: usize = 8;

fn layout(
    layers: usize,
    experts: impl Iterator<Item = usize> + Clone,
    cut_expert: impl Fn(Piece) -> Piece,
    cut_dense: impl Fn(Piece, usize) -> Piece,
) -> Result<Layout> {
    let mut pieces = Vec::new();
    for layer in 0..layers {
        for (expert, matrix) in
            experts.clone().flat_map(|one| ["gate", "up", "down"].map(|matrix| (one, matrix)))
        {
            pieces.push(cut_expert(Piece::of(
                format!("layers.{layer}.experts.{expert}.{matrix}"),
                EXPERT,
            )));
        }
        let dense =
            |number| cut_dense(Piece::of(format!("layers.{layer}.dense.{number}"), DENSE), number);
        pieces.extend((0..DENSE_IN_LAYER).map(dense));
    }
    let local = |piece: Piece| LocalTensor::new(piece.name(), piece.extent(), [piece.clone()]);
    Layout::from_tensors(pieces.into_iter().map(local).collect::<Result<_>>()?)
}

fn share(piece: Piece, axis: usize, rank: usize, ranks: usize) -> Piece {
    let length = piece.shape()[axis] / ranks;
    piece.narrow(axis, rank * length..(rank + 1) * length)
}

fn time(layers: usize, trainers: usize, workers: usize) -> Result<()> {
    let trainer = |rank: usize| {
        let experts = (rank / EXPERT_SHARDS..EXPERTS).step_by(trainers / EXPERT_SHARDS);
        let rows = |piece| share(piece, 0, rank % EXPERT_SHARDS, EXPERT_SHARDS);
        layout(layers, experts, rows, |piece, _| share(piece, 0, rank, trainers))
    };
    let worker = |rank: usize| {
        let slice =
            |piece, number| share(piece, number % 2, rank % TENSOR_PARALLEL, TENSOR_PARALLEL);
        layout(layers, (rank..EXPERTS).step_by(workers), |piece| piece, slice)
    };
    let sources = (0..trainers).map(trainer).collect::<Result<Vec<_>>>()?;
    let targets = (0..workers).map(worker).collect::<Result<Vec<_>>>()?;

    let (mut seconds, mut copies) = (f64::MAX, 0);
    for _ in 0..3 {
        let start = Instant::now();
        let mut planner = Planner::new(sources.iter().map(Layout::tensors))?;
        let plans =
            targets.iter().map(|one| Ok(planner.plan(one.tensors(), Replicas::Balanced)?.len()));
        copies = plans.sum::<Result<usize>>()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    let tensors = layers * (3 * EXPERTS + DENSE_IN_LAYER);
    let row = serde_json::json!({
        "tensors": tensors, "trainers": trainers, "workers": workers,
        "copies": copies, "seconds": seconds,
    });
    println!("{row}");
    Ok(())
}

fn main() -> Result<()> {
    time(7, 64, 32)?;
    time(65, 256, 128)
}
