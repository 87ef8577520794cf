//! What a reader copies out of each rank's part.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ascend_tensor::cpu::{in_parallel, threads};
use reshard::{Move, Piece, Planner, Replicas};
use uuid::Uuid;
use yr_transport::Client;

use super::index::Entry;
use super::{INDEX, Part, Request, hash_index};
use crate::copy::Job;
use crate::description::hash;
use crate::equality::{Tie, digest};
use crate::{Result, coverage, invalid, malformed};

#[derive(Debug)]
pub(super) struct Plan {
    /// See [`Plan::inputs`].
    pub(super) inputs: u64,
    /// For each rank, the copies out of each chunk.
    pub(super) ranks: Vec<BTreeMap<usize, Vec<Job>>>,
    ties: Vec<Tie>,
    /// An error if the target is only one stage of the model.
    pub(super) coverage: Result<()>,
}

impl Plan {
    /// A hash of all that a plan is made from.
    pub(super) fn inputs(parts: &[Part], request: Request) -> u64 {
        let indexes: Vec<_> = parts.iter().map(|part| &part.index_hash).collect();
        hash(&(indexes, request.binding.fingerprint, request.cast))
    }

    pub(super) fn new(client: &Client, parts: &[Part], request: Request) -> Result<Self> {
        let target = &request.binding.description;
        let wanted: HashSet<_> =
            target.tensors.iter().flat_map(|one| one.pieces()).map(Piece::name).collect();
        let read_index = |part: &Part| {
            let index = client.get_some(&part.object, [INDEX])?;
            let json = index.as_slice()[0].as_bytes()?;
            if hash_index(json) != part.index_hash {
                return Err(malformed("an index has another hash than its part states"));
            }
            let entries: Vec<Entry> = serde_json::from_slice(json).map_err(malformed)?;
            let is_wanted =
                |entry: &Entry| entry.pieces.iter().any(|one| wanted.contains(one.name()));
            let (mut entries, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_wanted);
            let not_held = others.iter().flat_map(|entry| &entry.pieces).map(Piece::name);
            let coverage = coverage::check_no_stage(target, not_held);
            let tensors = entries.iter_mut().map(Entry::take_tensor).collect::<Result<Vec<_>>>()?;
            Ok((entries, tensors, coverage))
        };
        let indexes = in_parallel(threads(), parts.iter(), read_index);
        let indexes = indexes.into_iter().collect::<Result<Vec<_>>>()?;
        let entry = |copy: &Move| &indexes[copy.source].0[copy.from_tensor];
        let job = |copy: Move| {
            let Entry { chunk, byte_offset, dtype, .. } = *entry(&copy);
            let (to, mut block) = ((copy.to_tensor, target.dtypes[copy.to_tensor]), copy.block);
            block.from.start += byte_offset as usize / dtype.size();
            Job { from: (chunk, dtype), to, block }
        };

        // Readers don't know of each other, so chance spreads them over the replicas.
        let replicas = Replicas::Nth(Uuid::new_v4().as_u128() as usize);
        let mut planner =
            Planner::new(indexes.iter().map(|(_, tensors, _)| &tensors[..])).map_err(invalid)?;
        let mut ranks = vec![BTreeMap::<_, Vec<_>>::new(); parts.len()];
        for copy in planner.plan(&target.tensors, replicas).map_err(invalid)? {
            target.check_dtype(&copy, entry(&copy).dtype, request.cast)?;
            ranks[copy.source].entry(entry(&copy).chunk).or_default().push(job(copy));
        }
        Ok(Self {
            inputs: Self::inputs(parts, request),
            ranks,
            ties: Tie::all(&mut planner, &target.tensors, job)?,
            coverage: indexes.iter().try_for_each(|(.., coverage)| coverage.clone()),
        })
    }

    /// Fails if two names that are tied in the target have different values in these parts.
    pub(super) fn check_ties(&self, client: &Client, parts: &[Part]) -> Result<()> {
        let side = |jobs: &[(usize, Job)]| {
            let chunks: BTreeSet<_> = jobs.iter().map(|(rank, job)| (*rank, job.from.0)).collect();
            let chunks = Vec::from_iter(chunks);
            chunks.chunk_by(|a, b| a.0 == b.0).try_fold(0u64, |sum, chunks| -> Result<_> {
                let rank = chunks[0].0;
                let names = chunks.iter().map(|(_, chunk)| chunk.to_string());
                let got = client.get_some(&parts[rank].object, names)?;
                let own = jobs.iter().filter(|(source, _)| *source == rank).map(|(_, job)| {
                    let place = chunks.partition_point(|(_, chunk)| *chunk < job.from.0);
                    Job { from: (place, job.from.1), ..job.clone() }
                });
                let own = digest(&Vec::from_iter(got.as_slice()), &Vec::from_iter(own))?;
                Ok(sum.wrapping_add(own))
            })
        };
        let check = |tie: &Tie| tie.check(side(&tie.sides[0])?.wrapping_sub(side(&tie.sides[1])?));
        self.ties.iter().try_for_each(check)
    }
}
