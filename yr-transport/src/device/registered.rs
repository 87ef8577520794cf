//! Copies between NPU tensors and the store. The device makes them by itself if the store's pages
//! can be registered with it, and otherwise they go through [pinned buffers](super::buffered).

use std::sync::atomic::Ordering;

use ascend_tensor::bulk::{self, Route, Rows};
use ascend_tensor::{Device, Tensor};

use super::buffered::{self, Placed, within};
use crate::Result;
use crate::copy::Destination;
use crate::store::{Connection, Unpublished};

/// Writes every byte of `buffers`: the tensors of `layout`, which are in order, and zeros between.
pub(crate) fn write_out(
    connection: &Connection,
    buffers: &mut [Unpublished],
    layout: &[Placed],
) -> Result<()> {
    if let Some(device) = layout.iter().find_map(|placed| placed.tensor.device()) {
        let route = download(connection, device, buffers, layout)?;
        let tensors = layout.iter().map(|placed| placed.tensor);
        count(connection, route, tensors.filter(|tensor| !tensor.is_cpu()));
        if route != Route::Declined {
            return write_the_rest(buffers, layout);
        }
    }
    let targets = buffers.iter_mut().map(AsMut::as_mut).collect();
    buffered::write_out(targets, Destination::Shared, layout, connection.deadline)
}

/// Copies each CPU tensor of `sources` into its target, which has the same size. The targets are
/// all on one device.
pub(crate) fn read_in(
    connection: &Connection,
    sources: &[Tensor],
    mut targets: Vec<&mut Tensor>,
) -> Result<()> {
    let device = targets.first().and_then(|target| target.device());
    if let Some(device) = device {
        let whole = |(index, source): (usize, &Tensor)| {
            Rows::one((index, 0), (index, 0), source.byte_len())
        };
        let copies: Vec<_> = sources.iter().enumerate().map(whole).collect();
        let route = bulk::copy(
            device,
            &Vec::from_iter(sources),
            &mut targets,
            &copies,
            connection.deadline,
        )?;
        count(connection, route, sources.iter());
        if route != Route::Declined {
            return Ok(());
        }
    }
    buffered::read_in(sources, targets, device, connection.deadline)
}

/// Has the device write its tensors of `layout`.
fn download(
    connection: &Connection,
    device: Device,
    buffers: &mut [Unpublished],
    layout: &[Placed],
) -> Result<Route> {
    let (mut sources, mut targets, mut copies, mut start) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for buffer in buffers {
        let (_, spans) = within(layout, start..start + buffer.len());
        start += buffer.len();
        for (tensor, span) in spans.filter(|(tensor, _)| !tensor.is_cpu()) {
            let (from, to) = ((sources.len(), span.in_tensor), (targets.len(), span.in_buffer));
            copies.push(Rows::one(from, to, span.length));
            sources.push(tensor);
        }
        // SAFETY: the tensor is gone when this returns. Work that may still write it is an error,
        // after which the caller neither uses nor publishes the buffer.
        targets.push(unsafe { buffer.lend(()) }?);
    }
    let mut targets = Vec::from_iter(&mut targets);
    Ok(bulk::copy(device, &sources, &mut targets, &copies, connection.deadline)?)
}

/// Writes the CPU tensors of `layout`, and the zeros.
fn write_the_rest(buffers: &mut [Unpublished], layout: &[Placed]) -> Result<()> {
    let mut start = 0;
    for bytes in buffers.iter_mut().map(AsMut::as_mut) {
        let mut filled = 0;
        for (tensor, span) in within(layout, start..start + bytes.len()).1 {
            bytes[filled..span.in_buffer].fill(0);
            filled = span.in_buffer + span.length;
            if tensor.is_cpu() {
                let source = &tensor.as_bytes()?[span.in_tensor..][..span.length];
                bytes[span.in_buffer..filled].copy_from_slice(source);
            }
        }
        bytes[filled..].fill(0);
        start += bytes.len();
    }
    Ok(())
}

fn count<'a>(connection: &Connection, route: Route, tensors: impl Iterator<Item = &'a Tensor>) {
    let counters = connection.counters();
    let bytes = tensors.map(Tensor::byte_len).sum::<usize>() as u64;
    let counter = match route {
        Route::Declined => &counters.bytes_buffered,
        Route::Queued | Route::Batched => &counters.bytes_registered,
    };
    counter.fetch_add(bytes, Ordering::Relaxed);
    if route == Route::Batched {
        counters.bytes_batched.fetch_add(bytes, Ordering::Relaxed);
    }
}
