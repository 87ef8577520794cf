//! The casts, transposes and narrow rows that an NPU does by CANN's operator, a tile at a time.
//!
//! Within a device, a tile goes straight from its source to its target. A source that no operator
//! may read, such as another device's memory, is first copied to a *staging* buffer. Tiles for the
//! CPU are collected in a *batch*, which crosses while the one before it is being put in place.

use std::mem;

use ascend_tensor::bulk::{self, Rows};
use ascend_tensor::cast::{self, Caster, MOST_AXES, MOST_BYTES, Refusal, Strided};
use ascend_tensor::cpu::Kernel;
use ascend_tensor::{DType, Device, Event, Tensor};
use reshard::{Block, View};

use super::{Job, bytes_of, host};
use crate::Result;

/// Tiles of any dtypes may follow each other in a batch.
const TILE_ALIGNMENT: usize = 64;

/// Does the jobs that an operator can do, and gives the others.
pub(super) fn copy<'a>(
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    jobs: Vec<&'a Job>,
) -> Result<Vec<&'a Job>> {
    let (mut jobs, mut others): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
        let (from, target) = (sources[job.from.0].device(), &*targets[job.to.0]);
        let is_near =
            target.is_cpu() || target.device() == from && cast::can_reach(target, job.to.1);
        let is_cast_there = Kernel::new(job.from.1, job.to.1)
            .is_some_and(|kernel| !matches!(kernel, Kernel::FromHalf { .. }));
        from.is_some() && is_near && !job.is_plain() && is_cast_there
    });
    while let Some(device) = jobs.first().and_then(|job| sources[job.from.0].device()) {
        let group: Vec<_>;
        (group, jobs) = jobs.iter().partition(|job| sources[job.from.0].device() == Some(device));
        let mut tiler = match Tiler::new(device, sources, targets, &group) {
            Ok(tiler) => tiler,
            Err(reason) => {
                tracing::debug!(%reason, "casts and transposes go through the host");
                others.extend(group);
                continue;
            }
        };
        let refused = tiler.run(sources, targets, group);
        // Even after an error, nothing may be written once the call has returned.
        let ended = tiler.caster.stream().synchronize();
        others.extend(refused?);
        ended?;
    }
    Ok(others)
}

/// All the memory that the jobs of one device take.
struct Tiler {
    caster: Caster,
    staging: Tensor,
    batches: Batches,
}

impl Tiler {
    fn new(
        device: Device,
        sources: &[&Tensor],
        targets: &[&mut Tensor],
        jobs: &[&Job],
    ) -> ascend_tensor::Result<Self> {
        let caster = Caster::new(device)?;
        let stages = jobs.iter().any(|job| !cast::can_reach(sources[job.from.0], job.from.1));
        let downloads = jobs.iter().any(|job| targets[job.to.0].is_cpu());
        let [staged, batched] =
            [stages, downloads].map(|is_used| [usize::from(is_used) * MOST_BYTES]);
        let empty = |pinned| Batch { pinned, tiles: Vec::new(), bytes: 0, arrival: None };
        let batch = || device.pinned(DType::U8, &batched).map(empty);
        let on_device = device.empty(DType::U8, &batched)?;
        let batches = Batches { on_device, filling: batch()?, crossing: batch()? };
        Ok(Self { caster, staging: device.empty(DType::U8, &staged)?, batches })
    }

    /// Gives the jobs that CANN refused.
    fn run<'a>(
        &mut self,
        sources: &[&Tensor],
        targets: &mut [&mut Tensor],
        jobs: Vec<&'a Job>,
    ) -> Result<Vec<&'a Job>> {
        let mut refused = Vec::new();
        for job in jobs {
            let source = sources[job.from.0];
            for tile in job.tiles(!cast::can_reach(source, job.from.1)) {
                if let Err(reason) = self.queue(source, targets, Job { block: tile, ..*job })? {
                    tracing::debug!(%reason, "a cast or a transpose goes through the host");
                    refused.push(job);
                    break;
                }
            }
        }
        // One turn sends the last batch, and the next puts it in place.
        (0..2).try_for_each(|_| self.batches.turn(&self.caster, targets))?;
        Ok(refused)
    }

    fn queue(
        &mut self,
        source: &Tensor,
        targets: &mut [&mut Tensor],
        mut tile: Job,
    ) -> Result<Result<(), Refusal>> {
        let mut source = source;
        if !cast::can_reach(source, tile.from.1) {
            let (stream, copies) = (self.caster.stream(), tile.staging_copies());
            bulk::queue(stream, &[source], &mut [&mut self.staging], &copies, None)?;
            (source, tile.block.from.start) = (&self.staging, 0);
        }
        let Job { from: (_, read), to: (target, written), block } = tile;
        let from = (source, strided(read, &block.from));
        if !targets[target].is_cpu() {
            let to = (&mut *targets[target], strided(written, &block.to));
            return Ok(self.caster.queue(&block.extent, from, to)?);
        }
        let (batches, bytes) = (&mut self.batches, block.elements() * written.size());
        if batches.filling.bytes + bytes > MOST_BYTES {
            batches.turn(&self.caster, targets)?;
        }
        let place = View::dense(batches.filling.bytes / written.size(), &block.extent);
        let to = (&mut batches.on_device, strided(written, &place));
        let answer = self.caster.queue(&block.extent, from, to)?;
        if answer.is_ok() {
            let block = Block { from: place, ..block };
            batches.filling.tiles.push(Job { from: (0, written), to: (target, written), block });
            batches.filling.bytes += bytes.next_multiple_of(TILE_ALIGNMENT);
        }
        Ok(answer)
    }
}

fn strided(dtype: DType, view: &View) -> Strided<'_> {
    Strided { dtype, start: view.start, strides: &view.strides }
}

impl Job {
    /// Blocks that each suit one call of the operator, and the staging buffer if `is_staged`.
    fn tiles(&self, is_staged: bool) -> impl Iterator<Item = Block> {
        let most = MOST_BYTES / self.from.1.size();
        let most_span = if is_staged { most } else { usize::MAX };
        let parts = self.block.in_writing_order().split(most_span, usize::MAX);
        parts.into_iter().flat_map(move |Block { extent, from, to }| {
            let most = most.min(extent.iter().rev().take(MOST_AXES).product());
            let tile = |(offset, extent): (reshard::Dims, _)| Block {
                extent,
                from: from.starting_at(&offset),
                to: to.starting_at(&offset),
            };
            reshard::tiles(&extent, most, most).map(tile).collect::<Vec<_>>()
        })
    }

    /// What brings a tile's source to the start of the staging buffer, with the same strides.
    fn staging_copies(&self) -> Vec<Rows> {
        let (Block { extent, from, .. }, dtype) = (&self.block, self.from.1);
        let to = View { start: 0, ..from.clone() };
        let block = Block { to, ..self.block.clone() };
        let rows = Job { from: (0, dtype), to: (0, dtype), block };
        let span = bytes_of(from, extent, dtype.size());
        if rows.is_plain() {
            rows.rows()
        } else {
            vec![Rows::one((0, span.start), (0, 0), span.len())]
        }
    }
}

/// The way from the device to CPU tensors.
struct Batches {
    /// Where the operator writes the tiles of `filling`.
    on_device: Tensor,
    filling: Batch,
    crossing: Batch,
}

struct Batch {
    pinned: Tensor,
    /// Each is a copy from `pinned` to its target.
    tiles: Vec<Job>,
    bytes: usize,
    arrival: Option<Event>,
}

impl Batches {
    /// Sends the batch that was filling on its way, and meanwhile puts the one before in place.
    fn turn(&mut self, caster: &Caster, targets: &mut [&mut Tensor]) -> Result<()> {
        let Self { on_device, filling, crossing } = self;
        if filling.bytes > 0 {
            let (pinned, all) = (&mut filling.pinned, [Rows::one((0, 0), (0, 0), filling.bytes)]);
            let arrival = bulk::queue(caster.stream(), &[on_device], &mut [pinned], &all, None)?;
            filling.arrival = Some(arrival);
        }
        crossing.arrival.take().map_or(Ok(()), |arrival| arrival.wait())?;
        for Job { to: (target, dtype), block, .. } in crossing.tiles.drain(..) {
            let (from, to) = (crossing.pinned.as_bytes()?, targets[target].as_bytes_mut()?);
            host::copy(from, to, &block, Kernel::Copy(dtype.size()));
        }
        crossing.bytes = 0;
        mem::swap(filling, crossing);
        Ok(())
    }
}
