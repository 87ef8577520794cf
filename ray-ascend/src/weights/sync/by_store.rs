//! Buckets through the store.
//!
//! The targets read one round while the sources write the next. The driver lets a source begin a
//! round only when the one before last has been read, and the source then frees that one first.
//!
//! The store tells nobody its size. So an actor that finds it full notes a smaller size of bucket,
//! and the sync starts over. Later syncs start from that size.

use std::time::{Duration, Instant};

use ray_actor::{ActorHandle, ObjectRef, remote};
use serde::{Deserialize, Serialize};
use yr_transport::{ErrorKind, Handle, Owner, PutOptions};

use super::prepare::Prepared;
use super::run::Run;
use super::schedule::{Schedule, Segment};
use super::steps::{Step, Ticket};
use crate::store::with_client;
use crate::weights::registered::State;
use crate::{DType, Error, Result, Tensor, Transport, Weights, calls};

const BUCKETS_IN_STORE: usize = 2;
/// It takes seconds to learn that the store is full, so buckets shrink in large steps.
const SHRINK_BY: usize = 8;
/// A store without room for this is reported as full.
const SMALLEST_BUCKET: usize = 256 << 10;

/// A source's bucket, with a tensor for each segment.
#[derive(Serialize, Deserialize)]
struct Bucket {
    handle: Handle,
    /// If so, an NPU can take it by the direct route.
    is_on_device: bool,
}

/// How a step ended, if it did not fail.
#[derive(Serialize, Deserialize)]
enum Outcome<T> {
    Done(T),
    StoreFull,
}

pub(super) fn run(run: &mut Run) -> Result<u64> {
    loop {
        let prepared = run.prepare(Transport::Yr)?;
        let _release = Release(run.sources.clone(), &run.sync.name, prepared.ticket);
        if let Outcome::Done(()) = rounds(run, &prepared)? {
            return Ok(run.commit(&prepared, prepared.rounds));
        }
    }
}

fn rounds(run: &mut Run, prepared: &Prepared) -> Result<Outcome<()>> {
    let node = &prepared.sources[0].node;
    let is_local = prepared.sources.iter().all(|source| source.node == *node)
        && prepared.targets.iter().all(|(_, target)| target.is_on_device && target.node == *node);
    let put_round = |run: &Run, round: usize| -> Vec<ObjectRef<_>> {
        let sources = run.sources.iter().enumerate().filter(|_| round < prepared.rounds);
        let step = |role| prepared.step(&run.sync.name, role, round);
        sources
            .map(|(role, actor)| put::remote(step(role), run.sync.timeout, is_local).run_in(actor))
            .collect()
    };
    let (mut puts, mut reads) = (put_round(run, 0), Vec::new());
    for round in 0..=prepared.rounds {
        let written = calls::all(run.ray, puts, run.sync.timeout)?;
        let read = run.wait_for_targets("read a bucket", reads);
        let buckets: Option<Vec<_>> = written.into_iter().map(Outcome::done).collect();
        let Some(buckets) =
            buckets.filter(|_| read.into_iter().all(|(_, one)| Outcome::done(one).is_some()))
        else {
            return Ok(Outcome::StoreFull);
        };
        if round == prepared.rounds || run.failures.len() == run.targets.len() {
            break;
        }
        reads = run.call_targets(|place, actor| {
            get::remote(run.step(prepared, place, round), &buckets).run_in(actor)
        });
        puts = put_round(run, round + 1);
    }
    Ok(Outcome::Done(()))
}

/// Frees a sync's buckets when dropped.
struct Release<'a>(Vec<ActorHandle>, &'a str, Ticket);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        for source in &self.0 {
            let _ = release::remote(self.1, self.2).run_in(source);
        }
    }
}

/// Gives no bucket if the source has none in this round. `is_local` says that every target has an
/// NPU on this node.
#[remote]
fn put(step: Step, timeout: Duration, is_local: bool) -> Result<Outcome<Option<Bucket>>> {
    let (weights, schedule) = step.open()?;
    let segments = schedule.round(step.number);
    if segments.is_empty() {
        return Ok(Outcome::Done(None));
    }
    let state = weights.0.state.read();
    state.check_is_unchanged(&step)?;
    let mut outbox = weights.0.outbox.lock();
    let mut owners =
        outbox.buckets.remove(&step.ticket).map(|(_, owners)| owners).unwrap_or_default();
    outbox.buckets.retain(|_, (abandoned, _)| Instant::now() < *abandoned);
    if owners.len() == BUCKETS_IN_STORE {
        owners.pop_front().map_or(Ok(()), Owner::release)?;
    }
    let written = write(&state, segments, is_local).map(|(owner, is_on_device)| {
        let handle = owner.handle().clone();
        owners.push_back(owner);
        Some(Bucket { handle, is_on_device })
    });
    // Before its next call, the driver waits for the other sources, and twice for the targets.
    outbox.buckets.insert(step.ticket, (deadline::after(timeout.saturating_mul(4)), owners));
    Outcome::of(written, &weights, &schedule)
}

/// The bucket is made on the NPU if no byte of it need pass through the host.
fn write(state: &State, segments: &[Segment], is_local: bool) -> Result<(Owner, bool)> {
    let tensors = state.binding()?.sources(state.tensors.values());
    let mut jobs = segments.iter().flat_map(|segment| &segment.jobs).peekable();
    let device = jobs.peek().and_then(|job| tensors[job.from.0].device());
    if let Some(device) = device
        && jobs.all(|job| job.is_plain() && tensors[job.from.0].device() == Some(device))
    {
        let mut bucket = device.empty_all(segments.iter().map(|one| (DType::U8, [one.bytes])))?;
        state.pack(segments, &mut bucket)?;
        let options = PutOptions::new().readers_are_local(is_local);
        return Ok((with_client(|client| client.put_with(&bucket, &options))?, true));
    }
    let sizes = || segments.iter().map(|one| (one.number.to_string(), DType::U8, [one.bytes]));
    let mut draft = with_client(|client| client.allocate(sizes()))?;
    state.pack(segments, draft.tensors_mut())?;
    Ok((draft.publish()?, false))
}

/// Takes each source's bucket of this round.
#[remote]
fn get(step: Step, buckets: Vec<Option<Bucket>>) -> Result<Outcome<()>> {
    let (weights, schedule) = step.open()?;
    let mut state = weights.0.state.write();
    state.check_is_next(&step)?;
    let mut by_source = schedule.round(step.number).chunk_by(|a, b| a.source == b.source);
    let written = by_source.try_for_each(|segments| {
        let bucket = buckets[segments[0].source].as_ref().ok_or_else(super::steps::changed)?;
        crate::store_client()?.without_pause(|| {
            let arrived = read(&state, bucket, segments)?;
            state.unpack(&step, segments, &arrived)
        })
    });
    if written.is_ok() {
        state.end_step(&step);
    }
    Outcome::of(written, &weights, &schedule)
}

fn read(state: &State, bucket: &Bucket, segments: &[Segment]) -> Result<Vec<Tensor>> {
    let names = || segments.iter().map(|segment| segment.number.to_string());
    let Some(device) =
        state.tensors.values().find_map(Tensor::device).filter(|_| bucket.is_on_device)
    else {
        return Ok(with_client(|client| client.get_some(&bucket.handle, names()))?.into_vec());
    };
    let arrived = device.empty_all(segments.iter().map(|one| (DType::U8, [one.bytes])))?;
    let mut arrived: Vec<_> = names().zip(arrived).collect();
    with_client(|client| client.get_into(&bucket.handle, &mut arrived))?;
    Ok(arrived.into_iter().map(|(_, tensor)| tensor).collect())
}

#[remote]
fn release(name: &str, ticket: Ticket) -> Result<()> {
    let buckets = Weights::named(name)?.0.outbox.lock().buckets.remove(&ticket);
    Ok(buckets.into_iter().flat_map(|(_, owners)| owners).try_for_each(Owner::release)?)
}

impl<T> Outcome<T> {
    fn of(result: Result<T>, weights: &Weights, schedule: &Schedule) -> Result<Self> {
        match result {
            Err(Error::Transport(error))
                if error.kind() == ErrorKind::StoreFull
                    && schedule.largest_bucket > SMALLEST_BUCKET =>
            {
                let smaller = (schedule.largest_bucket / SHRINK_BY).max(SMALLEST_BUCKET);
                weights.0.schedules.lock().fitted_bucket = Some(smaller);
                Ok(Self::StoreFull)
            }
            result => result.map(Self::Done),
        }
    }

    fn done(self) -> Option<T> {
        match self {
            Self::Done(value) => Some(value),
            Self::StoreFull => None,
        }
    }
}
