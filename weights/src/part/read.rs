//! Fills a process's tensors from every rank's part of one version.
//!
//! 1. Plan from the parts' indexes, unless they and the tensors' description are as last time.
//! 2. For each chunk that the plan reads, decide whether its changes will do. They will if the
//!    tensors hold the part's base, still have the checksums that they had then, and the changes
//!    pass their own.
//! 3. Get those changes, and the other chunks: all that are on this host, and a first
//!    [window](super::window) of the rest. What has been got stays in place even if it is deleted.
//! 4. Write, while the rest is fetched. Then take the tensors' new checksums.
//!
//! So a refusal leaves the tensors as they were. So does a part that is lost, unless it is on another
//! host and the writing has begun.

use std::collections::BTreeSet;
use std::sync::Arc;

use ascend_tensor::cpu::{TASK_BYTES, in_parallel, threads, try_in_parallel};
use ascend_tensor::{DType, Tensor};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;
use uuid::Uuid;
use yr_transport::Client;

use super::Part;
use super::changes::Changes;
use super::fetch::{Got, Prepared, Sources, wanted};
use super::plan::{Chunk, Plan};
use super::window::Window;
use crate::copy::parallel::{self, Write};
use crate::copy::{self, Job, bytes_of, device};
use crate::description::{Binding, Description, address, hash};
use crate::{Result, RouteBytes, coverage};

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
    /// The bytes that were received, and not pulled, by the route that they took.
    #[serde(default)]
    pub bytes_by_route: RouteBytes,
}

/// Reads parts into one process's tensors, and remembers which those hold.
#[derive(Debug, Default)]
pub struct Reader {
    prepared: Option<Arc<Prepared>>,
    held: Option<Held>,
    /// What it has done.
    pub stats: Stats,
}

/// How to fill the tensors.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// What they hold.
    pub binding: &'a Binding,
    /// What floats may be cast to.
    pub cast: Option<DType>,
    /// Whether nothing else has written them since the last read, which then need not be repeated.
    pub trusts_targets: bool,
    /// Whether to refuse a target that is only one stage of the model.
    pub needs_whole_model: bool,
    /// Whether to refuse a target that lacks any published tensor.
    pub is_strict: bool,
    /// Whether to read the indexes whole. Those two refusals need that.
    pub reads_all_names: bool,
    /// The start of the keys of the ranks' mailboxes, if they have any.
    pub mailboxes: Option<&'a str>,
}

impl<'a> Request<'a> {
    /// One that trusts nothing, and takes any part of the model.
    pub fn new(binding: &'a Binding, cast: Option<DType>) -> Self {
        Self {
            binding,
            cast,
            trusts_targets: false,
            needs_whole_model: false,
            is_strict: false,
            reads_all_names: false,
            mailboxes: None,
        }
    }
}

#[derive(Debug)]
struct Held {
    /// A hash of the plan's inputs and of the tensors' addresses.
    place: u64,
    parts: Vec<Uuid>,
    /// Of each tensor, if changes are expected.
    checksums: Vec<Option<u64>>,
}

impl Reader {
    /// For when something else has written the tensors.
    pub fn forget(&mut self) {
        self.held = None;
    }

    /// Takes the parts in the order of their ranks. `before_writing` is called just before the
    /// first write, and its error ends the read. A process that was frozen starts over.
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

    /// The published tensors that the last plan takes nothing of, if it has seen all their names.
    pub(crate) fn not_taken(&self) -> Option<Arc<BTreeSet<String>>> {
        self.prepared.as_ref()?.plan.not_taken.clone()
    }

    /// Fails if the last plan, which has seen all names if the request needs that, does not suit it.
    pub(crate) fn check_coverage(&self, request: Request) -> Result<()> {
        let Some(Prepared { plan, .. }) = self.prepared.as_deref() else { return Ok(()) };
        if request.needs_whole_model {
            plan.coverage.clone()?;
        }
        let not_taken = plan.not_taken.as_deref().filter(|_| request.is_strict);
        not_taken.map_or(Ok(()), coverage::check_none_left)
    }

    /// The copies that pass what was last read on to other tensors of the same description.
    pub(crate) fn onward_copies(&self, target: &Description) -> Vec<Job> {
        self.prepared.iter().flat_map(|prepared| prepared.plan.between_likes(target)).collect()
    }

    /// Fails if a read would be refused.
    pub(crate) fn check(
        &mut self,
        client: &Client,
        parts: &[Part],
        request: Request,
    ) -> Result<()> {
        let prepared = &*self.prepare(client, parts, request)?;
        let check = |tie| Sources::open(client, parts, prepared)?.check_tie(tie);
        client.without_pause(|| prepared.plan.ties.iter().try_for_each(check))
    }

    /// Plans, unless the last plan serves.
    fn prepare(
        &mut self,
        client: &Client,
        parts: &[Part],
        request: Request,
    ) -> Result<Arc<Prepared>> {
        let inputs = Prepared::inputs(parts, request);
        if let Some(last) = self.prepared.clone().filter(|last| last.inputs == inputs) {
            return Ok(last);
        }
        let prepared = Arc::new(Prepared::new(client, parts, request)?);
        self.stats.plans += 1;
        Ok(Arc::clone(self.prepared.insert(prepared)))
    }

    fn read_once(
        &mut self,
        client: &Client,
        parts: &[Part],
        request: Request,
        targets: &mut [&mut Tensor],
        before_writing: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let prepared = &*self.prepare(client, parts, request)?;
        let (inputs, plan) = (prepared.inputs, &prepared.plan);
        self.check_coverage(request)?;
        let addresses: Vec<_> = targets.iter().map(|tensor| address(tensor)).collect();
        let (place, ids) = (hash(&(inputs, addresses)), parts.iter().map(|part| part.id).collect());
        let held = self.held.as_ref().filter(|held| held.place == place);
        if request.trusts_targets && held.is_some_and(|held| held.parts == ids) {
            return before_writing();
        }
        let sources = Sources::open(client, parts, prepared)?;
        plan.ties.iter().try_for_each(|tie| sources.check_tie(tie))?;
        if let Some(prefix) = request.mailboxes {
            send_wish(client, prefix, parts, plan, &sources);
        }

        let has_base =
            |rank: usize| held.is_some_and(|held| parts[rank].base == Some(held.parts[rank]));
        let (then, now) = match held.filter(|_| (0..parts.len()).any(has_base)) {
            Some(held) => (&held.checksums[..], checksums(targets)),
            None => (&[][..], Vec::new()),
        };
        let is_intact =
            |place: usize| then.get(place).is_some_and(|sum| sum.is_some() && *sum == now[place]);
        let can_patch =
            |rank, job: &Job| has_base(rank) && job.from.1 == job.to.1 && is_intact(job.to.0);
        let (mut remote, here): (Vec<_>, Vec<_>) =
            wanted(plan, can_patch).partition(|one| sources.is_remote(one.rank));
        let (window, get) = (Window::of(client), |wanted| sources.get(wanted));
        let later = remote.split_off(Window::fits(remote.iter().map(|one| one.chunk.size)));
        let mut first = try_in_parallel(threads(), here, get)?;
        first.append(&mut try_in_parallel(window.fetchers, remote, |one| window.hold(get(one)?))?);
        for Got { bytes, jobs, .. } in first.iter().filter(|got| !got.is_changes) {
            jobs.iter()
                .try_for_each(|job| job.check_bounds(Some(bytes), Some(targets[job.to.0])))?;
        }

        before_writing()?;
        self.held = None;
        self.stats.writes += 1;
        window.slide(first, later, get, |got| write(&got, targets, &mut self.stats))?;
        let expects_changes = parts.iter().any(|part| part.deltas);
        let checksums = if expects_changes { checksums(targets) } else { Vec::new() };
        self.held = Some(Held { place, parts: ids, checksums });
        Ok(())
    }
}

/// Tells the trainers on other hosts what the target holds, if it wants only some of a chunk there.
fn send_wish(client: &Client, prefix: &str, parts: &[Part], plan: &Plan, sources: &Sources) {
    let is_wasteful =
        |&rank: &usize| sources.is_remote(rank) && plan.ranks[rank].iter().any(Chunk::is_wasteful);
    if plan.unheard_by.iter().any(is_wasteful) {
        // All of them, so that replicas are cut alike.
        let ranks = plan.unheard_by.iter().filter_map(|&rank| Some((rank, parts[rank].worker()?)));
        let own = client.worker().address();
        plan.wish.send(client, prefix, ranks.filter(|&(_, worker)| worker != own));
    }
}

fn write(got: &[Got], targets: &mut [&mut Tensor], stats: &mut Stats) -> Result<()> {
    let (patches, chunks): (Vec<_>, Vec<_>) = got.iter().partition(|got| got.is_changes);
    let jobs = chunks.iter().enumerate().flat_map(|(place, chunk)| {
        chunk.jobs.iter().map(move |job| Job { from: (place, job.from.1), ..job.clone() })
    });
    let (jobs, chunks) =
        (Vec::from_iter(jobs), Vec::from_iter(chunks.iter().map(|one| &one.bytes)));
    stats.bytes_by_device += copy::copy(&chunks, targets, &jobs)?;
    patch(&patches, targets)?;
    stats.bytes_read += got.iter().map(|got| got.read as u64).sum::<u64>();
    Ok(())
}

fn patch(patches: &[&Got], targets: &mut [&mut Tensor]) -> Result<()> {
    let mut writes = Vec::new();
    for got in patches {
        let changes = Changes(got.bytes.as_bytes()?);
        for Job { to: (place, dtype), block, .. } in got.jobs {
            let (target, size) = (&mut *targets[*place], dtype.size());
            for mut block in block.split(TASK_BYTES / size, TASK_BYTES / size) {
                let bytes = bytes_of(&block.to, &block.extent, size);
                block.to.start = 0;
                if target.is_cpu() {
                    writes.push(Write { target: *place, bytes, task: (changes, block, size) });
                } else {
                    let mut window = device::read(target, bytes.clone())?.into_owned();
                    changes.apply(&block, size, &mut window);
                    device::write(target, bytes, |to| to.write_bytes(&window))?;
                }
            }
        }
    }
    parallel::write(targets, writes, |(changes, block, size), bytes| {
        changes.apply(block, *size, bytes)
    })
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
