//! What the libraries count on after a failure. These may stop a device, so they must be asked for.

use std::ffi::CString;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ascend_tensor::bulk::{self, Rows};
use ascend_tensor::{DType, PhysicalId, Stream, ipc};
use hccl::{ErrorKind, ReduceOp};

use super::collectives::{expect, numbers, roll_call};
use crate::selftest::rank::{Rank, compare, noise};
use crate::selftest::report::Finding;

const SHORT: Duration = Duration::from_secs(2);

/// Rank 0 gives up on a collective. Rank 1 then makes its own, which must not reach rank 0's tensor.
pub(super) fn absent_peer(rank: &Rank) -> Result<Finding> {
    let (group, mut tensor) = (rank.new_group()?, numbers(rank, [1; 64])?);
    group.all_reduce(&mut tensor, ReduceOp::Sum)?;
    let hasty = group.with_timeout(SHORT);
    for turn in 0..2 {
        if turn == rank.seat.rank {
            let failure = hasty.queued().all_reduce(&mut tensor, ReduceOp::Sum)?.wait().err();
            let kind = failure.context("it succeeded with no peer")?.kind();
            ensure!(turn == 1 || kind == ErrorKind::TimedOut, "it failed as {kind:?}");
            tensor.copy_from(&numbers(rank, [7; 64])?)?;
        }
        rank.meet()?;
    }
    expect("a tensor after the failure", &tensor, [7; 64])?;
    drop((hasty, group));
    roll_call(rank, &rank.new_group()?, 0..2)
}

pub(super) fn overlapping_groups(rank: &Rank) -> Result<Finding> {
    let old = rank.new_group()?;
    roll_call(rank, &old, 0..2)?;
    let (destroyed, new) = thread::scope(|scope| {
        let (ending, new) = (scope.spawn(|| old.destroy()), rank.new_group());
        (ending.join(), new)
    });
    destroyed.ok().context("the thread panicked")??;
    roll_call(rank, &new?, 0..2)
}

/// A reader trusts its copy only if it can import once more afterwards.
pub(super) fn ended_export(rank: &Rank) -> Result<Finding> {
    let (device, given) = (rank.device, noise(1, rank.bytes()));
    let exported = (rank.seat.rank == 0).then(|| ipc::export_writable(device, given.len()));
    if let Some((mut memory, key)) = exported.transpose()? {
        memory.slice_mut(..given.len())?.write_bytes(&given)?;
        rank.swap(&(rank.seat.npu, key))?;
        rank.meet()?;
        drop(memory);
        rank.meet()?;
        return rank.meet().map(|()| Finding::passed());
    }
    let (npu, key) = rank.swap(&(0, CString::default()))?.swap_remove(0);
    // SAFETY: the other rank has made the key on this host, for so many bytes.
    let import = || unsafe { ipc::import(device, (PhysicalId(npu), &key), given.len(), None) };
    let (theirs, mut own) = (import()?, device.zeros(DType::U8, &[given.len()])?);
    (0..2).try_for_each(|_| rank.meet())?;
    let (stream, all) = (Stream::new(device)?, [Rows::one((0, 0), (0, 0), given.len())]);
    let copied = bulk::queue(&stream, &[&theirs], &mut [&mut own], &all, None);
    let copied = copied.and_then(|event| event.wait());
    drop((stream, theirs));
    let finding = match (copied, import()) {
        (Err(error), _) => Finding::passed().with(format!("the copy faults: {error}")),
        (Ok(()), Err(_)) => Finding::passed().with("the copy runs, and the end shows afterwards"),
        (Ok(()), Ok(_)) => compare("the copy", &own, &given).map(|()| Finding::passed())?,
    };
    rank.meet().map(|()| finding)
}
