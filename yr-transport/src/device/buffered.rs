//! Copies between tensors on any device and host memory that the device cannot reach.
//!
//! NPU tensors go through two pinned buffers: the device fills or drains one while the CPU works
//! on the other.

use std::ops::Range;
use std::time::Instant;

use ascend_tensor::{DType, Device, Event, Tensor};

use super::stream::{CopyStream, Span};
use crate::Result;
use crate::copy::{self, Destination, Part};
use crate::format::ALIGNMENT;

/// The size of each pinned buffer.
const WINDOW: usize = 8 << 20;

/// A tensor, and where it goes among buffers that are laid end to end.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub(crate) offset: usize,
    pub(crate) tensor: &'a Tensor,
}

impl<'a> Placed<'a> {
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

/// The indices of the tensors that overlap `window`, and the span of each that lies inside it.
pub(super) fn within<'a>(
    layout: &[Placed<'a>],
    window: Range<usize>,
) -> (Range<usize>, impl Iterator<Item = (&'a Tensor, Span)> + Clone) {
    let first = layout.partition_point(|placed| placed.end() <= window.start);
    let indices =
        first..first + layout[first..].partition_point(|placed| placed.offset < window.end);
    let span = move |placed: &Placed<'a>| {
        (placed.tensor, Span::shared_by(placed.offset..placed.end(), &window))
    };
    (indices.clone(), layout[indices].iter().map(span))
}

/// Writes every byte of `targets`: the tensors of `layout`, which are in order, and zeros between.
pub(crate) fn write_out(
    targets: Vec<&mut [u8]>,
    destination: Destination,
    layout: &[Placed],
    deadline: Option<Instant>,
) -> Result<()> {
    let Some(device) = layout.iter().find_map(|placed| placed.tensor.device()) else {
        let mut parts = Vec::with_capacity(layout.len());
        for &Placed { offset, tensor } in layout {
            parts.push(Part { offset, bytes: tensor.as_bytes()? });
        }
        copy::gather(targets, destination, &parts);
        return Ok(());
    };

    let stream = CopyStream::new(device, deadline)?;
    let mut pinned =
        pinned_pair(device, targets.iter().map(|target| target.len()).max().unwrap_or(0))?;
    let finish_window = |(target, window, filled): (&mut [u8], _, Event), pinned: &Tensor| {
        filled.wait()?;
        fill_window(target, destination, within(layout, window).1, Some(pinned))
    };
    let (mut start, mut in_flight) = (0, None);
    for target in targets.into_iter().flat_map(|target| target.chunks_mut(WINDOW)) {
        let window = start..start + target.len();
        start = window.end;
        let on_device = within(layout, window.clone()).1.filter(|(tensor, _)| !tensor.is_cpu());
        let filled = stream.gather(&mut pinned[0], on_device)?;
        // While the device fills that buffer, copy the previous window out of the other.
        pinned.swap(0, 1);
        if let Some(earlier) = in_flight.replace((target, window, filled)) {
            finish_window(earlier, &pinned[0])?;
        }
    }
    in_flight.map_or(Ok(()), |last| finish_window(last, &pinned[1]))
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
        return write_out(targets, Destination::Private, &Placed::in_a_row(sources, 1), deadline);
    };

    let (stream, layout) =
        (CopyStream::new(device, deadline)?, Placed::in_a_row(sources, ALIGNMENT));
    let total = layout.last().map_or(0, Placed::end);
    let mut pinned = pinned_pair(device, total)?;
    let mut drained: [Option<Event>; 2] = [None, None];
    for (index, start) in (0..total).step_by(WINDOW).enumerate() {
        let (buffer, drained) = (&mut pinned[index % 2], &mut drained[index % 2]);
        let length = WINDOW.min(total - start);
        let (indices, spans) = within(&layout, start..start + length);
        drained.iter().try_for_each(Event::wait)?;
        fill_window(
            &mut buffer.as_bytes_mut()?[..length],
            Destination::Private,
            spans.clone(),
            None,
        )?;
        let targets = targets[indices].iter_mut().map(|target| &mut **target);
        *drained = Some(stream.scatter(buffer, targets.zip(spans.map(|(_, span)| span)))?);
    }
    stream.finish()
}

fn pinned_pair(device: Device, bytes: usize) -> Result<[Tensor; 2]> {
    let pinned = || device.pinned(DType::U8, &[bytes.min(WINDOW)]);
    Ok([pinned()?, pinned()?])
}

/// Writes one window of host memory. CPU tensors are read from their own memory, and NPU tensors
/// from `downloaded`, where they already lie as they must in `target`.
fn fill_window<'a>(
    target: &mut [u8],
    destination: Destination,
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
    copy::gather(vec![target], destination, &parts);
    Ok(())
}
