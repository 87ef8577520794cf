//! Buckets by HCCL, with all the rounds in one call on each actor.
//!
//! Sources only send, and targets only receive. Each does so in the order of round, source, segment
//! and target, so nobody waits for a transfer that comes later. If one source sends the same to the
//! whole group, each send is a broadcast instead.
//!
//! HCCL pairs transfers by position alone, and a peer that stays away leaves the others waiting. So
//! each source first sends its targets a *greeting* with the sync's id and whether it can serve,
//! and an actor that must refuse the sync still takes part in every transfer, and fails afterwards.
//!
//! A member's death or stall fails its whole group. The targets that are still there are then
//! served through the store, if the job has one.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{mem, slice};

use ray_actor::remote;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::by_store;
use super::prepare::Prepared;
use super::run::{Run, is_own_error};
use super::steps::{Step, changed};
use crate::collective::{self, Communicator, SUBMISSION_ORDER};
use crate::{DType, Error, ErrorKind, Result, Tensor, Transport, calls};

const ID_BYTES: usize = size_of::<Uuid>();

/// Where the actors of a sync are in their group.
#[derive(Serialize, Deserialize)]
struct Route {
    group: String,
    source_ranks: Vec<usize>,
    target_ranks: Vec<usize>,
    is_broadcast: bool,
    timeout: Duration,
}

pub(super) fn run(run: &mut Run) -> Result<u64> {
    let prepared = run.prepare(Transport::Hccl)?;
    match Route::find(run, &prepared) {
        Err(error) if run.failures.is_empty() => return Err(error),
        // A target's death has failed the group already.
        Err(_) => (),
        Ok(route) => {
            let outcome = transfer(run, &prepared, &route);
            if let Some(version) = take_over_after_stall(run, &outcome) {
                return Ok(version);
            }
            let (alive, lost): (Vec<_>, Vec<_>) =
                run.failures.values().partition(|error| is_own_error(error));
            if lost.is_empty() || outcome.is_ok() && alive.is_empty() {
                return outcome.map(|()| run.commit(&prepared, 1));
            }
            // These only lost their group.
            run.failures.retain(|_, error| !is_own_error(error));
        }
    }
    by_store::run(run).map_err(|error| {
        let lost: Vec<_> =
            run.failures.iter().map(|(place, error)| format!("target {place}: {error}")).collect();
        let (name, lost) = (&run.sync.name, lost.join("; "));
        error.so(format!(
            "the store could not take over the sync of {name:?}, whose group lost {lost}"
        ))
    })
}

/// The group gives up sooner than the driver. An actor that resumes in between has failed the
/// group, but is not lost, so the store can serve every target. If it can't, the group's errors
/// stand.
fn take_over_after_stall(run: &mut Run, outcome: &Result<()>) -> Option<u64> {
    let errors = || run.failures.values().chain(outcome.as_ref().err());
    let is_stall = |error: &&Error| error.kind() == ErrorKind::TimedOut;
    let stall = errors().find(is_stall).filter(|_| errors().all(is_own_error))?;
    tracing::warn!(error = %stall, "a weight sync's group has failed, so the store takes over");
    let failures = mem::take(&mut run.failures);
    let version = by_store::run(run).inspect_err(|error| {
        tracing::warn!(%error, "the store could not take over");
        run.failures = failures;
    });
    version.ok()
}

/// Fails if a source does. A target that does is left out.
fn transfer(run: &mut Run, prepared: &Prepared, route: &Route) -> Result<()> {
    let order = SUBMISSION_ORDER.lock();
    let sends = run.sources.iter().enumerate().map(|(role, actor)| {
        send::remote(prepared.step(&run.sync.name, role, 0), route).run_in(actor)
    });
    let sends = sends.collect();
    let receives = run.call_targets(|place, actor| {
        receive::remote(run.step(prepared, place, 0), route).run_in(actor)
    });
    drop(order);
    run.wait_for_targets("receive the weights", receives);
    calls::all(run.ray, sends, run.sync.timeout).map(drop)
}

impl Route {
    fn find(run: &Run, prepared: &Prepared) -> Result<Self> {
        let Prepared { sources, targets, .. } = prepared;
        let surveys = || sources.iter().chain(targets.iter().map(|(_, survey)| survey));
        let ranks_in = |group: &String| -> Option<Vec<usize>> {
            surveys()
                .map(|one| Some(one.groups.iter().find(|(name, _)| name == group)?.1))
                .collect()
        };
        let found =
            sources[0].groups.iter().find_map(|(group, _)| Some((group.clone(), ranks_in(group)?)));
        let (group, mut source_ranks) = found.ok_or_else(|| {
            run.sync.refusal(
                "HCCL needs a working group of just the source and the targets, or of all the \
                 sources and the targets. Create that group, or use `Transport::Yr`",
            )
        })?;
        let target_ranks = source_ranks.split_off(sources.len());
        let are_alike =
            targets.windows(2).all(|pair| pair[0].1.fingerprint == pair[1].1.fingerprint);
        let is_broadcast = sources.len() == 1 && are_alike && run.failures.is_empty();
        // Those who wait for a stalled actor must give up while the driver still waits for them.
        let timeout = run.sync.timeout / 2;
        Ok(Self { group, source_ranks, target_ranks, is_broadcast, timeout })
    }

    fn communicator(&self) -> Result<Communicator> {
        let group = collective::get(&self.group)?;
        Ok(group.with_timeout(group.timeout().min(self.timeout)))
    }

    fn send(&self, group: &Communicator, tensor: &mut Tensor, readers: &[usize]) -> Result<()> {
        match readers {
            [_, ..] if self.is_broadcast => group.broadcast(tensor, group.rank())?,
            _ => readers
                .iter()
                .try_for_each(|&reader| group.send(tensor, self.target_ranks[reader]))?,
        }
        Ok(())
    }

    fn receive(&self, group: &Communicator, bytes: usize, source: usize) -> Result<Tensor> {
        let (mut tensor, from) =
            (group.device().empty(DType::U8, &[bytes])?, self.source_ranks[source]);
        if self.is_broadcast {
            group.broadcast(&mut tensor, from)
        } else {
            group.recv(&mut tensor, from)
        }?;
        Ok(tensor)
    }
}

#[remote]
fn send(step: Step, route: Route) -> Result<()> {
    let (group, (weights, schedule)) = (route.communicator()?, step.open()?);
    let state = weights.0.state.read();
    let mut outcome = state.check_is_unchanged(&step);
    let readers: BTreeSet<_> =
        schedule.segments.iter().flat_map(|one| &one.readers).copied().collect();
    let greeting = [&step.ticket.1.as_bytes()[..], &[outcome.is_ok().into()]].concat();
    let mut greeting = group.device().upload(&Tensor::from_owner(greeting))?;
    route.send(&group, &mut greeting, &Vec::from_iter(readers))?;

    for segments in schedule.segments.chunk_by(|a, b| a.round == b.round) {
        let mut bucket =
            group.device().empty_all(segments.iter().map(|one| (DType::U8, [one.bytes])))?;
        outcome = outcome.and_then(|()| state.pack(segments, &mut bucket));
        for (segment, tensor) in segments.iter().zip(&mut bucket) {
            route.send(&group, tensor, &segment.readers)?;
        }
    }
    outcome
}

#[remote]
fn receive(step: Step, route: Route) -> Result<()> {
    let (group, (weights, schedule)) = (route.communicator()?, step.open()?);
    let mut state = weights.0.state.write();
    let mut outcome = state.check_is_next(&step);
    for source in schedule.segments.iter().map(|one| one.source).collect::<BTreeSet<_>>() {
        let greeting = route.receive(&group, ID_BYTES + 1, source)?;
        collective::check_pairing(&group, step.ticket.1, &greeting.slice(..ID_BYTES)?)?;
        if greeting.to_bytes()?[ID_BYTES] == 0 {
            outcome = Err(changed());
        }
    }
    for segment in &schedule.segments {
        let arrived = route.receive(&group, segment.bytes, segment.source)?;
        outcome = outcome.and_then(|()| state.unpack(&step, slice::from_ref(segment), &[arrived]));
    }
    outcome.map(|()| state.end_step(&step))
}
