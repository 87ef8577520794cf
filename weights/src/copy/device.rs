//! Copies to, from and on an NPU that are not [direct](super::direct). One that is contiguous and
//! has no cast is a blocking copy. Any other goes through the host, a window at a time.

use std::borrow::Cow;
use std::ops::Range;

use ascend_tensor::cpu::Kernel;
use ascend_tensor::{DType, Tensor};
use reshard::{Block, View};

use super::{bytes_of, host};
use crate::Result;

/// The most bytes of one side that are on the host at a time.
const WINDOW: usize = 8 << 20;

pub(super) fn copy(
    source: &Tensor,
    target: &mut Tensor,
    block: &Block,
    kernel: Kernel,
) -> Result<()> {
    let (block, (read_size, size)) = (block.in_writing_order(), kernel.sizes());
    if read_size == size && block.from.strides[..] == [1] {
        let from = view(source, bytes_of(&block.from, &block.extent, size))?;
        return write(target, bytes_of(&block.to, &block.extent, size), |to| to.copy_from(&from));
    }
    let most_read = if source.is_cpu() { usize::MAX } else { WINDOW / read_size };
    let mut converted = Vec::new();
    for mut block in block.split(most_read, WINDOW / size) {
        let from = read(source, bytes_of(&block.from, &block.extent, read_size))?;
        block.from.start = 0;
        if target.is_cpu() {
            host::copy(&from, target.as_bytes_mut()?, &block, kernel);
            continue;
        }
        let dense = View::dense(0, &block.extent);
        converted.resize(block.elements() * size, 0);
        host::copy(&from, &mut converted, &Block { to: dense.clone(), ..block.clone() }, kernel);
        let upload = Block { from: dense, ..block }.in_writing_order();
        let length = upload.extent[upload.extent.len() - 1] * size;
        for run in upload.runs() {
            let (bytes, start) = (&converted[run.from * size..][..length], run.to * size);
            write(target, start..start + length, |to| to.write_bytes(bytes))?;
        }
    }
    Ok(())
}

/// Some bytes of a tensor on any device.
pub(crate) fn read(tensor: &Tensor, bytes: Range<usize>) -> Result<Cow<'_, [u8]>> {
    Ok(if tensor.is_cpu() {
        Cow::Borrowed(&tensor.as_bytes()?[bytes])
    } else {
        Cow::Owned(view(tensor, bytes)?.to_bytes()?)
    })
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
