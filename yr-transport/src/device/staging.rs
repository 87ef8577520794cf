//! Copies between tensors on any device and host memory.
//!
//! NPU tensors go through two pinned buffers: the device fills or drains one while the CPU works
//! on the other.

use std::ops::Range;
use std::time::Instant;

use ascend_tensor::{DType, Device, Event, Tensor};

use super::queue::{Queue, Span};
use crate::Result;
use crate::copy::{self, Memory, Part};
use crate::format::ALIGNMENT;

/// The size of each pinned buffer.
const WINDOW: usize = 8 << 20;

/// A tensor, and where it goes among buffers that are laid end to end.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub(crate) offset: usize,
    pub(crate) tensor: &'a Tensor,
}

impl<'a> Piece<'a> {
    /// One after another, each at a multiple of `alignment`.
    pub(crate) fn in_a_row(
        tensors: impl IntoIterator<Item = &'a Tensor>,
        alignment: usize,
    ) -> Vec<Self> {
        let mut end = 0usize;
        let place = |tensor: &'a Tensor| {
            let offset = end.next_multiple_of(alignment);
            end = offset + tensor.byte_len();
            Self { offset, tensor }
        };
        tensors.into_iter().map(place).collect()
    }

    fn end(&self) -> usize {
        self.offset + self.tensor.byte_len()
    }
}

/// The indices of the pieces that reach into `window`, and what each has there.
pub(super) fn within<'a>(
    pieces: &[Piece<'a>],
    window: Range<usize>,
) -> (Range<usize>, impl Iterator<Item = (&'a Tensor, Span)> + Clone) {
    let first = pieces.partition_point(|piece| piece.end() <= window.start);
    let indices = first..first + pieces[first..].partition_point(|piece| piece.offset < window.end);
    let span = move |piece: &Piece<'a>| {
        (piece.tensor, Span::shared_by(piece.offset..piece.end(), &window))
    };
    (indices.clone(), pieces[indices].iter().map(span))
}

/// Writes every byte of `targets`: the `pieces`, which are in order, and zeros between them.
pub(crate) fn write_out(
    targets: Vec<&mut [u8]>,
    memory: Memory,
    pieces: &[Piece],
    deadline: Option<Instant>,
) -> Result<()> {
    let Some(device) = pieces.iter().find_map(|piece| piece.tensor.device()) else {
        let mut parts = Vec::with_capacity(pieces.len());
        for &Piece { offset, tensor } in pieces {
            parts.push(Part { offset, bytes: tensor.as_bytes()? });
        }
        copy::gather(targets, memory, &parts);
        return Ok(());
    };

    let queue = Queue::new(device, deadline)?;
    let mut pinned =
        pinned_pair(device, targets.iter().map(|target| target.len()).max().unwrap_or(0))?;
    let land = |(target, window, filled): (&mut [u8], _, Event), pinned: &Tensor| {
        filled.wait()?;
        fill_window(target, memory, within(pieces, window).1, Some(pinned))
    };
    let (mut start, mut in_flight) = (0, None);
    for target in targets.into_iter().flat_map(|target| target.chunks_mut(WINDOW)) {
        let window = start..start + target.len();
        start = window.end;
        let on_device = within(pieces, window.clone()).1.filter(|(tensor, _)| !tensor.is_cpu());
        let filled = queue.gather(&mut pinned[0], on_device)?;
        pinned.swap(0, 1);
        if let Some(earlier) = in_flight.replace((target, window, filled)) {
            land(earlier, &pinned[0])?;
        }
    }
    in_flight.map_or(Ok(()), |last| land(last, &pinned[1]))
}

/// Copies each CPU tensor of `sources` into its target, which has the same size. The targets are
/// all on `device`.
pub(crate) fn read_in(
    sources: &[Tensor],
    mut targets: Vec<&mut Tensor>,
    device: Option<Device>,
    deadline: Option<Instant>,
) -> Result<()> {
    let Some(device) = device else {
        let targets = targets.into_iter().map(Tensor::as_bytes_mut).collect::<Result<_, _>>()?;
        return write_out(targets, Memory::Private, &Piece::in_a_row(sources, 1), deadline);
    };

    let (queue, pieces) = (Queue::new(device, deadline)?, Piece::in_a_row(sources, ALIGNMENT));
    let total = pieces.last().map_or(0, Piece::end);
    let mut pinned = pinned_pair(device, total)?;
    let mut drained: [Option<Event>; 2] = [None, None];
    for (turn, start) in (0..total).step_by(WINDOW).enumerate() {
        let (buffer, drained) = (&mut pinned[turn % 2], &mut drained[turn % 2]);
        let length = WINDOW.min(total - start);
        let (indices, spans) = within(&pieces, start..start + length);
        drained.iter().try_for_each(Event::wait)?;
        fill_window(&mut buffer.as_bytes_mut()?[..length], Memory::Private, spans.clone(), None)?;
        let targets = targets[indices].iter_mut().map(|target| &mut **target);
        *drained = Some(queue.scatter(buffer, targets.zip(spans.map(|(_, span)| span)))?);
    }
    queue.finish()
}

fn pinned_pair(device: Device, bytes: usize) -> Result<[Tensor; 2]> {
    let pinned = || device.pinned(DType::U8, &[bytes.min(WINDOW)]);
    Ok([pinned()?, pinned()?])
}

/// The bytes of NPU tensors come from `downloaded`, where they lie as in `target`.
fn fill_window<'a>(
    target: &mut [u8],
    memory: Memory,
    spans: impl Iterator<Item = (&'a Tensor, Span)>,
    downloaded: Option<&Tensor>,
) -> Result<()> {
    let mut parts = Vec::new();
    for (tensor, span) in spans {
        let rest = match downloaded {
            Some(buffer) if !tensor.is_cpu() => &buffer.as_bytes()?[span.in_buffer..],
            _ => &tensor.as_bytes()?[span.in_tensor..],
        };
        parts.push(Part { offset: span.in_buffer, bytes: &rest[..span.length] });
    }
    copy::gather(vec![target], memory, &parts);
    Ok(())
}
