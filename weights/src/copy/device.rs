//! Copies to, from and on an NPU that the device does not make itself. One that is contiguous and
//! has no cast is a blocking copy. Any other goes through the host in windows, a few at a time, so
//! that one is cast while others cross.

use std::borrow::Cow;
use std::ops::Range;

use ascend_tensor::cpu::{Kernel, try_in_parallel};
use ascend_tensor::{DType, Stream, Tensor, ipc};
use parking_lot::Mutex;
use reshard::{Block, View};

use super::{Job, bytes_of, host};
use crate::Result;

/// The most bytes of one side of a window.
const WINDOW: usize = 8 << 20;
/// One to come from a device, one to be cast, and one to go to a device.
const WINDOWS_AT_ONCE: usize = 3;

pub(super) fn copy(
    sources: &[&Tensor],
    targets: &mut [&mut Tensor],
    jobs: &[(&Job, Kernel)],
) -> Result<()> {
    let mut windows = Vec::new();
    for &(job, kernel) in jobs {
        let (block, (read_size, size)) = (job.block.in_writing_order(), kernel.sizes());
        let source = sources[job.from.0];
        if job.from.1 == job.to.1 && block.from.strides[..] == [1] && !ipc::is_imported(source) {
            let from = view(source, bytes_of(&block.from, &block.extent, size))?;
            let bytes = bytes_of(&block.to, &block.extent, size);
            write(targets[job.to.0], bytes, |to| to.copy_from(&from))?;
            continue;
        }
        let most_read = if source.is_cpu() { usize::MAX } else { WINDOW / read_size };
        let blocks = block.split(most_read, WINDOW / size);
        windows.extend(blocks.into_iter().map(|block| (source, job.to.0, block, kernel)));
    }
    if windows.is_empty() {
        return Ok(());
    }
    let targets: Vec<_> =
        targets.iter_mut().map(|one| (one.is_cpu(), Mutex::new(&mut **one))).collect();
    try_in_parallel(WINDOWS_AT_ONCE, windows, |(source, target, block, kernel)| {
        copy_window(source, &targets[target], block, kernel)
    })
    .map(drop)
}

fn copy_window(
    source: &Tensor,
    (is_for_cpu, target): &(bool, Mutex<&mut Tensor>),
    mut block: Block,
    kernel: Kernel,
) -> Result<()> {
    let (read_size, size) = kernel.sizes();
    let from = read(source, bytes_of(&block.from, &block.extent, read_size))?;
    block.from.start = 0;
    if *is_for_cpu {
        host::copy(&from, target.lock().as_bytes_mut()?, &block, kernel);
        return Ok(());
    }
    let (dense, mut converted) = (View::dense(0, &block.extent), vec![0; block.elements() * size]);
    host::copy(&from, &mut converted, &Block { to: dense.clone(), ..block.clone() }, kernel);
    let upload = Block { from: dense, ..block }.in_writing_order();
    let (length, mut target) = (upload.extent[upload.extent.len() - 1] * size, target.lock());
    upload.runs().try_for_each(|run| {
        let (bytes, start) = (&converted[run.from * size..][..length], run.to * size);
        write(&mut target, start..start + length, |to| to.write_bytes(bytes))
    })
}

/// Some bytes of a tensor on any device.
pub(crate) fn read(tensor: &Tensor, bytes: Range<usize>) -> Result<Cow<'_, [u8]>> {
    let Some(device) = tensor.device() else {
        return Ok(Cow::Borrowed(&tensor.as_bytes()?[bytes]));
    };
    let part = view(tensor, bytes)?;
    if !ipc::is_imported(tensor) {
        return Ok(Cow::Owned(part.to_bytes()?));
    }
    // Buffers of one size can be reused.
    let mut staged = view(&device.empty(DType::U8, &[WINDOW.max(part.len())])?, 0..part.len())?;
    Stream::new(device)?.copy(&mut staged, &part)?.wait()?;
    Ok(Cow::Owned(staged.to_bytes()?))
}

/// Lends some bytes of a tensor on any device to `change`, as a `uint8` tensor.
pub(crate) fn write(
    tensor: &mut Tensor,
    bytes: Range<usize>,
    change: impl FnOnce(&mut Tensor) -> ascend_tensor::Result<()>,
) -> Result<()> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
    // A view is writable only once the tensor that it came from is gone.
    *tensor = view(tensor, 0..tensor.byte_len())?;
    let outcome = tensor.slice_mut(bytes).and_then(|mut part| change(&mut part));
    *tensor = tensor.view(0, dtype, &shape)?;
    Ok(outcome?)
}

fn view(tensor: &Tensor, bytes: Range<usize>) -> Result<Tensor> {
    Ok(tensor.view(bytes.start, DType::U8, &[bytes.len()])?)
}
