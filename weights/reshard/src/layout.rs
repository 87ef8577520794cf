use serde::{Deserialize, Serialize};

use crate::piece::is_countable;
use crate::{Dims, Piece, Result, refuse};

/// What one process's tensors hold of a checkpoint.
///
/// Start from a ready one, [`Layout::fsdp2`] or [`ModelConfig::vllm`](crate::ModelConfig::vllm), or
/// [insert](Layout::insert) each tensor's pieces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// In name order.
    tensors: Vec<LocalTensor>,
}

/// A local tensor's name, shape and pieces. What no piece covers is padding, and is left alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct LocalTensor {
    name: String,
    shape: Dims,
    pieces: Vec<Piece>,
}

#[derive(Deserialize)]
struct Unchecked {
    name: String,
    shape: Dims,
    pieces: Vec<Piece>,
}

impl Layout {
    /// A layout with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// What `rank` holds when FSDP2 shards a checkpoint of these names and shapes.
    ///
    /// Each rank has the same number of rows, rounded up, so the last ranks may have fewer or none.
    /// Every rank holds a scalar.
    pub fn fsdp2(
        checkpoint: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[usize]>)>,
        rank: usize,
        world_size: usize,
    ) -> Result<Self> {
        check_rank(rank, world_size)?;
        let shard = |(name, shape): (String, &[usize])| {
            let mut piece = Piece::of(&name, shape);
            if let Some(&rows) = shape.first() {
                let edge = |rank: usize| rows.div_ceil(world_size).saturating_mul(rank).min(rows);
                piece = piece.narrow(0, edge(rank)..edge(rank + 1));
            }
            LocalTensor::new(name, Dims::from_slice(piece.extent()), [piece])
        };
        let shards =
            checkpoint.into_iter().map(|(name, shape)| shard((name.into(), shape.as_ref())));
        Self::from_tensors(shards.collect::<Result<_>>()?)
    }

    /// A layout of these tensors, in any order. For very many, it is quicker than inserting each.
    pub fn from_tensors(mut tensors: Vec<LocalTensor>) -> Result<Self> {
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
            refuse!("the name {:?} is given twice. Give each tensor its own", pair[0].name);
        }
        Ok(Self { tensors })
    }

    /// Says which pieces the local tensor of this name and shape holds, in place of any before.
    ///
    /// Pieces that differ only in their names are tied. A source offers them under each name, and a
    /// target takes the first that any source has. If the sources hold both, but apart, the target
    /// is refused unless it says [`Piece::tied`].
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<()> {
        let tensor = LocalTensor::new(name, shape, pieces)?;
        match self.position(&tensor.name) {
            Ok(index) => self.tensors[index] = tensor,
            Err(index) => self.tensors.insert(index, tensor),
        }
        Ok(())
    }

    /// Takes a tensor out of the layout.
    pub fn remove(&mut self, name: &str) -> Option<LocalTensor> {
        self.position(name).ok().map(|index| self.tensors.remove(index))
    }

    /// The tensor of this name.
    pub fn get(&self, name: &str) -> Option<&LocalTensor> {
        self.position(name).ok().map(|index| &self.tensors[index])
    }

    /// The tensors, in name order.
    pub fn tensors(&self) -> &[LocalTensor] {
        &self.tensors
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name))
    }
}

impl LocalTensor {
    /// Fails unless each piece lies within both its checkpoint's tensor and this one.
    pub fn new(
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> Result<Self> {
        let (name, shape) = (name.into(), Dims::from_slice(shape.as_ref()));
        if !is_countable(&shape) {
            refuse!("{name:?} has the shape {shape:?}, which is larger than any memory. Check it");
        }
        let pieces = Vec::from_iter(pieces);
        pieces.iter().try_for_each(|piece| piece.check(&name, &shape))?;
        Ok(Self { name, shape, pieces })
    }

    /// The name that its process knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its shape, with any padding.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// What it holds.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }
}

impl TryFrom<Unchecked> for LocalTensor {
    type Error = crate::Error;

    fn try_from(Unchecked { name, shape, pieces }: Unchecked) -> Result<Self> {
        Self::new(name, shape, pieces)
    }
}

pub(crate) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank >= ranks {
        refuse!("there is no rank {rank} among {ranks}. Ranks count from 0");
    }
    Ok(())
}
