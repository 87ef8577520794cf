//! The first two steps of a sync: the survey, and the plan if there is none yet.

use std::collections::BTreeMap;

use ray_actor::ActorHandle;
use ray_ascend_weights::internals::{Samples, hash};
use uuid::Uuid;

use super::run::{Run, is_own_error};
use super::schedule::{self, Kind, Plan, Schedule};
use super::steps::{Outline, Step, Survey, Ticket, compare_ties, describe, install, survey};
use crate::{Result, Transport, calls};

/// What the sources put in the store in one round, by default. Less makes more rounds, each of
/// which costs a dozen requests to the store for each actor.
const ROUND_BYTES: usize = 1 << 30;
const LARGEST_BUCKET: usize = 512 << 20;
/// Between nodes, a bucket must arrive within one request's timeout, however many read it.
const REMOTE_BUCKET: usize = 64 << 20;
/// On an NPU, buckets take device memory. No default is smaller.
const DEVICE_BUCKET: usize = 32 << 20;

/// What they found.
pub(super) struct Prepared {
    pub(super) version: u64,
    pub(super) ticket: Ticket,
    pub(super) sources: Vec<Survey>,
    /// Those that answered, each after its place in the list.
    pub(super) targets: Vec<(usize, Survey)>,
    /// Names the schedules, together with an actor's number among the sources and then `targets`.
    pub(super) plan: u64,
    pub(super) rounds: usize,
}

impl Run<'_> {
    /// Surveys the actors, and sees that each has its schedule for buckets by `transport`.
    pub(super) fn prepare(&mut self, transport: Transport) -> Result<Prepared> {
        let (sync, name) = (self.sync, &self.sync.name);
        let ids: Vec<_> = self.sources.iter().chain(&self.targets).map(ActorHandle::id).collect();
        // Only HCCL needs the groups.
        let members = if transport == Transport::Hccl { &ids[..] } else { &[] };
        let sources =
            self.sources.iter().map(|actor| survey::remote(name, members, false).run_in(actor));
        let sources: Vec<_> = sources.collect();
        let calls = self.call_targets(|_, actor| survey::remote(name, members, true).run_in(actor));
        let sources = calls::all(self.ray, sources, sync.timeout)?;
        let asked: Vec<_> = calls.iter().map(|(place, _)| *place).collect();
        let targets = self.wait_for_targets("answer", calls);
        let mut failed = asked.iter().filter_map(|place| self.failures.get_key_value(place));
        if let Some((place, error)) = failed.find(|(_, error)| is_own_error(error)) {
            return Err(sync.refusal(format!("in target {place}, {error}")));
        }

        let all = || sources.iter().chain(targets.iter().map(|(_, survey)| survey));
        let largest = match transport == Transport::Hccl || all().any(|one| one.is_on_device) {
            true => DEVICE_BUCKET,
            false if all().any(|one| one.node != sources[0].node) => REMOTE_BUCKET,
            false => LARGEST_BUCKET,
        };
        let default = (ROUND_BYTES / sources.len()).clamp(DEVICE_BUCKET, largest);
        let fitted =
            all().filter_map(|one| one.fitted_bucket).filter(|_| transport == Transport::Yr);
        let bucket = fitted.fold(sync.bucket_bytes.unwrap_or(default), usize::min);
        let wants_all = self.wants_all && all().all(|one| !one.has_layout);
        let fingerprints: Vec<_> = all().map(|one| one.fingerprint).collect();
        let plan = hash(&(sources.len(), fingerprints, sync.cast, bucket, wants_all));

        let number = targets.iter().map(|(_, survey)| survey.ticket.0).max().unwrap_or(0) + 1;
        let (version, ticket) = (self.common_version(&sources)?, Ticket(number, Uuid::new_v4()));
        Samples::check_agree(sources.iter().map(|one| &one.samples))
            .map_err(|error| sync.refusal(error))?;
        let known = all().enumerate().map(|(role, one)| one.outline_of(plan, role));
        let known = known.collect::<Option<Vec<_>>>().map(|outlines| outlines[0]);
        let mut prepared = Prepared { version, ticket, sources, targets, plan, rounds: 0 };
        let left_out = self.failures.len();
        let outline = known.map_or_else(|| self.plan(&prepared, bucket, wants_all), Ok)?;
        // A plan is for exactly the targets that it is named after.
        if self.failures.len() > left_out {
            return self.prepare(transport);
        }
        if outline.has_ties {
            self.check_ties(&prepared)?;
        }
        prepared.rounds = outline.rounds;
        Ok(prepared)
    }

    /// Fails if two names that are tied in a target have different values in the sources.
    fn check_ties(&self, prepared: &Prepared) -> Result<()> {
        let calls = self.sources.iter().enumerate().map(|(role, actor)| {
            compare_ties::remote(prepared.step(&self.sync.name, role, 0)).run_in(actor)
        });
        let shares = calls::all(self.ray, calls.collect(), self.sync.timeout)?;
        shares[0].iter().enumerate().try_for_each(|(place, (tie, _))| {
            let difference = shares.iter().map(|own| own[place].1).fold(0, u64::wrapping_add);
            tie.check(difference).map_err(|error| self.sync.refusal(error))
        })
    }

    fn common_version(&self, sources: &[Survey]) -> Result<u64> {
        let first = sources[0].version;
        let problem = match (
            first,
            sources.iter().position(|one| one.version != first || one.version.is_none()),
        ) {
            (Some(version), None) => return Ok(version),
            (Some(version), Some(place)) if sources[place].version.is_some() => format!(
                "source 0 has version {version}, but source {place} has {}. Update all first",
                sources[place].version.unwrap_or_default()
            ),
            (_, place) => format!(
                "source {} has no version. Give it one with `Weights::update`",
                place.unwrap_or(0)
            ),
        };
        Err(self.sync.refusal(problem))
    }

    /// Gives every actor a new schedule. It is of no use if a target is left out meanwhile.
    fn plan(&mut self, prepared: &Prepared, bucket: usize, wants_all: bool) -> Result<Outline> {
        let (sync, name) = (self.sync, &self.sync.name);
        let sources = self.sources.iter().zip(&prepared.sources);
        let sources = sources
            .map(|(actor, survey)| describe::remote(name, survey.fingerprint).run_in(actor))
            .collect();
        let sources = calls::all(self.ray, sources, sync.timeout)?;
        // Targets with one description share one schedule.
        let mut alike = BTreeMap::<u64, Vec<usize>>::new();
        for (number, (_, survey)) in prepared.targets.iter().enumerate() {
            alike.entry(survey.fingerprint).or_default().push(number);
        }
        let calls = alike.iter().map(|(fingerprint, numbers)| {
            let place = prepared.targets[numbers[0]].0;
            (place, describe::remote(name, fingerprint).run_in(&self.targets[place]))
        });
        let described = self.wait_for_targets("answer", calls.collect());
        if described.len() < alike.len() {
            return Ok(Outline::default());
        }
        let kinds = described.into_iter().zip(alike.into_values());
        let targets: Vec<_> = kinds
            .map(|((place, description), numbers)| Kind { place, numbers, description })
            .collect();

        let plan = Plan::new(&sources, &targets, sync.cast, bucket)
            .map_err(|error| sync.refusal(error))?;
        if wants_all {
            schedule::check_all_are_wanted(&sources[0], &targets)
                .map_err(|error| sync.refusal(error))?;
        }
        let give = |role: usize, schedule: &Schedule, actor: &ActorHandle| {
            install::remote(name, prepared.plan, role, schedule).run_in(actor)
        };
        let to_sources = self.sources.iter().zip(&plan.sources).enumerate();
        let to_sources =
            to_sources.map(|(role, (actor, schedule))| give(role, schedule, actor)).collect();
        let mut to_targets = Vec::new();
        for (kind, schedule) in targets.iter().zip(&plan.targets) {
            for &number in &kind.numbers {
                let place = prepared.targets[number].0;
                to_targets
                    .push((place, give(sources.len() + number, schedule, &self.targets[place])));
            }
        }
        calls::all(self.ray, to_sources, sync.timeout)?;
        self.wait_for_targets("answer", to_targets);
        Ok(Outline::of(&plan.sources[0]))
    }
}

impl Prepared {
    /// A step of the actor with this number among the sources and then the targets.
    pub(super) fn step(&self, name: &str, role: usize, number: usize) -> Step {
        let survey =
            self.sources.get(role).unwrap_or_else(|| &self.targets[role - self.sources.len()].1);
        let (ticket, plan, fingerprint, edits) =
            (self.ticket, self.plan, survey.fingerprint, survey.edits);
        Step { name: name.to_owned(), ticket, plan, role, number, fingerprint, edits }
    }
}
