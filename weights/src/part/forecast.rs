//! Works out a job's traffic from its layouts alone, with the real packer and planner.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use ascend_tensor::cpu::{threads, try_in_parallel};
use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use serde::Serialize;

use super::audience::Wish;
use super::index::{self, Hashes, INDEX};
use super::packing::Packing;
use super::plan::Plan;
use crate::description::Description;
use crate::{Result, invalid};

/// A part takes less than this in the catalog, which lists two versions.
const LISTED_BYTES: u64 = 2 * 320;

/// What crosses the links for a version whose trainers have heard all the workers, where no trainer
/// shares a host with a worker, and every relay works.
#[derive(Debug, Serialize)]
pub struct Forecast {
    /// In the order of their ranks.
    pub workers: Vec<Traffic>,
    /// What reaches each host of workers.
    pub worker_hosts: Vec<Traffic>,
    /// What leaves each host of trainers.
    pub trainer_hosts: Vec<Traffic>,
}

/// That of one process or host.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Traffic {
    /// The weights that it has. For a host, an element counts once for each process that has it.
    pub held_bytes: u64,
    /// The weights that cross its link.
    pub moved_bytes: u64,
    /// For those weights, and to see that each trainer's part is there.
    pub requests: u64,
    /// The most of the catalog that it reads in one look.
    pub record_bytes: u64,
    /// The indexes that it reads when a layout has changed.
    pub index_bytes: u64,
}

/// A request for some of a trainer's chunk.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Fetch {
    trainer: usize,
    chunk: usize,
    bytes: Range<usize>,
    /// The worker, for a request that no other shares.
    only_for: Option<usize>,
}

impl Forecast {
    /// For weights of one dtype, and hosts that each have so many ranks in a row.
    pub fn new(
        trainers: &[Layout],
        workers: &[Layout],
        dtype: DType,
        on_host: usize,
    ) -> Result<Self> {
        if on_host == 0 {
            return Err(invalid("a host has no ranks. Give it at least one"));
        }
        let describe = |layout: &Layout| {
            let tensors = layout.tensors().to_vec();
            Description { dtypes: vec![dtype; tensors.len()], tensors }
        };
        let mut wishes = Vec::from_iter(workers.iter().map(|one| Wish::of(&describe(one))));
        wishes.sort_by_key(|wish| wish.id);
        wishes.dedup_by_key(|wish| wish.id);
        let parts = try_in_parallel(threads(), trainers, |layout| {
            let description = describe(layout);
            Packing::new(&description, &description.dtypes, &wishes).map(StoredIndex::new)
        })?;
        let pulls = try_in_parallel(threads(), workers.iter().enumerate(), |(rank, layout)| {
            pull(rank, &describe(layout), &parts)
        })?;

        let worker_hosts = pulls.chunks(on_host).map(|pulls| {
            let distinct = HashSet::<_>::from_iter(pulls.iter().flat_map(|(_, fetches)| fetches));
            let mut host = Traffic::default();
            for (own, fetches) in pulls {
                host.held_bytes += own.held_bytes;
                host.requests += own.requests - fetches.len() as u64;
                host.record_bytes += own.record_bytes;
                host.index_bytes += own.index_bytes;
            }
            distinct.into_iter().for_each(|fetch| host.count(fetch));
            host
        });
        let host_of = |layouts: &[Layout]| {
            let held_bytes = layouts.iter().map(|one| held_bytes(&describe(one))).sum();
            Traffic { held_bytes, ..Traffic::default() }
        };
        let mut trainer_hosts = Vec::from_iter(trainers.chunks(on_host).map(host_of));
        for fetch in HashSet::<_>::from_iter(pulls.iter().flat_map(|(_, fetches)| fetches)) {
            trainer_hosts[fetch.trainer / on_host].count(fetch);
        }
        let workers = pulls.iter().map(|(traffic, _)| *traffic).collect();
        Ok(Self { workers, worker_hosts: worker_hosts.collect(), trainer_hosts })
    }
}

impl Traffic {
    fn count(&mut self, fetch: &Fetch) {
        self.moved_bytes += fetch.bytes.len() as u64;
        self.requests += 1;
    }
}

/// A part without its chunks.
struct StoredIndex {
    hashes: Hashes,
    index: Tensor,
    directory: Tensor,
}

impl StoredIndex {
    fn new(Packing { index: stored, .. }: Packing) -> Self {
        let hashes = stored.hashes();
        let directory = Tensor::from_owner(stored.directory.unwrap_or_default());
        Self { hashes, index: Tensor::from_owner(stored.index), directory }
    }
}

fn pull(rank: usize, target: &Description, parts: &[StoredIndex]) -> Result<(Traffic, Vec<Fetch>)> {
    let (wish, index_bytes) = (Wish::of(target), AtomicU64::new(0));
    let found = parts.iter().map(|part| {
        index::read(&part.hashes, &wish, false, |name, ranges| {
            let json = if name == INDEX { &part.index } else { &part.directory };
            let bytes =
                ranges.map_or(json.byte_len(), |ranges| ranges.iter().map(Range::len).sum());
            index_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
            Ok(json.clone())
        })
    });
    let found = found.collect::<Result<_>>()?;
    let plan = Plan::new(target, None, wish, found)?;

    let mut fetches = Vec::new();
    for (trainer, chunks) in plan.ranks.iter().enumerate() {
        for chunk in chunks {
            let fetch = |bytes, only_for| Fetch { trainer, chunk: chunk.number, bytes, only_for };
            match &chunk.ranges {
                None => fetches.push(fetch(0..chunk.size, None)),
                Some(ranges) => {
                    fetches.extend(ranges.iter().map(|one| fetch(one.clone(), Some(rank))))
                }
            }
        }
    }
    let mut traffic = Traffic {
        held_bytes: held_bytes(target),
        moved_bytes: 0,
        requests: plan.ranks.iter().filter(|chunks| !chunks.is_empty()).count() as u64,
        record_bytes: parts.len() as u64 * LISTED_BYTES,
        index_bytes: index_bytes.into_inner(),
    };
    fetches.iter().for_each(|fetch| traffic.count(fetch));
    Ok((traffic, fetches))
}

fn held_bytes(Description { tensors, dtypes }: &Description) -> u64 {
    let sizes = tensors.iter().zip(dtypes);
    sizes
        .map(|(tensor, dtype)| (tensor.shape().iter().product::<usize>() * dtype.size()) as u64)
        .sum()
}
