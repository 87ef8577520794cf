//! Shares out writes to the same buffers among threads.

use std::ops::Range;

use ascend_tensor::cpu::{TASK_BYTES, in_parallel, threads};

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
    // A thread is not worth starting for less than a task.
    let tasks = turns.iter().map(|(.., bytes)| bytes.len()).sum::<usize>() / TASK_BYTES;
    in_parallel(threads().min(tasks), turns, |(together, start, bytes)| {
        for Write { bytes: range, task, .. } in together {
            work(task, &mut bytes[range.start - start..range.end - start]);
        }
    });
}
