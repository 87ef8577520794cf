//! Work on several threads, for as long as one call lasts.

use std::num::NonZero;
use std::ops::Range;
use std::sync::LazyLock;
use std::thread;

use parking_lot::Mutex;

/// About this many threads use all the memory bandwidth of a CPU socket.
const MOST_THREADS: usize = 8;

/// Gives `work`'s result for each item, in order.
pub(crate) fn map<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    let threads = items.len().min(*CORES).min(MOST_THREADS);
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.into_iter().zip(&mut results));
    let next = || queue.lock().next();
    let drain = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread can't be had, the others do its share.
            let _ = thread::Builder::new().name("weights".into()).spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_iter().flatten().collect()
}

/// A task that writes only within some bytes of one buffer.
pub(crate) struct Write<T> {
    pub(crate) buffer: usize,
    pub(crate) bytes: Range<usize>,
    pub(crate) task: T,
}

/// Calls `work` with each task and its bytes. Tasks whose ranges overlap, as those of neighbouring
/// columns do, take turns on one thread.
pub(crate) fn write<T: Sync>(
    buffers: Vec<&mut [u8]>,
    mut writes: Vec<Write<T>>,
    work: impl Fn(&T, &mut [u8]) + Sync,
) {
    writes.sort_by_key(|write| (write.buffer, write.bytes.start));
    // What is left of each buffer, and where that starts.
    let mut rests: Vec<_> = buffers.into_iter().map(|buffer| (0, buffer)).collect();
    let (mut turns, mut writes) = (Vec::new(), &writes[..]);
    while let Some(Write { buffer, bytes: Range { start, end }, .. }) = writes.first() {
        let mut end = *end;
        let overlapping = writes[1..].iter().take_while(|next| {
            let overlaps = next.buffer == *buffer && next.bytes.start < end;
            if overlaps {
                end = end.max(next.bytes.end);
            }
            overlaps
        });
        let together;
        (together, writes) = writes.split_at(1 + overlapping.count());
        let (taken, rest) = std::mem::take(&mut rests[*buffer]);
        let (bytes, rest) = rest[start - taken..].split_at_mut(end - start);
        rests[*buffer] = (end, rest);
        turns.push((together, *start, bytes));
    }
    map(turns, |(together, start, bytes)| {
        for Write { bytes: range, task, .. } in together {
            work(task, &mut bytes[range.start - start..range.end - start]);
        }
    });
}
