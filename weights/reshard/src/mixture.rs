//! The layouts of a large mixture of experts, for measuring how plans scale.

use crate::{Layout, LocalTensor, Piece, Result, refuse};

const EXPERTS: usize = 384;
const EXPERT: [usize; 2] = [2048, 7168];
const EXPERT_SHARDS: usize = 8;
const DENSE: [usize; 2] = [7168, 7168];
const DENSE_IN_LAYER: usize = 4;
const TENSOR_PARALLEL: usize = 8;

/// A model whose layers each have 384 experts of three matrices, and four dense matrices. With 61
/// layers it has a trillion parameters.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    /// How many layers.
    pub layers: usize,
}

impl Mixture {
    /// How many tensors its checkpoint has.
    pub fn tensors(self) -> usize {
        self.layers * (3 * EXPERTS + DENSE_IN_LAYER)
    }

    /// Trainers shard each expert's rows 8 ways, and everything else over all ranks.
    pub fn trainer(self, rank: usize, ranks: usize) -> Result<Layout> {
        if ranks == 0 || !ranks.is_multiple_of(EXPERT_SHARDS) {
            refuse!("{ranks} trainers can't shard each expert 8 ways. Give a multiple of 8");
        }
        let experts = (rank / EXPERT_SHARDS..EXPERTS).step_by(ranks / EXPERT_SHARDS);
        let rows = |piece| share(piece, 0, rank % EXPERT_SHARDS, EXPERT_SHARDS);
        self.layout(experts, rows, |piece, _| share(piece, 0, rank, ranks))
    }

    /// Workers hold whole experts, and are replicas of 8 tensor-parallel ranks for the rest.
    pub fn worker(self, rank: usize, ranks: usize) -> Result<Layout> {
        crate::layout::check_rank(rank, ranks)?;
        let slice =
            |piece, number| share(piece, number % 2, rank % TENSOR_PARALLEL, TENSOR_PARALLEL);
        self.layout((rank..EXPERTS).step_by(ranks), |piece| piece, slice)
    }

    fn layout(
        self,
        experts: impl Iterator<Item = usize> + Clone,
        cut_expert: impl Fn(Piece) -> Piece,
        cut_dense: impl Fn(Piece, usize) -> Piece,
    ) -> Result<Layout> {
        let mut pieces = Vec::new();
        for layer in 0..self.layers {
            for expert in experts.clone() {
                let name = |matrix| format!("layers.{layer}.experts.{expert}.{matrix}");
                let matrices = ["gate", "up", "down"].map(|matrix| Piece::of(name(matrix), EXPERT));
                pieces.extend(matrices.map(&cut_expert));
            }
            let dense = |number| Piece::of(format!("layers.{layer}.dense.{number}"), DENSE);
            pieces.extend((0..DENSE_IN_LAYER).map(|number| cut_dense(dense(number), number)));
        }
        let local = |piece: Piece| LocalTensor::new(piece.name(), piece.extent(), [piece.clone()]);
        Layout::from_tensors(pieces.into_iter().map(local).collect::<Result<_>>()?)
    }
}

fn share(piece: Piece, axis: usize, rank: usize, ranks: usize) -> Piece {
    let length = piece.shape()[axis];
    piece.narrow(axis, rank * length / ranks..(rank + 1) * length / ranks)
}
