//! The model on disk, and each side's share of it.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ray_ascend::safetensors::Checkpoint;
use ray_ascend::weights::{Layout, LocalTensor, ModelConfig, Piece};
use ray_ascend::{DType, Tensor};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[derive(Clone, Copy)]
pub(super) enum Rank {
    Trainer { rank: usize, size: usize },
    Worker { rank: usize, size: usize },
}

pub(super) struct Model {
    checkpoint: Checkpoint,
    config: ModelConfig,
}

impl Model {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let file = if path.is_dir() {
            path.join("config.json")
        } else {
            path.with_file_name("config.json")
        };
        let advice = || format!("cannot use {}, which must lie beside the weights", file.display());
        let config = ModelConfig::from_json(&fs::read_to_string(&file).with_context(advice)?);
        Ok(Self { checkpoint, config: config.with_context(advice)? })
    }

    /// A worker holds every tensor of the files, also any that vLLM would drop.
    pub(super) fn layout(&self, rank: Rank) -> Result<Layout> {
        let shapes = self.checkpoint.tensors().map(|(name, _, shape)| (name, shape));
        let mut layout = match rank {
            Rank::Trainer { rank, size } => return Ok(Layout::fsdp2(shapes, rank, size)?),
            Rank::Worker { rank, size } => self.config.vllm(rank, size)?,
        };
        let known: HashSet<_> =
            self.config.checkpoint().into_iter().map(|(name, _)| name).collect();
        for (name, shape) in shapes.filter(|(name, _)| !known.contains(*name)) {
            match layout.get(EMBEDDING).filter(|_| name == HEAD).cloned() {
                Some(like) => {
                    layout.insert(name, like.shape(), [like.pieces()[0].clone().renamed(name)])
                }
                None => layout.insert(name, shape, [Piece::of(name, shape)]),
            }?;
        }
        Ok(layout)
    }

    /// A trainer's rows of each tensor, in the files' dtype.
    pub(super) fn read_rows(&self, layout: &Layout) -> impl Iterator<Item = Result<Tensor>> {
        self.checkpoint.tensors().zip(layout.tensors()).map(|((name, dtype, shape), local)| {
            let first_row = local.pieces()[0].offset().first().unwrap_or(&0);
            let mut rows = Tensor::zeros(dtype, local.shape())?;
            let skipped = first_row * shape.iter().skip(1).product::<usize>() * dtype.size();
            self.checkpoint.read_bytes(name, skipped, rows.as_bytes_mut()?)?;
            Ok(rows)
        })
    }
}

/// Flips the signs of the float32 or bfloat16 elements that change between two steps of training.
///
/// Each element of the checkpoint has a random place on a circle, and each step flips those on the
/// next `share` of it. So both sides can tell which, and a flip survives the cast.
pub(super) fn flip(
    bytes: &mut [u8],
    dtype: DType,
    local: &LocalTensor,
    steps: [u32; 2],
    share: f64,
) {
    let [from, to] = steps.map(|step| (f64::from(step) * share * 2f64.powi(32)) as u64);
    let (whole_turns, arc) = (((to - from) >> 32) % 2 == 1, (to - from) as u32);
    let mut starts = HashSet::new();
    for piece in local.pieces().iter().filter(|piece| !piece.extent().contains(&0)) {
        // In both ready layouts, a piece is whole rows of its local tensor.
        let start = piece.view(local.shape()).start;
        if !starts.insert(start) {
            continue;
        }
        let name = piece.name().bytes().fold(0, |hash, byte| mix(hash ^ u32::from(byte)));
        let [width, all] =
            [piece.extent(), piece.shape()].map(|dims| dims.iter().skip(1).product::<usize>());
        let [top, left] = [0, 1].map(|axis| piece.offset().get(axis).copied().unwrap_or(0));
        let rows = bytes[start * dtype.size()..].chunks_mut(width * dtype.size());
        for (row, bytes) in (top..).zip(rows.take(piece.extent().first().copied().unwrap_or(1))) {
            let first = name.wrapping_add((row * all + left) as u32);
            let is_flipped = |column| {
                (arc > 0 && mix(first.wrapping_add(column)).wrapping_sub(from as u32) < arc)
                    != whole_turns
            };
            match dtype.size() {
                2 => flip_signs::<2>(bytes, is_flipped),
                _ => flip_signs::<4>(bytes, is_flipped),
            }
        }
    }
}

fn flip_signs<const SIZE: usize>(bytes: &mut [u8], is_flipped: impl Fn(u32) -> bool) {
    for (column, element) in bytes.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
        let mut bits = [0; 4];
        bits[..SIZE].copy_from_slice(element);
        // As a whole number, so that the compiler makes vector code.
        let flipped =
            u32::from_le_bytes(bits) ^ u32::from(is_flipped(column as u32)) << (8 * SIZE - 1);
        element.copy_from_slice(&flipped.to_le_bytes()[..SIZE]);
    }
}

fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ bits >> 16).wrapping_mul(0x85EB_CA6B);
    bits = (bits ^ bits >> 13).wrapping_mul(0xC2B2_AE35);
    bits ^ bits >> 16
}
