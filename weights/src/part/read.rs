//! Fills a process's tensors from every rank's part of one version.
//!
//! 1. Plan from the parts' indexes, unless they and the tensors' description are as last time.
//! 2. For each chunk that the plan reads, decide whether its changes will do. They will if the
//!    tensors hold the part's base, still have the checksums that they had then, and the changes
//!    pass their own.
//! 3. Get those changes, and the other chunks. What has been got stays in place even if it is
//!    deleted, so nothing can go missing from here on.
//! 4. Write, and take the tensors' new checksums.
//!
//! So a refusal, or a part that is gone, leaves the tensors as they were.

use std::collections::{BTreeMap, BTreeSet};

use ascend_tensor::cpu::{TASK_BYTES, in_parallel, threads};
use ascend_tensor::{DType, Tensor};
use reshard::Block;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;
use uuid::Uuid;
use yr_transport::{Client, Handle};

use super::Part;
use super::changes::{self, Changes};
use super::plan::Plan;
use crate::Result;
use crate::copy::parallel::{self, Write};
use crate::copy::{self, Job, bytes_of, device};
use crate::description::{Binding, address, hash};

/// What has been written into one process's tensors so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// How often the tensors began to be overwritten.
    pub writes: u64,
    /// The bytes of weights and of changes that were read for that.
    pub bytes_read: u64,
    /// How many plans that took. One serves until a layout changes.
    pub plans: u64,
    /// The bytes that an NPU copied by itself, from device memory or the store's registered pages.
    #[serde(default)]
    pub bytes_by_device: u64,
}

/// Reads parts into one process's tensors, and remembers which those hold.
#[derive(Debug, Default)]
pub struct Reader {
    plan: Option<Plan>,
    held: Option<Held>,
    /// What it has done.
    pub stats: Stats,
}

/// How to fill the tensors.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// What they hold.
    pub binding: &'a Binding,
    /// What float32 may be cast to.
    pub cast: Option<DType>,
    /// Whether nothing else has written them since the last read, which then need not be repeated.
    pub trusts_targets: bool,
    /// Whether to refuse a target that is only one stage of the model.
    pub needs_whole_model: bool,
}

#[derive(Debug)]
struct Held {
    /// A hash of the plan's inputs and of the tensors' addresses.
    place: u64,
    parts: Vec<Uuid>,
    /// Of each tensor, if changes are expected.
    checksums: Vec<Option<u64>>,
}

/// A chunk or its changes, with the copies to make from it.
struct Got<'a> {
    bytes: Tensor,
    is_changes: bool,
    jobs: &'a [Job],
    /// How many of its bytes those read.
    read: usize,
}

impl Reader {
    /// For when something else has written the tensors.
    pub fn forget(&mut self) {
        self.held = None;
    }

    /// Whether the tensors hold all of what was read last.
    pub(crate) fn is_whole(&self) -> bool {
        self.held.is_some()
    }

    /// Takes the parts in the order of their ranks. `before_writing` is called once all that is
    /// needed has been got, and its error ends the read. A process that was frozen starts over.
    pub fn read(
        &mut self,
        client: &Client,
        parts: &[Part],
        request: Request,
        targets: &mut [&mut Tensor],
        mut before_writing: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let writes = self.stats.writes;
        let outcome = client.without_pause(|| {
            // A try that is repeated may have written wrong bytes.
            if self.stats.writes != writes {
                self.forget();
            }
            self.read_once(client, parts, request, targets, &mut before_writing)
        });
        if outcome.is_err() && self.stats.writes != writes {
            self.forget();
        }
        outcome
    }

    fn read_once(
        &mut self,
        client: &Client,
        parts: &[Part],
        request: Request,
        targets: &mut [&mut Tensor],
        before_writing: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let inputs = Plan::inputs(parts, request);
        let plan = match &mut self.plan {
            Some(plan) if plan.inputs == inputs => plan,
            stale => {
                let plan = Plan::new(client, parts, request)?;
                self.stats.plans += 1;
                stale.insert(plan)
            }
        };
        if request.needs_whole_model {
            plan.coverage.clone()?;
        }
        let addresses: Vec<_> = targets.iter().map(|tensor| address(tensor)).collect();
        let (place, ids) = (hash(&(inputs, addresses)), parts.iter().map(|part| part.id).collect());
        let held = self.held.as_ref().filter(|held| held.place == place);
        if request.trusts_targets && held.is_some_and(|held| held.parts == ids) {
            return before_writing();
        }
        plan.check_ties(client, parts)?;

        let has_base =
            |rank: usize| held.is_some_and(|held| parts[rank].base == Some(held.parts[rank]));
        let mut is_intact = vec![false; targets.len()];
        if let Some(held) = held.filter(|_| (0..parts.len()).any(has_base)) {
            for ((is_intact, then), now) in
                is_intact.iter_mut().zip(&held.checksums).zip(checksums(targets))
            {
                *is_intact = now.is_some() && now == *then;
            }
        }
        let got = in_parallel(threads(), plan.ranks.iter().enumerate(), |(rank, chunks)| {
            let can_patch =
                |job: &Job| has_base(rank) && job.from.1 == job.to.1 && is_intact[job.to.0];
            get(client, &parts[rank], chunks, can_patch)
        });
        let got: Vec<Got> =
            got.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let (patches, chunks): (Vec<_>, Vec<_>) = got.iter().partition(|got| got.is_changes);
        let mut jobs = Vec::new();
        for (place, chunk) in chunks.iter().enumerate() {
            for job in chunk.jobs {
                job.check_bounds(Some(&chunk.bytes), Some(targets[job.to.0]))?;
                jobs.push(Job { from: (place, job.from.1), ..job.clone() });
            }
        }

        before_writing()?;
        self.held = None;
        self.stats.writes += 1;
        let chunks: Vec<_> = chunks.iter().map(|chunk| &chunk.bytes).collect();
        self.stats.bytes_by_device += copy::copy(&chunks, targets, &jobs)?;
        patch(&patches, targets)?;
        self.stats.bytes_read += got.iter().map(|got| got.read as u64).sum::<u64>();
        let expects_changes = parts.iter().any(|part| part.deltas);
        let checksums = if expects_changes { checksums(targets) } else { Vec::new() };
        self.held = Some(Held { place, parts: ids, checksums });
        Ok(())
    }
}

/// Gets each chunk's changes if those will do for all its jobs, and otherwise the chunk.
fn get<'a>(
    client: &Client,
    part: &Part,
    chunks: &'a BTreeMap<usize, Vec<Job>>,
    can_patch: impl Fn(&Job) -> bool,
) -> Result<Vec<Got<'a>>> {
    let get_some = |object: &Handle, chunks: &[usize]| -> Result<_> {
        let names = chunks.iter().map(usize::to_string);
        Ok(if chunks.is_empty() { Vec::new() } else { client.get_some(object, names)?.into_vec() })
    };
    let (mut got, mut lacking) = (Vec::new(), chunks.keys().copied().collect::<BTreeSet<_>>());
    let ends = part.changes.iter().skip(1).map(|next| next.first_chunk).chain([usize::MAX]);
    for (changes, end) in part.changes.iter().zip(ends) {
        let within = chunks.range(changes.first_chunk..).take_while(|(chunk, _)| **chunk < end);
        let wanted: Vec<_> = within
            .filter(|(_, jobs)| jobs.iter().all(&can_patch))
            .map(|(chunk, _)| *chunk)
            .collect();
        // Whatever keeps the changes from us, the chunks may yet be there.
        for (chunk, bytes) in
            wanted.iter().zip(get_some(&changes.object, &wanted).unwrap_or_default())
        {
            let jobs = &chunks[chunk];
            let spans = jobs
                .iter()
                .map(|Job { from, block, .. }| bytes_of(&block.from, &block.extent, from.1.size()));
            let stretches: BTreeSet<_> = spans.flat_map(changes::stretches).collect();
            let changes = Changes(bytes.as_bytes()?);
            if let Some(read) = stretches.into_iter().map(|one| changes.check(one)).sum() {
                lacking.remove(chunk);
                got.push(Got { bytes, is_changes: true, jobs, read });
            }
        }
    }
    let lacking = Vec::from_iter(lacking);
    for (chunk, bytes) in lacking.iter().zip(get_some(&part.object, &lacking)?) {
        let jobs = &chunks[chunk];
        got.push(Got {
            bytes,
            is_changes: false,
            jobs,
            read: jobs.iter().map(Job::bytes_read).sum(),
        });
    }
    Ok(got)
}

fn patch(patches: &[&Got], targets: &mut [&mut Tensor]) -> Result<()> {
    let (mut writes, mut is_written) = (Vec::new(), vec![false; targets.len()]);
    for got in patches {
        let changes = Changes(got.bytes.as_bytes()?);
        for Job { to: (place, dtype), block, .. } in got.jobs {
            let (target, size) = (&mut *targets[*place], dtype.size());
            for mut block in block.split(TASK_BYTES / size, TASK_BYTES / size) {
                let bytes = bytes_of(&block.to, &block.extent, size);
                block.to.start = 0;
                if target.is_cpu() {
                    is_written[*place] = true;
                    writes.push(Write { buffer: *place, bytes, task: (changes, block, size) });
                } else {
                    let mut window = device::read(target, bytes.clone())?.into_owned();
                    changes.apply(&block, size, &mut window);
                    device::write(target, bytes, |to| to.write_bytes(&window))?;
                }
            }
        }
    }
    let apply = |(changes, block, size): &(Changes, Block, usize), bytes: &mut [u8]| {
        changes.apply(block, *size, bytes);
    };
    parallel::write(copy::host_bytes(targets, &is_written)?, writes, apply);
    Ok(())
}

/// Each tensor's checksum, or `None` if it can't be read.
fn checksums(tensors: &[&mut Tensor]) -> Vec<Option<u64>> {
    let windows = tensors.iter().enumerate().flat_map(|(place, tensor)| {
        (0..tensor.byte_len()).step_by(TASK_BYTES).map(move |start| (place, &**tensor, start))
    });
    let hashes = in_parallel(threads(), windows, |(place, tensor, start)| {
        let bytes = device::read(tensor, start..tensor.byte_len().min(start + TASK_BYTES));
        (place, bytes.ok().map(|bytes| XxHash3_64::oneshot_with_seed(start as u64, &bytes)))
    });
    let mut sums = vec![Some(0u64); tensors.len()];
    for (place, hash) in hashes {
        sums[place] = sums[place].zip(hash).map(|(sum, hash)| sum.wrapping_add(hash));
    }
    sums
}
