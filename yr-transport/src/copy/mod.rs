//! Copies on the CPU, into and out of the store. Large ones use several threads and skip the cache.

pub(crate) mod pages;
mod streaming;

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

use parking_lot::Mutex;

pub use self::streaming::copy_past_cache;

/// The bytes that a thread takes at a time: few enough that all threads finish together.
const BLOCK: usize = 2 << 20;
/// Copying less than this takes less time than starting a thread.
const BYTES_PER_THREAD: usize = 4 << 20;
/// About this many threads use all the memory bandwidth of a CPU socket.
const MOST_THREADS: usize = 8;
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
        if is_large {
            streaming::with_copy(|copy| fill(start, block, parts, copy));
        } else {
            fill(start, block, parts, <[u8]>::copy_from_slice);
        }
    });
}

/// Maps shared memory in bulk, so that writing it later takes no page faults.
pub(crate) fn map_ahead(targets: Vec<&mut [u8]>) {
    for_each_block(targets, |_, block| pages::map_ahead(block));
}

fn fill(start: usize, block: &mut [u8], parts: &[Part], copy: fn(&mut [u8], &[u8])) {
    let end = start + block.len();
    let first = parts.partition_point(|part| part.offset + part.bytes.len() <= start);
    let mut filled = 0;
    for part in parts[first..].iter().take_while(|part| part.offset < end) {
        let from = part.offset.max(start);
        let to = end.min(part.offset + part.bytes.len());
        block[filled..from - start].fill(0);
        filled = to - start;
        copy(&mut block[from - start..filled], &part.bytes[from - part.offset..to - part.offset]);
    }
    block[filled..].fill(0);
}

fn for_each_block(targets: Vec<&mut [u8]>, work: impl Fn(usize, &mut [u8]) + Sync) {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    let total: usize = targets.iter().map(|target| target.len()).sum();
    let threads = (total / BYTES_PER_THREAD).min(*CORES).min(MOST_THREADS);

    let blocks = targets.into_iter().flat_map(|target| target.chunks_mut(BLOCK));
    let blocks = Mutex::new(blocks.scan(0, |next, block| {
        let start = *next;
        *next += block.len();
        Some((start, block))
    }));
    let next = || blocks.lock().next();
    let drain = || std::iter::from_fn(next).for_each(|(start, block)| work(start, block));
    thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread can't be had, the others do its share.
            let _ = thread::Builder::new().name("yr-copy".into()).spawn_scoped(scope, drain);
        }
        drain();
    });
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
