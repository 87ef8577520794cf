//! From places in tensors to checked addresses.

use std::ops::Range;

use cann::CopyKind as Kind;

use super::{OPERATION, Rows, Side};
use crate::memory::Place;
use crate::stream::COPY_TASK_BYTES;
use crate::{Device, Error, Result, Submission, Tensor};

/// Copies that lie within the tensors of one submission.
pub(super) struct Plan {
    pub(super) copies: Vec<RawCopy>,
    /// The CPU tensors that the device cannot reach yet.
    pub(super) unpinned: Vec<Unpinned>,
}

#[derive(Clone, Copy)]
pub(super) struct RawCopy {
    pub(super) kind: Kind,
    pub(super) to: *mut u8,
    pub(super) from: *const u8,
    pub(super) to_pitch: usize,
    pub(super) from_pitch: usize,
    pub(super) width: usize,
    pub(super) count: usize,
}

pub(super) struct Unpinned {
    pub(super) addresses: Range<usize>,
    pub(super) allocation: usize,
}

impl Plan {
    /// Gives `work` the tensors that the copies use.
    pub(super) fn new(
        work: &mut Submission,
        device: Device,
        sources: &[&Tensor],
        targets: &mut [&mut Tensor],
        copies: &[Rows],
    ) -> Result<Self> {
        let mut plan = Self { copies: Vec::new(), unpinned: Vec::new() };
        let (mut is_read, mut written) = (vec![false; sources.len()], Vec::new());
        let mut last_allocations = None;
        for rows in copies.iter().filter(|rows| rows.width > 0 && rows.count > 0) {
            let source = rows.within(rows.from, sources.get(rows.from.tensor).copied())?;
            let target = rows.within(rows.to, targets.get(rows.to.tensor).map(|one| &**one))?;
            is_read[rows.from.tensor] = true;
            let [first, last] = [0, rows.count - 1].map(|row| rows.written(target, row));
            written.push((rows.to.tensor, first.start..last.end));
            let copy = RawCopy::new(rows, device, source, target)?;
            // Neighbours by chance are not one range to ACL.
            let allocations = Some((source.allocation_id(), target.allocation_id()));
            match plan.copies.last_mut() {
                Some(last) if allocations == last_allocations && last.runs_into(&copy) => {
                    last.width += copy.width;
                }
                _ => plan.copies.push(copy),
            }
            last_allocations = allocations;
        }

        for (source, _) in sources.iter().zip(is_read).filter(|(_, is_read)| *is_read) {
            work.hold(source, true, false);
            plan.note_if_unpinned(device, source, source.addresses());
        }
        for (place, addresses) in joined(written) {
            targets[place].check_writable()?;
            work.hold_part(targets[place], addresses.clone());
            plan.note_if_unpinned(device, targets[place], addresses);
        }
        // ACL may make a task of each row.
        let tasks =
            plan.copies.iter().map(|copy| copy.count * copy.width.div_ceil(COPY_TASK_BYTES));
        work.add_tasks(tasks.sum(), 0);
        Ok(plan)
    }

    fn note_if_unpinned(&mut self, device: Device, tensor: &Tensor, addresses: Range<usize>) {
        if tensor.is_cpu() && tensor.memory().place != Place::Pinned(device) {
            self.unpinned.push(Unpinned { addresses, allocation: tensor.allocation_id() });
        }
    }
}

/// Makes each tensor's ranges disjoint. Those of neighbouring columns overlap.
fn joined(mut ranges: Vec<(usize, Range<usize>)>) -> Vec<(usize, Range<usize>)> {
    ranges.sort_unstable_by_key(|(place, range)| (*place, range.start));
    ranges.dedup_by(|(place, range), (last_place, last)| {
        let touches = place == last_place && range.start <= last.end;
        if touches {
            last.end = last.end.max(range.end);
        }
        touches
    });
    ranges
}

/// Notes that exactly the bytes which these planned copies write are no longer undefined.
pub(super) fn define(targets: &[&mut Tensor], copies: &[Rows]) {
    for rows in copies.iter().filter(|rows| rows.width > 0 && rows.count > 0) {
        let target = &*targets[rows.to.tensor];
        let usage = &target.memory().usage;
        if usage.is_damaged() {
            (0..rows.count).for_each(|row| usage.overwrite(&rows.written(target, row)));
        }
    }
}

pub(super) fn bytes(copies: &[RawCopy]) -> usize {
    copies.iter().map(|copy| copy.width * copy.count).sum()
}

impl Rows {
    /// The addresses of one row in its `target`.
    fn written(&self, target: &Tensor, row: usize) -> Range<usize> {
        let start = target.address().addr() + self.to.start + row * self.to.pitch;
        start..start + self.width
    }

    /// The tensor, if these rows lie apart and inside it.
    fn within<'a>(&self, side: Side, tensor: Option<&'a Tensor>) -> Result<&'a Tensor> {
        let last_row = side.pitch.saturating_mul(self.count - 1).saturating_add(side.start);
        let end = last_row.saturating_add(self.width);
        let tensor = tensor.filter(|tensor| side.pitch >= self.width && end <= tensor.byte_len());
        tensor
            .ok_or_else(|| Error::invalid(OPERATION, format!("{self:?} do not fit their tensors")))
    }
}

impl RawCopy {
    fn new(rows: &Rows, device: Device, source: &Tensor, target: &Tensor) -> Result<Self> {
        let kind = match [source.device(), target.device()] {
            [Some(from), Some(to)] if [from, to] == [device; 2] => {
                Kind::ACL_MEMCPY_DEVICE_TO_DEVICE
            }
            [Some(from), None] if from == device => Kind::ACL_MEMCPY_DEVICE_TO_HOST,
            [None, Some(to)] if to == device => Kind::ACL_MEMCPY_HOST_TO_DEVICE,
            _ => {
                let problem = format!("{device} cannot copy from {source:?} to {target:?}");
                return Err(Error::invalid(OPERATION, problem));
            }
        };
        let Rows { from, to, width, count } = *rows;
        let is_dense = from.pitch == width && to.pitch == width;
        Ok(Self {
            kind,
            to: target.address().wrapping_add(to.start),
            from: source.address().wrapping_add(from.start),
            to_pitch: to.pitch,
            from_pitch: from.pitch,
            width: if is_dense { width * count } else { width },
            count: if is_dense { 1 } else { count },
        })
    }

    fn runs_into(&self, next: &Self) -> bool {
        (self.count, next.count) == (1, 1)
            && self.to.wrapping_add(self.width) == next.to
            && self.from.wrapping_add(self.width) == next.from
    }

    /// At most `count` of its rows, from row `first` on.
    pub(super) fn rows(&self, first: usize, count: usize) -> Self {
        Self {
            to: self.to.wrapping_add(first * self.to_pitch),
            from: self.from.wrapping_add(first * self.from_pitch),
            count: count.min(self.count - first),
            ..*self
        }
    }
}
