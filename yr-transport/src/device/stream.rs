//! Many small device copies as one piece of a stream's work.

use std::ops::Range;
use std::time::Instant;

use ascend_tensor::bulk::{self, Rows};
use ascend_tensor::{Device, Event, Stream, Tensor};

use crate::Result;

/// Bytes that go between a tensor and a buffer.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) in_tensor: usize,
    pub(super) in_buffer: usize,
    pub(super) length: usize,
}

impl Span {
    /// The part of a tensor that falls inside a buffer. Both ranges count from the object's start.
    pub(super) fn shared_by(place: Range<usize>, window: &Range<usize>) -> Self {
        let start = place.start.max(window.start);
        let length = place.end.min(window.end).saturating_sub(start);
        Self { in_tensor: start - place.start, in_buffer: start - window.start, length }
    }
}

/// A stream for the copies of one put or get.
pub(super) struct CopyStream {
    stream: Stream,
    pub(super) deadline: Option<Instant>,
}

impl CopyStream {
    pub(super) fn new(device: Device, deadline: Option<Instant>) -> Result<Self> {
        Ok(Self { stream: Stream::new(device)?, deadline })
    }

    /// Queues copies from device tensors into `buffer`, which is pinned or on the device.
    pub(super) fn gather<'a>(
        &self,
        buffer: &mut Tensor,
        sources: impl Iterator<Item = (&'a Tensor, Span)>,
    ) -> Result<Event> {
        let copy = |(index, (source, span)): (usize, (_, Span))| {
            (source, Rows::one((index, span.in_tensor), (0, span.in_buffer), span.length))
        };
        let (sources, copies): (Vec<_>, Vec<_>) = sources.enumerate().map(copy).unzip();
        Ok(bulk::queue(&self.stream, &sources, &mut [buffer], &copies, self.deadline)?)
    }

    /// Queues copies from `buffer`, which is pinned or on the device, into device tensors.
    pub(super) fn scatter<'a>(
        &self,
        buffer: &Tensor,
        targets: impl Iterator<Item = (&'a mut Tensor, Span)>,
    ) -> Result<Event> {
        let copy = |(index, (target, span)): (usize, (_, Span))| {
            (target, Rows::one((0, span.in_buffer), (index, span.in_tensor), span.length))
        };
        let (mut targets, copies): (Vec<_>, Vec<_>) = targets.enumerate().map(copy).unzip();
        Ok(bulk::queue(&self.stream, &[buffer], &mut targets, &copies, self.deadline)?)
    }

    /// Waits for the queued work that uses `targets`, so that a copy into them will start at once.
    pub(super) fn wait_for<'a>(&self, targets: impl Iterator<Item = &'a mut Tensor>) -> Result<()> {
        let mut work = bulk::begin(&self.stream, self.deadline)?;
        for target in targets {
            work.write(target)?;
        }
        Ok(work.wait_for_conflicts()?)
    }

    pub(super) fn finish(self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }
}
