//! Puts and gets, by each route.

use anyhow::{Context, Result};
use ascend_tensor::{Device, Tensor};
use ray_ascend::yr::{PutOptions, Stats};

use crate::selftest::rank::{Rank, compare, noise};
use crate::selftest::report::Finding;
use crate::timing::seconds;

/// So many tensors, each with an allocation of its own and an odd size.
fn tensors(rank: &Rank, device: Option<Device>, seed: usize, count: usize) -> Result<Vec<Tensor>> {
    let bytes = rank.bytes() / count + 1;
    let make = |place| {
        let tensor = Tensor::from_vec(noise(seed * count + place, bytes), &[bytes])?;
        Ok(if let Some(device) = device { device.upload(&tensor)? } else { tensor })
    };
    (0..count).map(make).collect()
}

fn compare_all(rank: &Rank, arrived: &[Tensor], seed: usize) -> Result<()> {
    let mut pairs = arrived.iter().zip(tensors(rank, None, seed, arrived.len())?);
    pairs.try_for_each(|(arrived, expected)| compare("a get", arrived, expected.as_bytes()?))
}

/// From an NPU to the store and back.
pub(super) fn staged(rank: &Rank, count: usize) -> Result<Finding> {
    let (client, device) = (rank.client()?, Some(rank.device));
    let (before, mut finding) = (client.stats(), Finding::passed());
    let mut targets = tensors(rank, device, 0, count)?;
    for seed in 1..=2 {
        let given = tensors(rank, device, seed, count)?;
        let time = seconds(|| {
            let owner = client.put_with(&given, &PutOptions::new().through_host(true))?;
            client.get_into(owner.handle(), &mut targets)
        })?;
        compare_all(rank, &targets, seed)?;
        finding = Finding::moved(2 * rank.bytes(), time);
    }
    Ok(finding.with(match client.stats() {
        now if now.bytes_batched > before.bytes_batched => "by registered memory, in batches",
        now if now.bytes_registered > before.bytes_registered => "by registered memory",
        _ => "by pinned buffers",
    }))
}

pub(super) fn on_cpu(rank: &Rank) -> Result<Finding> {
    pass_on(rank, None, &PutOptions::new(), |stats| stats.gets)
}

pub(super) fn by_ipc(rank: &Rank) -> Result<Finding> {
    let options = PutOptions::new().readers_are_local(true);
    pass_on(rank, Some(rank.device), &options, |stats| stats.ipc_gets)
}

pub(super) fn by_hccl(rank: &Rank) -> Result<Finding> {
    let options = PutOptions::new().readers_are_local(false);
    pass_on(rank, Some(rank.device), &options, |stats| stats.direct_gets - stats.ipc_gets)
}

/// From rank 0 to rank 1. `count` gives the gets that have taken the route.
fn pass_on(
    rank: &Rank,
    device: Option<Device>,
    options: &PutOptions,
    count: fn(Stats) -> u64,
) -> Result<Finding> {
    let (client, is_sender) = (rank.client()?, rank.seat.rank == 0);
    let mut finding = Finding::passed();
    for seed in 1..=2 {
        let mut own = tensors(rank, device, if is_sender { seed } else { 0 }, 3)?;
        let owner = is_sender.then(|| client.put_with(&own, options)).transpose()?;
        let handle = rank.swap(&owner.as_ref().map(|owner| owner.handle().clone()))?.swap_remove(0);
        if !is_sender {
            let (handle, before) = (handle.context("no handle came")?, count(client.stats()));
            let time = seconds(|| client.get_into(&handle, &mut own))?;
            compare_all(rank, &own, seed)?;
            finding = match count(client.stats()) > before {
                true => Finding::moved(rank.bytes(), time),
                false => Finding::skipped("the bytes came by another route"),
            };
        }
        rank.meet()?;
    }
    Ok(finding)
}
