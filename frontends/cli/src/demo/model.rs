//! The demo's weights, and how they are compared.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use ray_ascend::safetensors::Checkpoint;
use ray_ascend::{DType, Tensor};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(super) type Model = BTreeMap<String, Tensor>;
pub(super) type Layout = Vec<(String, DType, Vec<usize>)>;

/// Equal for two models only if they are.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    pub(super) layout: Layout,
    pub(super) bytes: usize,
    /// Of the tensors' bytes, joined in name order.
    pub(super) sha256: String,
}

impl Fingerprint {
    /// Reads the tensors from whichever device they are on.
    pub(super) fn of(model: &Model) -> Result<Self> {
        let (mut hash, mut buffer) = (Sha256::new(), Vec::new());
        for tensor in model.values() {
            buffer.resize(tensor.byte_len(), 0);
            tensor.read_bytes(&mut buffer)?;
            hash.update(&buffer);
        }
        Ok(Self {
            layout: layout(model),
            bytes: byte_len(model),
            sha256: format!("{:x}", hash.finalize()),
        })
    }

    /// That of what [`load`] gives. A checkpoint is hashed a piece at a time, and never held whole.
    pub(super) fn of_source(file: Option<PathBuf>) -> Result<Self> {
        const PIECE_BYTES: usize = 1 << 20;
        let Some(file) = file else { return Self::of(&generate()?) };
        let checkpoint = Checkpoint::open(file)?;
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; PIECE_BYTES]);
        let (mut layout, mut bytes) = (Layout::new(), 0);
        for (name, dtype, shape) in checkpoint.tensors() {
            let length = dtype.byte_len(shape)?;
            for offset in (0..length).step_by(PIECE_BYTES) {
                let piece = &mut buffer[..PIECE_BYTES.min(length - offset)];
                checkpoint.read_bytes(name, offset, piece)?;
                hash.update(piece);
            }
            layout.push((name.to_owned(), dtype, shape.to_vec()));
            bytes += length;
        }
        Ok(Self { layout, bytes, sha256: format!("{:x}", hash.finalize()) })
    }
}

pub(super) fn layout(model: &Model) -> Layout {
    model
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec()))
        .collect()
}

pub(super) fn byte_len(model: &Model) -> usize {
    model.values().map(Tensor::byte_len).sum()
}

/// A checkpoint is mapped, so the trainer needs no memory of its own for it.
pub(super) fn load(file: Option<PathBuf>) -> Result<Model> {
    let Some(file) = file else { return generate() };
    // SAFETY: the manual asks that nothing writes into the files during the demo. Their bytes are
    // only copied, so such a write could fail the demo, and no more.
    Ok(unsafe { Checkpoint::open(file)?.map() }?)
}

/// The shapes of a small transformer, the same on every call.
fn generate() -> Result<Model> {
    const WIDTH: usize = 512;
    let layer = |index| {
        [
            ("attention", vec![WIDTH, 4 * WIDTH]),
            ("mlp", vec![WIDTH, 8 * WIDTH]),
            ("norm", vec![WIDTH]),
        ]
        .map(|(part, shape)| (format!("layers.{index}.{part}"), shape))
    };
    let shapes = (0..4).flat_map(layer).chain([("embedding".to_owned(), vec![8192, WIDTH])]);
    // A linear congruential generator, whose high bits become weights in -0.5..0.5.
    let mut state = 1u32;
    let mut weight = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 24) as f32 - 0.5
    };
    let fill = |(name, shape): (String, Vec<usize>)| {
        let weights = (0..shape.iter().product()).map(|_: usize| weight()).collect();
        Ok((name, Tensor::from_vec(weights, &shape)?))
    };
    shapes.map(fill).collect()
}
