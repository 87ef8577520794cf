//! The collectives in which every rank's part has the same size.

use super::dtype::Dtype;
use super::launch::{Launch, Target, byte_len, refuse_on};
use super::reduction::Reduction;
use crate::acl::block::Span;
use crate::acl::ordering::Uses;
use crate::chip::Chip;
use crate::error::{Result, hccl};

/// The input's address, the output's, a count and an `HcclDataType`, in the order of C's arguments.
pub(crate) struct Data(pub(crate) usize, pub(crate) usize, pub(crate) u64, pub(crate) u32);

/// Part `rank` of a buffer made of parts of `len` bytes.
fn part(whole: &Span, rank: usize, len: usize) -> Span {
    whole.slice(rank * len, len)
}

/// `small` must lie outside `whole`, or be exactly its in-place part.
fn check_in_place(small: &Span, whole: &Span, in_place: &Span) -> Result {
    require!(
        !small.overlaps(whole) || small.range() == in_place.range(),
        hccl::PARA,
        "the input and the output overlap, but not as an in-place operation has them"
    );
    Ok(())
}

pub(crate) fn barrier(target: Target) -> Result {
    refuse_on(Chip::Ascend310P)?;
    Launch::begin(target)?.collective("", Uses::default(), |all| all.round(|_| None, |_| None))
}

pub(crate) fn broadcast(
    launch: Launch,
    buffer: usize,
    count: u64,
    dtype: u32,
    root: u32,
) -> Result {
    refuse_on(Chip::Ascend310P)?;
    let (dtype, root) = (Dtype::movable(dtype)?, launch.check_rank(root)?);
    let buffer = launch.buffer(buffer, byte_len(count, dtype)?)?;
    let is_root = launch.rank == root;
    let uses = if is_root { Uses::new(&[&buffer], &[]) } else { Uses::new(&[], &[&buffer]) };
    launch.collective(&format!("{count} x {dtype}, root {root}"), uses, move |all| {
        all.round(
            |_| is_root.then(|| buffer.clone()),
            |peer| (peer == root).then(|| buffer.clone()),
        )
    })
}

pub(crate) fn all_reduce(launch: Launch, Data(send, recv, count, dtype): Data, op: u32) -> Result {
    let reduction = Reduction::new(dtype, op)?;
    let len = byte_len(count, reduction.dtype)?;
    let send = reduction.check_aligned(launch.buffer(send, len)?)?;
    let recv = reduction.check_aligned(launch.buffer(recv, len)?)?;
    check_in_place(&send, &recv, &recv)?;
    let uses = Uses::new(&[&send], &[&recv]);
    launch.collective(&format!("{count} x {reduction}"), uses, move |all| {
        // Each rank reduces one share and passes it on, so that all get the same bits.
        let (size, element) = (all.size, reduction.dtype.size());
        let share = |whole: &Span, rank: usize| {
            let [start, end] = [rank, rank + 1].map(|rank| count as usize * rank / size * element);
            whole.slice(start, end - start)
        };
        let reduced = share(&recv, all.rank);
        reduction.scatter(all, |rank| share(&send, rank), &reduced)?;
        all.round(|_| Some(reduced.clone()), |peer| Some(share(&recv, peer)))
    })
}

pub(crate) fn reduce(
    launch: Launch,
    Data(send, recv, count, dtype): Data,
    op: u32,
    root: u32,
) -> Result {
    refuse_on(Chip::Ascend310P)?;
    let (reduction, root) = (Reduction::new(dtype, op)?, launch.check_rank(root)?);
    let len = byte_len(count, reduction.dtype)?;
    let len_for = move |rank| if rank == root { len } else { 0 };
    let send = reduction.check_aligned(launch.buffer(send, len)?)?;
    // Every rank must name an output, though only the root's is written.
    let recv = reduction.check_aligned(launch.buffer(recv, len_for(launch.rank))?)?;
    check_in_place(&send, &recv, &recv)?;
    let uses = Uses::new(&[&send], &[&recv]);
    launch.collective(&format!("{count} x {reduction}, root {root}"), uses, move |all| {
        reduction.scatter(all, |rank| send.slice(0, len_for(rank)), &recv)
    })
}

pub(crate) fn all_gather(launch: Launch, Data(send, recv, count, dtype): Data) -> Result {
    let dtype = Dtype::movable(dtype)?;
    let len = byte_len(count, dtype)?;
    let (send, recv) = (launch.buffer(send, len)?, launch.buffer(recv, len * launch.size)?);
    let own = part(&recv, launch.rank, len);
    check_in_place(&send, &recv, &own)?;
    launch.collective(&format!("{count} x {dtype}"), Uses::new(&[&send], &[&recv]), move |all| {
        own.copy_from(&send);
        all.round(|_| Some(send.clone()), |peer| Some(part(&recv, peer, len)))
    })
}

pub(crate) fn reduce_scatter(
    launch: Launch,
    Data(send, recv, count, dtype): Data,
    op: u32,
) -> Result {
    let reduction = Reduction::new(dtype, op)?;
    let len = byte_len(count, reduction.dtype)?;
    let send = reduction.check_aligned(launch.buffer(send, len * launch.size)?)?;
    let recv = reduction.check_aligned(launch.buffer(recv, len)?)?;
    check_in_place(&recv, &send, &part(&send, launch.rank, len))?;
    let uses = Uses::new(&[&send], &[&recv]);
    launch.collective(&format!("{count} x {reduction}"), uses, move |all| {
        reduction.scatter(all, |rank| part(&send, rank, len), &recv)
    })
}

pub(crate) fn scatter(launch: Launch, Data(send, recv, count, dtype): Data, root: u32) -> Result {
    refuse_on(Chip::Ascend310P)?;
    let (dtype, root) = (Dtype::movable(dtype)?, launch.check_rank(root)?);
    let len = byte_len(count, dtype)?;
    let recv = launch.buffer(recv, len)?;
    let send = (launch.rank == root).then(|| launch.buffer(send, len * launch.size)).transpose()?;
    let is_apart = send.as_ref().is_none_or(|send| !send.overlaps(&recv));
    require!(is_apart, hccl::PARA, "the input and the output overlap");
    let uses = Uses { reads: send.iter().cloned().collect(), writes: vec![recv.clone()] };
    launch.collective(&format!("{count} x {dtype}, root {root}"), uses, move |all| {
        let part_for = |rank| send.as_ref().map(|send| part(send, rank, len));
        if let Some(own) = part_for(root) {
            recv.copy_from(&own);
        }
        all.round(part_for, |peer| (peer == root).then(|| recv.clone()))
    })
}

pub(crate) fn all_to_all(launch: Launch, Data(send, recv, count, dtype): Data) -> Result {
    let dtype = Dtype::movable(dtype)?;
    let len = byte_len(count, dtype)?;
    let (send, recv) =
        (launch.buffer(send, len * launch.size)?, launch.buffer(recv, len * launch.size)?);
    require!(!send.overlaps(&recv), hccl::PARA, "the input and the output overlap");
    launch.collective(&format!("{count} x {dtype}"), Uses::new(&[&send], &[&recv]), move |all| {
        part(&recv, all.rank, len).copy_from(&part(&send, all.rank, len));
        all.round(|peer| Some(part(&send, peer, len)), |peer| Some(part(&recv, peer, len)))
    })
}
