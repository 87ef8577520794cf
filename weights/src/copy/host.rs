//! One thread's strided copy in host memory.

use ascend_tensor::cpu::Kernel;
use reshard::{Block, Run};

/// A transposing copy goes through all rows for this many columns, and then for the next. The cache
/// lines that it reads for one row are then still there for the next row.
const COLUMNS: usize = 128;
const LARGEST_ELEMENT: usize = 16;

/// Takes a block that lies within both slices.
pub(super) fn copy(source: &[u8], target: &mut [u8], block: &Block, kernel: Kernel) {
    write::<false>(source, target, block, kernel);
}

pub(super) fn write<const INTO_CACHE: bool>(
    source: &[u8],
    target: &mut [u8],
    block: &Block,
    kernel: Kernel,
) {
    let (block, (read, written)) = (block.in_writing_order(), kernel.sizes());
    let last = block.extent.len() - 1;
    let (length, step) = (block.extent[last], block.from.strides[last]);
    if step == 1 {
        let bytes = |run: Run| (&source[run.from * read..][..length * read], run.to * written);
        let runs = block.runs().map(bytes);
        return if INTO_CACHE { kernel.cache(target, runs) } else { kernel.stream(target, runs) };
    }
    let gather = match read {
        1 => gather::<1>,
        2 => gather::<2>,
        4 => gather::<4>,
        8 => gather::<8>,
        _ => gather::<LARGEST_ELEMENT>,
    };
    let mut gathered = [0; COLUMNS * LARGEST_ELEMENT];
    for column in (0..length).step_by(COLUMNS) {
        let count = COLUMNS.min(length - column);
        let gathered = &mut gathered[..count * read];
        for Run { from, to } in block.runs() {
            gather(&source[(from + column * step) * read..], step, gathered);
            kernel.convert(gathered, &mut target[(to + column) * written..][..count * written]);
        }
    }
}

fn gather<const SIZE: usize>(source: &[u8], step: usize, target: &mut [u8]) {
    let elements = source.as_chunks::<SIZE>().0.iter().step_by(step);
    target.as_chunks_mut::<SIZE>().0.iter_mut().zip(elements).for_each(|(to, from)| *to = *from);
}
