//! Where a rank's pieces lie in the chunks of its part.

use std::collections::HashMap;

use ascend_tensor::DType;
use reshard::{Block, LocalTensor, Piece, View};
use serde::{Deserialize, Serialize};

use crate::copy::Job;
use crate::description::Description;
use crate::packer::{Packer, Tile};
use crate::{Result, malformed};

/// Four fill a segment of a packed object, which is what travels between hosts.
const CHUNK_BYTES: usize = (16 << 20) - (32 << 10);

/// A box of elements in row-major order. Each of its pieces is all of it, under another name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) chunk: usize,
    pub(super) byte_offset: u32,
    pub(super) dtype: DType,
    pub(super) pieces: Vec<Piece>,
}

/// How to write a part from the tensors of one description.
#[derive(Debug, Default)]
pub(super) struct Packing {
    /// As it is stored.
    pub(super) index: Vec<u8>,
    pub(super) chunk_bytes: Vec<usize>,
    /// From the tensors to the chunks.
    pub(super) jobs: Vec<Job>,
}

impl Packing {
    /// `stored` has the dtype that each tensor is stored as.
    pub(super) fn new(description: &Description, stored: &[DType]) -> Result<Self> {
        let (mut packing, mut packer) = (Self::default(), Packer::new(CHUNK_BYTES));
        let mut entries = Vec::new();
        for (place, tensor) in description.tensors.iter().enumerate() {
            let (from, dtype) = ((place, description.dtypes[place]), stored[place]);
            for (view, tied) in distinct_boxes(tensor) {
                for tile in packer.place(tied[0].extent(), dtype) {
                    let chunk = tile.buffer;
                    packing.chunk_bytes.resize(chunk + 1, 0);
                    let start = packing.chunk_bytes[chunk];
                    packing.chunk_bytes[chunk] += tile.bytes;

                    let pieces = tied.iter().map(|piece| cut(piece, &tile)).collect();
                    entries.push(Entry { chunk, byte_offset: start as u32, dtype, pieces });
                    let to = View::dense(start / dtype.size(), &tile.extent);
                    let block =
                        Block { from: view.starting_at(&tile.offset), to, extent: tile.extent };
                    packing.jobs.push(Job { from, to: (chunk, dtype), block });
                }
            }
        }
        Ok(Self { index: serde_json::to_vec(&entries).map_err(malformed)?, ..packing })
    }
}

/// The boxes of a tensor that its pieces cover, each with all the pieces that it is.
fn distinct_boxes(tensor: &LocalTensor) -> Vec<(View, Vec<&Piece>)> {
    let (mut boxes, mut places) = (Vec::new(), HashMap::new());
    for piece in tensor.pieces().iter().filter(|piece| !piece.extent().contains(&0)) {
        let view = piece.view(tensor.shape());
        let place = *places.entry((view.clone(), piece.extent())).or_insert(boxes.len());
        if place == boxes.len() {
            boxes.push((view, Vec::new()));
        }
        boxes[place].1.push(piece);
    }
    boxes
}

fn cut(piece: &Piece, tile: &Tile) -> Piece {
    (0..tile.extent.len()).fold(Piece::of(piece.name(), piece.shape()), |cut, axis| {
        let start = piece.offset()[axis] + tile.offset[axis];
        cut.narrow(axis, start..start + tile.extent[axis])
    })
}

impl Entry {
    /// The entry as the planner sees it, which takes its pieces. It fails if they make no sense.
    pub(super) fn take_tensor(&mut self) -> Result<LocalTensor> {
        if !(self.byte_offset as usize).is_multiple_of(self.dtype.size()) {
            return Err(malformed("an entry of an index is not aligned"));
        }
        let extent = self.pieces.first().map(|piece| piece.extent().to_vec()).unwrap_or_default();
        LocalTensor::new("", extent, std::mem::take(&mut self.pieces)).map_err(malformed)
    }
}
