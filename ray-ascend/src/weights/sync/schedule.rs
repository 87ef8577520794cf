//! From the actors' descriptions to what each does in each round.

use std::collections::{BTreeSet, HashMap, HashSet};

use ray_ascend_weights::internals::{Description, Job, Packer, Tie};
use reshard::{Block, Move, Piece, Planner, Replicas, View};
use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result};

/// The targets that have one description.
pub(super) struct Kind {
    /// One of them, by its place in the caller's list.
    pub(super) place: usize,
    /// All of them, by their numbers among the targets that take part.
    pub(super) numbers: Vec<usize>,
    pub(super) description: Description,
}

/// One actor's share of a plan.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Schedule {
    pub(super) rounds: usize,
    /// The size of the largest bucket of any source.
    pub(super) largest_bucket: usize,
    /// What it writes or reads, in the order of their rounds, sources and numbers.
    pub(super) segments: Vec<Segment>,
    /// In a source, the dtype that each tensor is stored as for deltas.
    pub(super) stored: Vec<DType>,
    /// In a source, what must be compared before each sync.
    pub(super) ties: Vec<Tie>,
}

/// What one source sends in one round to one set of targets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Segment {
    pub(super) round: usize,
    pub(super) source: usize,
    /// Its place in the bucket.
    pub(super) number: usize,
    pub(super) bytes: usize,
    /// In a source, the numbers of those targets.
    pub(super) readers: Vec<usize>,
    /// Between the actor's tensors and the bucket, in which this segment is tensor `number`.
    pub(super) jobs: Vec<Job>,
}

/// A schedule for each source, and one for each kind of target.
pub(super) struct Plan {
    pub(super) sources: Vec<Schedule>,
    pub(super) targets: Vec<Schedule>,
}

/// A copy that a kind of target needs from a source, and the dtype that it travels as.
struct Wish {
    kind: usize,
    dtype: DType,
    copy: Move,
}

impl Schedule {
    pub(super) fn round(&self, round: usize) -> &[Segment] {
        let later = &self.segments[self.segments.partition_point(|one| one.round < round)..];
        &later[..later.partition_point(|one| one.round == round)]
    }
}

impl Wish {
    /// Wishes that agree in this are for the same bytes.
    fn bytes(&self) -> (usize, usize, &[usize], &[usize], DType) {
        let Move { from_tensor, block: Block { from, extent, .. }, .. } = &self.copy;
        (*from_tensor, from.start, &from.strides, extent, self.dtype)
    }
}

impl Plan {
    pub(super) fn new(
        sources: &[Description],
        kinds: &[Kind],
        cast: Option<DType>,
        bucket_bytes: usize,
    ) -> Result<Self> {
        let mut planner = Planner::new(sources.iter().map(|source| &source.tensors[..]))?;
        let mut wishes: Vec<Vec<Wish>> = sources.iter().map(|_| Vec::new()).collect();
        let mut ties = Vec::new();
        for (kind, Kind { place, description, .. }) in kinds.iter().enumerate() {
            let in_target = |error: &dyn std::fmt::Display| {
                Error::invalid(format!("in target {place}, {error}"))
            };
            let moves = planner.plan(&description.tensors, Replicas::Balanced);
            for copy in moves.map_err(|error| in_target(&error))? {
                let sent = sources[copy.source].dtypes[copy.from_tensor];
                description.check_dtype(&copy, sent, cast).map_err(|error| in_target(&error))?;
                wishes[copy.source].push(Wish {
                    kind,
                    dtype: description.dtypes[copy.to_tensor],
                    copy,
                });
            }
            let job = |Move { source, from_tensor, to_tensor, block, .. }| Job {
                from: (from_tensor, sources[source].dtypes[from_tensor]),
                to: (to_tensor, description.dtypes[to_tensor]),
                block,
            };
            ties.extend(Tie::all(&mut planner, &description.tensors, job)?);
        }

        let mut plan =
            Self { sources: Vec::new(), targets: vec![Schedule::default(); kinds.len()] };
        let uncast = wanted_as_float32(kinds);
        for (source, wishes) in sources.iter().zip(wishes) {
            let segments = plan.pack(source, kinds, wishes, Packer::new(bucket_bytes));
            let stored = stored_dtypes(source, cast, &uncast);
            plan.sources.push(Schedule {
                segments,
                stored,
                ties: ties.clone(),
                ..Schedule::default()
            });
        }
        let buckets =
            plan.sources.iter().flat_map(|one| one.segments.chunk_by(|a, b| a.round == b.round));
        let sizes =
            buckets.map(|bucket| (bucket[0].round + 1, bucket.iter().map(|one| one.bytes).sum()));
        let (rounds, largest) =
            sizes.fold((0, 0), |most, one| (most.0.max(one.0), usize::max(most.1, one.1)));
        for schedule in plan.sources.iter_mut().chain(&mut plan.targets) {
            (schedule.rounds, schedule.largest_bucket) = (rounds, largest);
            schedule.segments.sort_by_key(|one| (one.round, one.source, one.number));
        }
        Ok(plan)
    }

    /// Gives the next source's segments, and adds them to the schedules of those who read them.
    fn pack(
        &mut self,
        from: &Description,
        kinds: &[Kind],
        mut wishes: Vec<Wish>,
        mut packer: Packer,
    ) -> Vec<Segment> {
        let (source, mut segments) = (self.sources.len(), Vec::<Segment>::new());
        // For each audience of this round, its segment's place here and in each kind's schedule.
        let mut open = HashMap::<Vec<usize>, (usize, Vec<usize>)>::new();
        wishes.sort_by(|a, b| a.bytes().cmp(&b.bytes()));
        for same in wishes.chunk_by(|a, b| a.bytes() == b.bytes()) {
            let Wish { dtype, copy: Move { from_tensor, ref block, .. }, .. } = same[0];
            let mut audience: Vec<_> = same.iter().map(|wish| wish.kind).collect();
            audience.dedup();
            for tile in packer.place(&block.extent, dtype) {
                let round = tile.buffer;
                if segments.last().is_some_and(|last| last.round != round) {
                    open.clear();
                }
                let number = open.len();
                let (own, theirs) = open.entry(audience.clone()).or_insert_with(|| {
                    let empty = Segment {
                        round,
                        source,
                        number,
                        bytes: 0,
                        readers: Vec::new(),
                        jobs: Vec::new(),
                    };
                    let add = |&kind: &usize| {
                        self.targets[kind].segments.push(empty.clone());
                        self.targets[kind].segments.len() - 1
                    };
                    let theirs = audience.iter().map(add).collect();
                    let readers: BTreeSet<_> =
                        audience.iter().flat_map(|&kind| &kinds[kind].numbers).collect();
                    segments
                        .push(Segment { readers: readers.into_iter().copied().collect(), ..empty });
                    (segments.len() - 1, theirs)
                });

                let segment = &mut segments[*own];
                let (in_bucket, packed) = (
                    (segment.number, dtype),
                    View::dense(segment.bytes / dtype.size(), &tile.extent),
                );
                let tile_of = |from, to| Block { extent: tile.extent.clone(), from, to };
                segment.bytes += tile.bytes;
                segment.jobs.push(Job {
                    from: (from_tensor, from.dtypes[from_tensor]),
                    to: in_bucket,
                    block: tile_of(block.from.starting_at(&tile.offset), packed.clone()),
                });
                for (wishes, &place) in same.chunk_by(|a, b| a.kind == b.kind).zip(&*theirs) {
                    let read = &mut self.targets[wishes[0].kind].segments[place];
                    read.bytes = segment.bytes;
                    read.jobs.extend(wishes.iter().map(|Wish { copy, .. }| Job {
                        from: in_bucket,
                        to: (copy.to_tensor, dtype),
                        block: tile_of(packed.clone(), copy.block.to.starting_at(&tile.offset)),
                    }));
                }
            }
        }
        segments
    }
}

/// The names of the checkpoint's tensors that some target holds in float32.
fn wanted_as_float32(kinds: &[Kind]) -> HashSet<&str> {
    let tensors =
        kinds.iter().flat_map(|kind| kind.description.tensors.iter().zip(&kind.description.dtypes));
    let uncast = tensors.filter(|(_, dtype)| **dtype == DType::F32);
    uncast.flat_map(|(tensor, _)| tensor.pieces()).map(Piece::name).collect()
}

fn stored_dtypes(source: &Description, cast: Option<DType>, uncast: &HashSet<&str>) -> Vec<DType> {
    let stored = source.tensors.iter().zip(&source.dtypes).map(|(tensor, &dtype)| {
        let is_kept = tensor.pieces().iter().any(|piece| uncast.contains(piece.name()));
        cast.filter(|_| dtype == DType::F32 && !is_kept).unwrap_or(dtype)
    });
    stored.collect()
}

/// Fails if a target lacks a tensor of the source, under all of the names that it is tied to.
pub(super) fn check_all_are_wanted(source: &Description, kinds: &[Kind]) -> Result<()> {
    for Kind { place, description, .. } in kinds {
        let held: HashSet<_> =
            description.tensors.iter().flat_map(|one| one.pieces()).map(Piece::name).collect();
        let mut tensors = source.tensors.iter().zip(&source.dtypes);
        if let Some((tensor, dtype)) =
            tensors.find(|(one, _)| !one.pieces().iter().any(|piece| held.contains(piece.name())))
        {
            return Err(Error::invalid(format!(
                "the source has {:?} as {dtype}{:?} where target {place} has no more of that name. \
                 Register the same model in both, or use `send_from` to send some of it",
                tensor.name(),
                tensor.shape()
            )));
        }
    }
    Ok(())
}
