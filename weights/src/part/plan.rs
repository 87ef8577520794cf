//! What a reader fetches and copies out of each rank's part.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use ascend_tensor::DType;
use reshard::{Block, LocalTensor, Move, Piece, Planner, View};
use uuid::Uuid;

use super::audience::Wish;
use super::index::{Entry, Found};
use crate::copy::{Job, bytes_of};
use crate::description::Description;
use crate::equality::Tie;
use crate::names::{Prefix, Surplus};
use crate::{Result, coverage, invalid};

/// So many bytes cross a link in about the time of another request.
const WIDEST_GAP: usize = 64 << 10;
/// A chunk is fetched whole if no more than this part of it is wasted.
const WASTED_PART: usize = 16;

#[derive(Debug)]
pub(super) struct Plan {
    /// For each rank, the chunks to read, rising.
    pub(super) ranks: Vec<Vec<Chunk>>,
    pub(super) ties: Vec<Tie>,
    /// An error if the target is only one stage of the model.
    pub(super) coverage: Result<()>,
    /// The published tensors of which the target holds nothing, if every index was read whole.
    pub(super) not_taken: Option<Arc<BTreeSet<String>>>,
    pub(super) wish: Wish,
    /// The ranks whose parts were not cut for that.
    pub(super) unheard_by: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct Chunk {
    pub(super) number: usize,
    pub(super) size: usize,
    pub(super) jobs: Vec<Job>,
    /// The bytes to fetch from another host, if not all.
    pub(super) ranges: Option<Vec<Range<usize>>>,
}

/// One part's index, as it concerns one target.
struct Index {
    /// Those of the checkpoint's tensors that the target holds some of, and each as a tensor.
    entries: Vec<Entry>,
    tensors: Vec<LocalTensor>,
    /// The chunk and first byte of each other entry, rising.
    others: Vec<(usize, usize)>,
    chunk_sizes: HashMap<usize, usize>,
    coverage: Result<()>,
    is_heard: bool,
}

impl Plan {
    /// Takes what was `found` in each rank's index for the target's `wish`.
    pub(super) fn new(
        target: &Description,
        cast: Option<DType>,
        wish: Wish,
        mut found: Vec<Found>,
    ) -> Result<Self> {
        let target = &*align_names(target, &mut found)?;
        let names: HashSet<_> = target.pieces().map(Piece::name).collect();
        let (is_whole, mut not_taken) = (found.iter().all(|found| found.is_whole), BTreeSet::new());
        let indexes =
            found.into_iter().map(|found| Index::new(found, target, &names, &mut not_taken));
        let indexes = indexes.collect::<Result<Vec<_>>>()?;
        let entry = |copy: &Move| &indexes[copy.source].entries[copy.from_tensor];
        let job = |copy: Move| {
            let Entry { chunk, byte_offset, dtype, .. } = *entry(&copy);
            let (to, mut block) = ((copy.to_tensor, target.dtypes[copy.to_tensor]), copy.block);
            block.from.start += byte_offset as usize / dtype.size();
            Job { from: (chunk, dtype), to, block }
        };

        // Readers don't know of each other, so chance spreads them over the replicas.
        let replica = Uuid::new_v4().as_u128() as usize;
        let mut planner =
            Planner::new(indexes.iter().map(|index| &index.tensors[..])).map_err(invalid)?;
        planner.mention(not_taken.iter().map(String::as_str));
        let mut ranks = vec![BTreeMap::<_, Vec<_>>::new(); indexes.len()];
        for copy in planner.plan(&target.tensors, replica).map_err(invalid)? {
            target.check_dtype(&copy, entry(&copy).dtype, cast)?;
            ranks[copy.source].entry(entry(&copy).chunk).or_default().push(job(copy));
        }
        let ranks = ranks.into_iter().zip(&indexes).map(|(chunks, index)| {
            chunks.into_iter().map(|(number, jobs)| index.chunk(number, jobs)).collect()
        });
        Ok(Self {
            ranks: ranks.collect(),
            ties: Tie::all(&planner, &target.tensors, job)?,
            coverage: indexes.iter().try_for_each(|index| index.coverage.clone()),
            not_taken: is_whole.then(|| not_taken.into()),
            unheard_by: (0..indexes.len()).filter(|&rank| !indexes[rank].is_heard).collect(),
            wish,
        })
    }

    /// The copies from one set of the target's tensors to another, of just what the plan writes.
    pub(super) fn between_likes(&self, target: &Description) -> Vec<Job> {
        let mut written = vec![Vec::new(); target.tensors.len()];
        for Job { to, block, .. } in self.ranks.iter().flatten().flat_map(|chunk| &chunk.jobs) {
            written[to.0].push(Block { from: block.to.clone(), ..block.clone() });
        }
        let mut jobs = Vec::new();
        for (place, mut blocks) in written.into_iter().enumerate() {
            let elements: usize = target.tensors[place].shape().iter().product();
            if elements > 0 && blocks.iter().map(Block::elements).sum::<usize>() == elements {
                let whole = View::dense(0, &[elements]);
                blocks =
                    vec![Block { extent: [elements][..].into(), from: whole.clone(), to: whole }];
            }
            let side = (place, target.dtypes[place]);
            jobs.extend(blocks.into_iter().map(|block| Job { from: side, to: side, block }));
        }
        jobs
    }
}

impl Chunk {
    /// The bytes that its jobs read.
    pub(super) fn bytes_read(&self) -> usize {
        self.jobs.iter().map(Job::bytes_read).sum()
    }

    /// Whether one that is cut for the target would take fewer bytes or requests.
    pub(super) fn is_wasteful(&self) -> bool {
        self.ranges.is_some() || !is_nearly_all(self.bytes_read(), self.size)
    }
}

/// Takes DDP's prefix from the side that has it more.
fn align_names<'a>(target: &'a Description, found: &mut [Found]) -> Result<Cow<'a, Description>> {
    let stored = found.iter().flat_map(|one| &one.entries).flat_map(|entry| &entry.pieces);
    let surplus = Surplus::between(target.pieces().map(Piece::name), stored.map(Piece::name));
    if surplus.offered != Prefix::default() {
        let stored = found.iter_mut().flat_map(|one| &mut one.entries);
        stored.flat_map(|one| &mut one.pieces).for_each(|piece| surplus.offered.strip_piece(piece));
    }
    surplus.wanted.strip_description(target)
}

fn is_nearly_all(bytes: usize, size: usize) -> bool {
    size - size / WASTED_PART <= bytes
}

impl Index {
    fn new(
        found: Found,
        target: &Description,
        names: &HashSet<&str>,
        not_taken: &mut BTreeSet<String>,
    ) -> Result<Self> {
        let mut chunk_sizes = HashMap::new();
        for entry in &found.entries {
            let size = chunk_sizes.entry(entry.chunk).or_default();
            *size = entry.bytes().end.max(*size);
        }
        let is_wanted = |entry: &Entry| entry.pieces.iter().any(|one| names.contains(one.name()));
        let (mut entries, others): (Vec<_>, Vec<_>) =
            found.entries.into_iter().partition(is_wanted);
        let not_held = others.iter().flat_map(|entry| &entry.pieces).map(Piece::name);
        not_taken.extend(not_held.clone().map(str::to_owned));
        let coverage = coverage::check_no_stage(target, not_held);
        let mut others = Vec::from_iter(others.iter().map(|one| (one.chunk, one.bytes().start)));
        others.sort_unstable();
        let tensors = entries.iter_mut().map(Entry::take_tensor).collect::<Result<_>>()?;
        Ok(Self { entries, tensors, others, chunk_sizes, coverage, is_heard: found.is_heard })
    }

    /// It fetches no byte of a tensor of which the target holds nothing.
    fn chunk(&self, number: usize, jobs: Vec<Job>) -> Chunk {
        let has_other = |bytes: Range<usize>| {
            let next = self.others.partition_point(|&other| other < (number, bytes.start));
            self.others.get(next).is_some_and(|&other| other < (number, bytes.end))
        };
        let ranges = merged(&jobs, |gap| gap.len() <= WIDEST_GAP && !has_other(gap));
        let (size, fetched) = (self.chunk_sizes[&number], ranges.iter().map(Range::len).sum());
        let is_whole = !has_other(0..size) && is_nearly_all(fetched, size);
        Chunk { number, size, jobs, ranges: (!is_whole).then_some(ranges) }
    }
}

/// The bytes that the jobs read of their chunk, and the gaps that they `may_cross`, rising.
pub(super) fn merged(jobs: &[Job], may_cross: impl Fn(Range<usize>) -> bool) -> Vec<Range<usize>> {
    let mut ranges = Vec::from_iter(jobs.iter().map(read_span));
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end || may_cross(last.end..next.start);
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    ranges
}

/// From the first to the last byte that a job reads.
pub(super) fn read_span(Job { from, block, .. }: &Job) -> Range<usize> {
    bytes_of(&block.from, &block.extent, from.1.size())
}
