//! Shares out writes to the same CPU tensors among threads.

use std::ops::Range;

use ascend_tensor::Tensor;
use ascend_tensor::cpu::{TASK_BYTES, in_parallel, threads};

use crate::Result;

/// A task that writes only within some bytes of one target.
pub(crate) struct Write<T> {
    pub(crate) target: usize,
    pub(crate) bytes: Range<usize>,
    pub(crate) task: T,
}

/// Calls `work` with each task and its bytes. Tasks whose ranges overlap, as those of neighbouring
/// columns do, take turns on one thread.
pub(crate) fn write<T: Sync>(
    targets: &mut [&mut Tensor],
    mut writes: Vec<Write<T>>,
    work: impl Fn(&T, &mut [u8]) + Sync,
) -> Result<()> {
    writes.sort_by_key(|write| (write.target, write.bytes.start));
    // What is left of each target that is written, and where that starts.
    let mut rests = Vec::new();
    for (place, target) in targets.iter_mut().enumerate() {
        let is_written = writes.binary_search_by_key(&place, |write| write.target).is_ok();
        rests.push((0, if is_written { target.as_bytes_mut()? } else { &mut [] }));
    }
    let (mut turns, mut writes) = (Vec::new(), &writes[..]);
    while let Some(Write { target, bytes: Range { start, end }, .. }) = writes.first() {
        let mut end = *end;
        let overlapping = writes[1..].iter().take_while(|next| {
            let overlaps = next.target == *target && next.bytes.start < end;
            if overlaps {
                end = end.max(next.bytes.end);
            }
            overlaps
        });
        let together;
        (together, writes) = writes.split_at(1 + overlapping.count());
        let (taken, rest) = std::mem::take(&mut rests[*target]);
        let (bytes, rest) = rest[start - taken..].split_at_mut(end - start);
        rests[*target] = (end, rest);
        turns.push((together, *start, bytes));
    }
    // A thread is not worth starting for less than a task.
    let tasks = turns.iter().map(|(.., bytes)| bytes.len()).sum::<usize>() / TASK_BYTES;
    in_parallel(threads().min(tasks), turns, |(together, start, bytes)| {
        for Write { bytes: range, task, .. } in together {
            work(task, &mut bytes[range.start - start..range.end - start]);
        }
    });
    Ok(())
}
