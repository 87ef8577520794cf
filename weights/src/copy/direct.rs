//! The copies that an NPU makes with no operator: those with no cast, whose rows are contiguous.

use ascend_tensor::bulk::{self, Route, Rows, Side};
use ascend_tensor::{Device, Tensor, ipc};
use reshard::{Block, View};

use super::Job;
use crate::Result;

// A device may take a task for each row. Many rows of a few bytes are better left to an operator.
const NARROW_ROW: usize = 32;
const MANY_ROWS: usize = 4096;

/// Does the jobs that a device can do, and gives the others.
pub(super) fn copy<'a>(
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    jobs: &'a [Job],
) -> Result<Vec<&'a Job>> {
    // Those within a device go apart, so that they don't depend on host memory being registered.
    let (mut groups, mut others) = (Vec::<((Device, bool), Vec<&Job>)>::new(), Vec::new());
    for job in jobs {
        let key = match (sources[job.from.0].device(), targets[job.to.0].device()) {
            (Some(from), Some(to)) => (from == to).then_some((from, true)),
            _ if ipc::is_imported(sources[job.from.0]) => None,
            (from, to) => from.or(to).map(|device| (device, false)),
        };
        let Some(key) = key.filter(|_| job.is_plain()) else {
            others.push(job);
            continue;
        };
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, group)) => group.push(job),
            None => groups.push((key, vec![job])),
        }
    }
    for ((device, _), group) in groups {
        let copies: Vec<_> = group.iter().flat_map(|job| job.rows()).collect();
        if bulk::copy(device, sources, targets, &copies, None)? == Route::Declined {
            others.extend(group);
        }
    }
    Ok(others)
}

impl Job {
    /// Whether a device can do it by copies alone.
    pub(super) fn is_plain(&self) -> bool {
        let Block { extent, from, .. } = self.block.in_writing_order();
        let has_whole_rows = match from.strides[..] {
            [.., pitch, step] => step == 1 && pitch >= extent[extent.len() - 1],
            _ => from.strides[..] == [1],
        };
        let length = extent[extent.len() - 1];
        let is_too_fine =
            length * self.to.1.size() < NARROW_ROW && self.block.elements() / length > MANY_ROWS;
        self.from.1 == self.to.1 && has_whole_rows && !is_too_fine
    }

    /// A plain job as strided copies, each over its last two axes.
    pub(super) fn rows(&self) -> Vec<Rows> {
        let (mut block, size) = (self.block.in_writing_order(), self.to.1.size());
        let length = block.extent.pop().unwrap_or(1);
        let count = block.extent.last().copied().unwrap_or(1);
        let side = |tensor, view: &View, start: usize| {
            let pitch = view.strides.iter().rev().nth(1).unwrap_or(&length);
            Side { tensor, start: start * size, pitch: pitch * size }
        };
        let rows = block.runs().map(|run| Rows {
            from: side(self.from.0, &block.from, run.from),
            to: side(self.to.0, &block.to, run.to),
            width: length * size,
            count,
        });
        rows.collect()
    }
}
