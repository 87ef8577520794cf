//! Each collective, and each form that HCCL's documents leave open.

use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use ascend_tensor::{DType, Tensor, is_simulated};
use hccl::{Communicator, ReduceOp, Work};
use serde_json::json;

use crate::bench::collective::case::{Call, Case, Collective};
use crate::selftest::rank::{Rank, compare};
use crate::selftest::report::Finding;
use crate::timing::seconds;

/// More than a communicator has streams.
const QUEUED_CALLS: usize = 40;

pub(super) fn numbers(rank: &Rank, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    let values = Vec::from_iter(values.into_iter().map(|value| value as i32));
    Ok(rank.device.upload(&Tensor::from_slice(&values, &[values.len()])?)?)
}

pub(super) fn expect(what: &str, got: &Tensor, all: impl IntoIterator<Item = usize>) -> Result<()> {
    compare(what, got, &Vec::from_iter(all.into_iter().flat_map(|one| (one as i32).to_le_bytes())))
}

/// Fails unless the group's ranks are those of the crew in `members`, in that order.
pub(super) fn roll_call(
    rank: &Rank,
    group: &Communicator,
    members: impl IntoIterator<Item = usize>,
) -> Result<Finding> {
    let mut all = rank.device.zeros(DType::I32, &[group.world_size()])?;
    group.all_gather(&numbers(rank, [rank.seat.rank + 1])?, &mut all)?;
    expect("all_gather", &all, members.into_iter().map(|member| member + 1))?;
    Ok(Finding::passed())
}

pub(super) fn join(rank: &Rank) -> Result<Finding> {
    // A CANN that can't make one has failed, whatever its reason.
    let group = rank.group().map_err(|error| anyhow!("{error}"))?;
    group.barrier()?;
    roll_call(rank, group, 0..rank.seat.size)
}

pub(super) fn time(rank: &Rank, collective: Collective) -> Result<Finding> {
    let (group, root) = (rank.group()?, rank.seat.size - 1);
    let call = Call { collective, dtype: DType::F32, op: ReduceOp::Sum, root };
    let mut case = Case::new(group, call, rank.bytes())?;
    ensure!(case.gives_the_right_bytes(group)?, "it gave WRONG BYTES");
    group.barrier()?;
    let time = seconds(|| case.run(group))?;
    Ok(Finding::moved(case.bytes(), time))
}

pub(super) fn dtypes(rank: &Rank) -> Result<Finding> {
    let group = rank.group()?;
    for &dtype in DType::ALL {
        let reductions = ReduceOp::ALL.iter().filter(|&&op| group.can_reduce(dtype, op));
        let calls = reductions.map(|&op| (Collective::AllReduce, op));
        for (collective, op) in calls.chain([(Collective::AllGather, ReduceOp::Sum)]) {
            let mut case = Case::new(group, Call { collective, dtype, op, root: 0 }, 4096)?;
            let what = format!("{collective} of {dtype}, with {op}");
            // The table says that this chip has it, so a refusal is a failure.
            let is_right = case.gives_the_right_bytes(group);
            ensure!(is_right.map_err(|error| anyhow!("{what}: {error}"))?, "{what}: WRONG BYTES");
        }
    }
    Ok(Finding::passed())
}

pub(super) fn in_place(rank: &Rank) -> Result<Finding> {
    let (group, own, size) = (rank.group()?, rank.seat.rank, rank.seat.size);
    let given = || numbers(rank, (0..size).map(|at| 100 * at + own));
    let sum = |at: usize| 100 * at * size + (0..size).sum::<usize>();
    let mut tensor = given()?;
    group.all_reduce(&mut tensor, ReduceOp::Sum)?;
    expect("all_reduce", &tensor, (0..size).map(sum))?;
    tensor = given()?;
    group.all_gather_in_place(&mut tensor)?;
    expect("all_gather", &tensor, (0..size).map(|at| 101 * at))?;
    tensor = given()?;
    group.reduce_scatter_in_place(&mut tensor, ReduceOp::Sum)?;
    expect("reduce_scatter", &tensor.slice(own..=own)?, [sum(own)])?;
    tensor = given()?;
    group.reduce(&mut tensor, ReduceOp::Sum, 0)?;
    expect("reduce", &tensor, (0..size).map(|at| if own == 0 { sum(at) } else { 100 * at + own }))?;
    Ok(Finding::passed())
}

/// Each rank gives or takes as many elements as its number.
pub(super) fn empty_rank(rank: &Rank) -> Result<Finding> {
    let (group, own, size) = (rank.group()?, rank.seat.rank, rank.seat.size);
    let counts = Vec::from_iter(0..size);
    let all = || counts.iter().flat_map(|&count| vec![count; count]);
    let zeros = |count| rank.device.zeros(DType::I32, &[count]);
    let mut output = zeros(own * size)?;
    group.all_to_all_v(&numbers(rank, all())?, &counts, &mut output, &vec![own; size])?;
    expect("all_to_all_v", &output, vec![own; own * size])?;
    output = zeros(all().count())?;
    group.all_gather_v(&numbers(rank, vec![own; own])?, &mut output, &counts)?;
    expect("all_gather_v", &output, all())?;
    output = zeros(own)?;
    group.reduce_scatter_v(&numbers(rank, all())?, &mut output, &counts, ReduceOp::Sum)?;
    expect("reduce_scatter_v", &output, vec![own * size; own])?;
    Ok(Finding::passed())
}

/// Rank 0 queues all of its calls before any other begins, so none of them may block.
pub(super) fn queued(rank: &Rank) -> Result<Finding> {
    let (group, size) = (rank.group()?, rank.seat.size);
    let mut tensors: Vec<_> =
        (0..=QUEUED_CALLS).map(|call| numbers(rank, [call; 5])).collect::<Result<_>>()?;
    group.all_reduce(&mut tensors[0], ReduceOp::Sum)?;
    let mut queue_all = || -> Result<Vec<Work>> {
        let (group, rest) = (group.queued(), tensors[1..].iter_mut());
        let queue = move || rest.map(|one| Ok(group.all_reduce(one, ReduceOp::Sum)?)).collect();
        thread::scope(|scope| scope.spawn(queue).join()).ok().context("the thread panicked")?
    };
    let early = (rank.seat.rank == 0).then(&mut queue_all).transpose()?;
    rank.meet()?;
    early.map_or_else(queue_all, Ok)?.iter().try_for_each(Work::wait)?;
    for (call, tensor) in tensors.iter().enumerate() {
        expect("a queued all_reduce", tensor, [call * size; 5])?;
    }
    Ok(Finding::passed())
}

pub(super) fn subgroup(rank: &Rank) -> Result<Finding> {
    let members = [1, 0];
    let part = rank.group()?.subgroup(&members, &rank.options())?;
    part.map_or(Ok(Finding::passed()), |part| {
        let finding = roll_call(rank, &part, members)?;
        Ok(part.destroy().map(|()| finding)?)
    })
}

pub(super) fn rank_table(rank: &Rank) -> Result<Finding> {
    let file = rank.seat.folder.join("ranks.json");
    let device = |(rank, npu): (usize, u32)| json!({"device_id": npu.to_string(), "rank_id": rank.to_string()});
    let own = if is_simulated() { rank.seat.npu } else { rank.device.physical_id().on_host() };
    let devices = Vec::from_iter(rank.swap(&own)?.into_iter().enumerate().map(device));
    if rank.seat.rank == 0 {
        let servers = [json!({"server_id": "127.0.0.1", "device": devices})];
        let table = json!({
            "status": "completed", "version": "1.0", "server_count": "1", "server_list": servers,
        });
        fs::write(&file, table.to_string())?;
    }
    rank.meet()?;
    let options = rank.options().name("table");
    let group = Communicator::from_rank_table(rank.device, file, rank.seat.rank, &options)?;
    let finding = roll_call(rank, &group, 0..rank.seat.size)?;
    Ok(group.destroy().map(|()| finding)?)
}
