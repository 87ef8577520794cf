//! Copies on the CPU, into and out of the store. Large ones use several threads and skip the cache.

pub(crate) mod pages;

use std::ops::Range;

use ascend_tensor::cpu::{Kernel, TASK_BYTES, in_parallel, threads};

/// Copying less than this takes less time than starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;
/// From this size on, a copy bypasses the cache. A smaller one is best left there for its reader.
const STREAM_FROM: usize = 4 << 20;

/// Bytes, and where they go among the targets laid end to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part<'a> {
    pub(crate) offset: usize,
    pub(crate) bytes: &'a [u8],
}

/// Whose memory is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Private,
    /// The store's, which this process may not have mapped yet.
    Shared,
}

/// Writes every byte of `targets`: the `parts`, which are in order, and zeros between them.
pub(crate) fn gather(targets: Vec<&mut [u8]>, destination: Destination, parts: &[Part]) {
    let is_large = targets.iter().map(|target| target.len()).sum::<usize>() >= STREAM_FROM;
    for_each_block(targets, |start, block| {
        if destination == Destination::Shared {
            pages::map_ahead(block);
        }
        let (runs, mut filled) = (runs_in(start..start + block.len(), parts), 0);
        for (bytes, at) in runs.clone() {
            block[filled..at].fill(0);
            filled = at + bytes.len();
        }
        block[filled..].fill(0);
        if is_large {
            Kernel::Copy(1).stream(block, runs);
        } else {
            runs.for_each(|(bytes, at)| block[at..][..bytes.len()].copy_from_slice(bytes));
        }
    });
}

/// Maps shared memory in bulk, so that writing it later takes no page faults.
pub(crate) fn map_ahead(targets: Vec<&mut [u8]>) {
    for_each_block(targets, |_, block| pages::map_ahead(block));
}

/// The bytes of each part that lie in `block`, and their offset there.
fn runs_in<'a>(
    block: Range<usize>,
    parts: &[Part<'a>],
) -> impl Iterator<Item = (&'a [u8], usize)> + Clone {
    let Range { start, end } = block;
    let first = parts.partition_point(|part| part.offset + part.bytes.len() <= start);
    parts[first..].iter().take_while(move |part| part.offset < end).map(move |part| {
        let (from, to) = (part.offset.max(start), end.min(part.offset + part.bytes.len()));
        (&part.bytes[from - part.offset..to - part.offset], from - start)
    })
}

fn for_each_block(targets: Vec<&mut [u8]>, work: impl Fn(usize, &mut [u8]) + Sync) {
    let total: usize = targets.iter().map(|target| target.len()).sum();
    let blocks = targets.into_iter().flat_map(|target| target.chunks_mut(TASK_BYTES));
    let blocks = blocks.scan(0, |next, block| {
        let start = *next;
        *next += block.len();
        Some((start, block))
    });
    let threads = threads().min(total / BYTES_PER_THREAD);
    in_parallel(threads, blocks, |(start, block)| work(start, block));
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{noise, seeded};

    /// Lays out parts of these gaps and lengths, and gathers them into targets of `cut` bytes.
    fn check(layout: &[(usize, usize)], cut: usize, misalignment: usize) {
        let source = noise(layout.iter().map(|(_, length)| length).sum());
        let (mut rest, mut parts, mut expected) = (&source[..], Vec::new(), Vec::new());
        for &(gap, length) in layout {
            let bytes = rest.split_off(..length).unwrap();
            expected.resize(expected.len() + gap, 0);
            parts.push(Part { offset: expected.len(), bytes });
            expected.extend_from_slice(bytes);
        }
        expected.extend([0; 5]);

        let mut written = vec![0xAA; misalignment + expected.len()];
        gather(written[misalignment..].chunks_mut(cut).collect(), Destination::Shared, &parts);
        assert!(written[misalignment..] == expected);
        assert!(written[..misalignment].iter().all(|&byte| byte == 0xAA));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn parts_land_in_place_with_zeros_between(
            layout in vec((0..70usize, 0..300usize), 0..20),
            cut in 1..500usize,
        ) {
            check(&layout, cut, 0);
        }
    }

    #[test]
    fn large_copies_agree_across_blocks_threads_and_alignments() {
        let layout = [(3, 5 << 20), (0, 0), (61, 1), (0, 4097), (1, (4 << 20) + 13)];
        check(&layout, usize::MAX, 0);
        check(&layout, (3 << 20) + 7, 17);
    }
}
