//! Gets the parts' indexes, and then the chunks that a plan reads or their changes, from any host.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::OnceLock;

use ascend_tensor::Tensor;
use ascend_tensor::cpu::{threads, try_in_parallel};
use yr_transport::{Arrangement, Client, OpenObject};

use super::audience::Wish;
use super::changes::{self, Changes};
use super::plan::{Chunk, Plan, merged, read_span};
use super::{Part, Request, index};
use crate::Result;
use crate::copy::Job;
use crate::description::hash;
use crate::equality::{Tie, digest};

/// A plan, with what it knows of the parts that it serves for.
#[derive(Debug)]
pub(super) struct Prepared {
    /// See [`Prepared::inputs`].
    pub(super) inputs: u64,
    pub(super) plan: Plan,
    /// For each rank. Parts with the same index have the same.
    arrangements: Vec<Option<Arrangement>>,
}

impl Prepared {
    /// A hash of all that a plan is made from.
    pub(super) fn inputs(parts: &[Part], request: Request) -> u64 {
        let hashes = Vec::from_iter(parts.iter().map(|part| &part.hashes));
        let has_sections = hashes.iter().any(|one| one.directory_hash.is_some());
        let reads_all = has_sections && request.reads_all_names;
        hash(&(hashes, reads_all, request.binding.fingerprint, request.cast))
    }

    pub(super) fn new(client: &Client, parts: &[Part], request: Request) -> Result<Self> {
        let target = &request.binding.description;
        let wish = Wish::of(target);
        let read = try_in_parallel(threads(), parts, |part| -> Result<_> {
            let object = client.open(&part.object)?;
            let get = |name: &str, ranges: Option<&[_]>| get_bytes(&object, name, ranges);
            let found = index::read(&part.hashes, &wish, request.reads_all_names, get)?;
            Ok((found, object.arrangement()))
        });
        let (found, arrangements) = read?.into_iter().unzip();
        let plan = Plan::new(target, request.cast, wish, found)?;
        Ok(Self { inputs: Self::inputs(parts, request), plan, arrangements })
    }
}

fn get_bytes(object: &OpenObject, name: &str, ranges: Option<&[Range<usize>]>) -> Result<Tensor> {
    ranges.map_or_else(|| object.bytes(name), |ranges| object.some_bytes(name, ranges))
}

/// The parts that a plan needs, by their ranks.
pub(super) struct Sources<'a> {
    client: &'a Client,
    ranks: BTreeMap<usize, Source<'a>>,
}

struct Source<'a> {
    part: &'a Part,
    main: OpenObject<'a>,
    /// `None` for one that can't be had. Whatever keeps it from us, the chunks may yet be there.
    changes: Vec<OnceLock<Option<OpenObject<'a>>>>,
}

/// A chunk of a rank's part.
pub(super) struct Wanted<'a> {
    pub(super) rank: usize,
    pub(super) chunk: &'a Chunk,
    /// Whether its changes would do.
    can_patch: bool,
}

/// A chunk or its changes, with the copies to make from it.
pub(super) struct Got<'a> {
    pub(super) bytes: Tensor,
    pub(super) is_changes: bool,
    pub(super) jobs: &'a [Job],
    /// How many of its bytes those read.
    pub(super) read: usize,
}

/// A plan's chunks, taking turns among the ranks. Replicas, which relay to each other, start from
/// the same rank, and other workers from another.
pub(super) fn wanted(
    plan: &Plan,
    can_patch: impl Fn(usize, &Job) -> bool,
) -> impl Iterator<Item = Wanted<'_>> {
    let (ranks, turns) = (plan.ranks.len(), plan.ranks.iter().map(Vec::len).max().unwrap_or(0));
    let places = (0..turns).flat_map(move |turn| (0..ranks).map(move |place| (turn, place)));
    places.filter_map(move |(turn, place)| {
        let rank = (place + plan.wish.id as usize % ranks) % ranks;
        let chunk = plan.ranks[rank].get(turn)?;
        Some(Wanted { rank, chunk, can_patch: chunk.jobs.iter().all(|job| can_patch(rank, job)) })
    })
}

impl<'a> Sources<'a> {
    /// Fails if a part is gone or out of reach.
    pub(super) fn open(client: &'a Client, parts: &'a [Part], prepared: &Prepared) -> Result<Self> {
        let Prepared { plan, arrangements, .. } = prepared;
        let tied = plan.ties.iter().flat_map(|tie| tie.sides.iter().flatten());
        let read = (0..parts.len()).filter(|&rank| !plan.ranks[rank].is_empty());
        let needed = BTreeSet::from_iter(read.chain(tied.map(|(rank, _)| *rank)));
        let ranks = try_in_parallel(threads(), needed, |rank| -> Result<_> {
            let part = &parts[rank];
            let changes = part.changes.iter().map(|_| OnceLock::new()).collect();
            let main = client.open_as(&part.object, arrangements[rank].as_ref())?;
            Ok((rank, Source { part, main, changes }))
        });
        Ok(Self { client, ranks: ranks?.into_iter().collect() })
    }

    /// Whether a rank's chunks have yet to come from another host.
    pub(super) fn is_remote(&self, rank: usize) -> bool {
        self.ranks.get(&rank).is_some_and(|source| source.main.is_remote())
    }

    /// The chunk's changes if those would do and pass their checks, and otherwise the chunk.
    pub(super) fn get<'c>(&self, Wanted { rank, chunk, can_patch }: Wanted<'c>) -> Result<Got<'c>> {
        let (source, name) = (&self.ranks[&rank], chunk.number.to_string());
        let jobs = &chunk.jobs[..];
        if can_patch && let Some((bytes, read)) = source.changes(self.client, chunk, &name) {
            return Ok(Got { bytes, is_changes: true, jobs, read });
        }
        let bytes = get_bytes(&source.main, &name, chunk.ranges.as_deref())?;
        Ok(Got { bytes, is_changes: false, jobs, read: chunk.bytes_read() })
    }

    /// Fails if two names that are tied in the target have different values in these parts.
    pub(super) fn check_tie(&self, tie: &Tie) -> Result<()> {
        let side = |jobs: &[(usize, Job)]| {
            let mut chunks = BTreeMap::<_, Vec<_>>::new();
            for (rank, job) in jobs {
                let own = Job { from: (0, job.from.1), ..job.clone() };
                chunks.entry((rank, job.from.0)).or_default().push(own);
            }
            chunks.into_iter().try_fold(0u64, |sum, ((rank, chunk), jobs)| -> Result<_> {
                let ranges = merged(&jobs, |_| false);
                let bytes = self.ranks[rank].main.some_bytes(&chunk.to_string(), &ranges)?;
                Ok(sum.wrapping_add(digest(&[&bytes], &jobs)?))
            })
        };
        tie.check(side(&tie.sides[0])?.wrapping_sub(side(&tie.sides[1])?))
    }
}

impl<'a> Source<'a> {
    /// With the bytes of them that the chunk's jobs read.
    fn changes(&self, client: &'a Client, chunk: &Chunk, name: &str) -> Option<(Tensor, usize)> {
        let objects = &self.part.changes;
        let place = objects.iter().rposition(|object| object.first_chunk <= chunk.number)?;
        let object = self.changes[place].get_or_init(|| client.open(&objects[place].object).ok());
        let bytes = object.as_ref()?.bytes(name).ok()?;
        let spans = chunk.jobs.iter().map(read_span);
        let stretches = BTreeSet::from_iter(spans.flat_map(changes::stretches));
        let changes = Changes(bytes.as_bytes().ok()?);
        let read = stretches.into_iter().map(|one| changes.check(one)).sum::<Option<_>>()?;
        Some((bytes, read))
    }
}
