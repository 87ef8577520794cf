//! Where a rank's pieces go in the chunks of its part.

use std::collections::{BTreeMap, HashMap};

use ascend_tensor::DType;
use reshard::{Block, Dims, LocalTensor, Piece, View};

use super::audience::Wish;
use super::cut::{Audience, Cell, Cutter};
use super::index::{self, Entry, Stored};
use crate::Result;
use crate::copy::Job;
use crate::description::Description;
use crate::packer::Packer;

/// A chunk is what travels between hosts. The worker adds a header, and rounds up to a size class.
const CHUNK_BYTES: usize = (16 << 20) - (32 << 10);
/// Each has chunks of its own, and each chunk a key. With more, the wishes are ignored.
const MOST_AUDIENCES: usize = 8192;

/// How to write a part from the tensors of one description.
#[derive(Debug, Default)]
pub(super) struct Packing {
    pub(super) index: Stored,
    pub(super) chunk_bytes: Vec<usize>,
    /// From the tensors to the chunks.
    pub(super) jobs: Vec<Job>,
}

/// A cell of a box of the tensor at `place`. Each of the `tied` pieces is all of that box.
struct Item<'a> {
    place: usize,
    view: View,
    tied: Vec<&'a Piece>,
    offset: Dims,
    extent: Dims,
}

impl Packing {
    /// `stored` has the dtype that each tensor is stored as.
    pub(super) fn new(
        description: &Description,
        stored: &[DType],
        wishes: &[Wish],
    ) -> Result<Self> {
        let (cutter, mut audiences) = (Cutter::new(wishes), BTreeMap::<Audience, Vec<Item>>::new());
        for (place, tensor) in description.tensors.iter().enumerate() {
            for (view, tied) in distinct_boxes(tensor) {
                for Cell { audience, offset, extent } in cutter.cells(&tied) {
                    let (view, tied) = (view.starting_at(&offset), tied.clone());
                    let item = Item { place, view, tied, offset, extent };
                    audiences.entry(audience).or_default().push(item);
                }
            }
        }
        if audiences.len() > MOST_AUDIENCES {
            return Self::new(description, stored, &[]);
        }
        let mut packing = Self::default();
        let sections = audiences
            .into_iter()
            .map(|(audience, items)| (audience, packing.add(&items, &description.dtypes, stored)));
        let index = index::store(Vec::from_iter(sections), wishes)?;
        Ok(Self { index, ..packing })
    }

    /// Packs the items into chunks of their own.
    fn add(&mut self, items: &[Item], held: &[DType], stored: &[DType]) -> Vec<Entry> {
        let (first_chunk, mut packer) = (self.chunk_bytes.len(), Packer::new(CHUNK_BYTES));
        let mut entries = Vec::new();
        for Item { place, view, tied, offset, extent } in items {
            let (from, dtype) = ((*place, held[*place]), stored[*place]);
            // Then all ranks cut a vector alike, whatever lies before it.
            if let [length] = extent[..] {
                packer.make_room(length * dtype.size());
            }
            for tile in packer.place(extent, dtype) {
                let chunk = first_chunk + tile.buffer;
                self.chunk_bytes.resize(chunk + 1, 0);
                let start = self.chunk_bytes[chunk];
                self.chunk_bytes[chunk] += tile.bytes;

                let within = Dims::from_iter(offset.iter().zip(&tile.offset).map(|(a, b)| a + b));
                let pieces = tied.iter().map(|piece| cut(piece, &within, &tile.extent)).collect();
                entries.push(Entry { chunk, byte_offset: start as u32, dtype, pieces });
                let to = View::dense(start / dtype.size(), &tile.extent);
                let block = Block { from: view.starting_at(&tile.offset), to, extent: tile.extent };
                self.jobs.push(Job { from, to: (chunk, dtype), block });
            }
        }
        entries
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

/// Some of a piece, as a box of its checkpoint's tensor with no local place.
pub(super) fn cut(piece: &Piece, offset: &[usize], extent: &[usize]) -> Piece {
    (0..extent.len()).fold(Piece::of(piece.name(), piece.shape()), |cut, axis| {
        let start = piece.offset()[axis] + offset[axis];
        cut.narrow(axis, start..start + extent[axis])
    })
}
