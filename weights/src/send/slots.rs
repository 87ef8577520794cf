//! Cuts what a worker wants of a trainer into slots of one size.
//!
//! Each side has the same boxes in the same order, as they lie in its own tensors. So both work out
//! the same slots, and no table travels with the bytes.

use std::ops::Range;

use ascend_tensor::DType;
use reshard::{Block, Dims, View};
use serde::{Deserialize, Serialize};

use crate::copy::Job;
use crate::packer::Packer;

/// A box of one side's tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Wish {
    /// The tensor's place, and its dtype.
    pub(super) tensor: (usize, DType),
    /// What it travels as, which is the worker's dtype.
    pub(super) dtype: DType,
    pub(super) view: View,
    pub(super) extent: Dims,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) bytes: usize,
    /// The places of the tensors that it concerns. Its jobs count from the first of those.
    pub(super) tensors: Range<usize>,
    pub(super) jobs: Vec<Job>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Direction {
    #[default]
    IntoSlots,
    OutOfSlots,
}

/// One side's boxes, and their slots of the size that was last asked for.
#[derive(Debug, Default)]
pub(super) struct Parcel {
    wishes: Vec<Wish>,
    direction: Direction,
    slot_bytes: usize,
    slots: Vec<Slot>,
}

impl Parcel {
    pub(super) fn new(wishes: Vec<Wish>, direction: Direction) -> Self {
        Self { wishes, direction, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.wishes.is_empty()
    }

    pub(super) fn slots(&mut self, slot_bytes: usize) -> &[Slot] {
        if self.slot_bytes != slot_bytes {
            (self.slots, self.slot_bytes) = (self.cut(slot_bytes), slot_bytes);
        }
        &self.slots
    }

    fn cut(&self, slot_bytes: usize) -> Vec<Slot> {
        let (mut packer, mut slots) = (Packer::new(slot_bytes), Vec::<Slot>::new());
        for Wish { tensor, dtype, view, extent } in &self.wishes {
            for tile in packer.place(extent, *dtype) {
                if tile.buffer == slots.len() {
                    slots.push(Slot { bytes: 0, tensors: tensor.0..tensor.0, jobs: Vec::new() });
                }
                let slot = &mut slots[tile.buffer];
                let to = View::dense(slot.bytes / dtype.size(), &tile.extent);
                let block = Block { extent: tile.extent, from: view.starting_at(&tile.offset), to };
                slot.jobs.push(Job { from: *tensor, to: (0, *dtype), block });
                slot.bytes += tile.bytes;
                slot.tensors = slot.tensors.start.min(tensor.0)..slot.tensors.end.max(tensor.0 + 1);
            }
        }
        for Slot { tensors, jobs, .. } in &mut slots {
            for job in jobs {
                job.from.0 -= tensors.start;
                if let Direction::OutOfSlots = self.direction {
                    *job = Job { from: job.to, to: job.from, block: job.block.clone().reversed() };
                }
            }
        }
        slots
    }
}
