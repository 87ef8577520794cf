//! Many small device copies as one piece of a stream's work.

use std::ops::Range;
use std::time::{Duration, Instant};

use ascend_tensor::{Device, Event, Stream, Submission, Tensor};
use cann::CopyKind as Kind;

use crate::Result;

/// For a caller with no deadline. It is this long because a copy may wait behind a collective,
/// whose own deadline should be the one that counts.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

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

    fn fits(&self, tensor: &Tensor, buffer_bytes: usize) -> bool {
        self.in_tensor + self.length <= tensor.byte_len()
            && self.in_buffer + self.length <= buffer_bytes
    }
}

/// A stream for the copies of one put or get.
pub(super) struct CopyStream {
    stream: Stream,
    deadline: Option<Instant>,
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
        let kind = if buffer.is_cpu() {
            Kind::ACL_MEMCPY_DEVICE_TO_HOST
        } else {
            Kind::ACL_MEMCPY_DEVICE_TO_DEVICE
        };
        let (mut work, size, mut copies) = (self.begin()?, buffer.byte_len(), Vec::new());
        let to = work.write(buffer)?;
        for (source, span) in sources.filter(|(_, span)| span.length > 0) {
            assert!(span.fits(source, size) && !source.is_cpu());
            let from = work.read(source)?.wrapping_add(span.in_tensor);
            copies.push((to.wrapping_add(span.in_buffer), from, span.length));
        }
        // SAFETY: each span fits both of its tensors, which `work` holds and `kind` describes.
        unsafe { launch(work, &copies, kind) }
    }

    /// Queues copies from `buffer`, which is pinned or on the device, into device tensors.
    pub(super) fn scatter<'a>(
        &self,
        buffer: &Tensor,
        targets: impl Iterator<Item = (&'a mut Tensor, Span)>,
    ) -> Result<Event> {
        let kind = if buffer.is_cpu() {
            Kind::ACL_MEMCPY_HOST_TO_DEVICE
        } else {
            Kind::ACL_MEMCPY_DEVICE_TO_DEVICE
        };
        let (mut work, mut copies) = (self.begin()?, Vec::new());
        let from = work.read(buffer)?;
        for (target, span) in targets.filter(|(_, span)| span.length > 0) {
            assert!(span.fits(target, buffer.byte_len()) && !target.is_cpu());
            let to = work.write(target)?.wrapping_add(span.in_tensor);
            copies.push((to, from.wrapping_add(span.in_buffer), span.length));
        }
        // SAFETY: each span fits both of its tensors, which `work` holds and `kind` describes.
        unsafe { launch(work, &copies, kind) }
    }

    pub(super) fn finish(self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    fn begin(&self) -> Result<Submission<'_>> {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        Ok(self.stream.begin("a transport's device copy", left.unwrap_or(DEFAULT_TIMEOUT))?)
    }
}

/// # Safety
/// Each `(to, from, length)` lies in tensors that `work` writes and reads, where `kind` says.
unsafe fn launch(
    mut work: Submission,
    copies: &[(*mut u8, *const u8, usize)],
    kind: Kind,
) -> Result<Event> {
    work.add_tasks(copies.len(), 0);
    Ok(work.launch(|stream| {
        for &(to, from, length) in copies {
            // SAFETY: the caller's promise.
            unsafe { cann::queue_copy(to, from, length, kind, stream) }?;
        }
        Ok::<_, ascend_tensor::Error>(())
    })?)
}
