//! What the actors of a sync keep and do, whichever way the bytes travel.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use ray_actor::{ActorId, Ray, remote};
use ray_ascend_weights::internals::{Description, Job, Reader, Samples, Tie, copy, digest};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Owner;

use super::schedule::{Schedule, Segment};
use crate::collective::{Joined, groups_with};
use crate::weights::Stats;
use crate::weights::registered::State;
use crate::{Error, Result, Tensor, Weights};

/// An actor may be in a few syncs by turns, such as a trainer's and a late joiner's.
const MOST_SCHEDULES: usize = 4;

/// Orders the syncs into a target. The id tells apart those that were surveyed at the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ticket(pub(super) u64, pub(super) Uuid);

/// An actor's weights, without their description or data.
#[derive(Serialize, Deserialize)]
pub(super) struct Survey {
    pub(super) version: Option<u64>,
    pub(super) edits: u64,
    pub(super) ticket: Ticket,
    pub(super) fingerprint: u64,
    pub(super) has_layout: bool,
    pub(super) is_on_device: bool,
    pub(super) node: Option<String>,
    pub(super) fitted_bucket: Option<usize>,
    /// In a source.
    pub(super) samples: Samples,
    /// The plan, role and outline of each schedule that it has.
    schedules: Vec<(u64, usize, Outline)>,
    /// The working groups of just the sync's actors, each with this actor's rank.
    pub(super) groups: Vec<(String, usize)>,
}

/// What the driver needs to know of a schedule.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Outline {
    pub(super) rounds: usize,
    pub(super) has_ties: bool,
}

/// What the driver tells an actor with each step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Step {
    pub(super) name: String,
    pub(super) ticket: Ticket,
    pub(super) plan: u64,
    pub(super) role: usize,
    /// Counts the sync's steps from 0.
    pub(super) number: usize,
    /// As they were at the survey.
    pub(super) fingerprint: u64,
    pub(super) edits: u64,
}

/// What an actor knows from earlier syncs.
#[derive(Debug, Default)]
pub(in crate::weights) struct Schedules {
    /// Each after its plan and role, with the most recently used last.
    known: VecDeque<((u64, usize), Arc<Schedule>)>,
    /// How many it has been given.
    pub(in crate::weights) installed: u64,
    /// The size of bucket to try, since a larger one did not fit in this actor's store.
    pub(super) fitted_bucket: Option<usize>,
}

/// What a source keeps in the store.
#[derive(Debug, Default)]
pub(in crate::weights) struct Outbox {
    /// Each sync's buckets, after the time by which its driver must be gone if it hasn't called.
    pub(super) buckets: BTreeMap<Ticket, (Instant, VecDeque<Owner>)>,
    pub(super) deltas: super::by_deltas::Parts,
}

/// How far a target is in the syncs into it.
#[derive(Debug, Default)]
pub(in crate::weights) struct Inbox {
    /// The highest that it has begun.
    ticket: Ticket,
    /// The number of that sync's next step, and the count of edits after its last.
    next: Option<(usize, u64)>,
    /// For deltas, with the count of edits after its last write.
    pub(super) reader: (Reader, u64),
    /// Without the reader's bytes and plans.
    stats: Stats,
    /// The bytes that it had read at its last commit.
    read_before: u64,
}

impl Survey {
    pub(super) fn outline_of(&self, plan: u64, role: usize) -> Option<Outline> {
        self.schedules.iter().find(|known| (known.0, known.1) == (plan, role)).map(|known| known.2)
    }
}

impl Outline {
    pub(super) fn of(schedule: &Schedule) -> Self {
        Self { rounds: schedule.rounds, has_ties: !schedule.ties.is_empty() }
    }
}

impl Inbox {
    pub(in crate::weights) fn stats(&self) -> Stats {
        let mut stats = self.stats;
        stats.bytes_read += self.reader.0.stats.bytes_read;
        stats.bytes_by_device += self.reader.0.stats.bytes_by_device;
        stats.plans += self.reader.0.stats.plans;
        stats
    }
}

/// `members` are the actors to look for a group of.
#[remote]
pub(super) fn survey(name: &str, members: &[ActorId], is_target: bool) -> Result<Survey> {
    let weights = Weights::named(name)?;
    if is_target {
        let state = &mut *weights.0.state.write();
        state.binding()?.targets(state.tensors.values_mut())?;
    }
    let groups = members.first().map(|first| groups_with(*first)).unwrap_or_default().into_iter();
    let groups = groups.map(|(group, _)| group).filter(|group: &Arc<Joined>| {
        group.peers.len() == members.len()
            && group.peers.iter().all(|peer| members.contains(&peer.actor))
    });
    let groups =
        groups.map(|group| (group.communicator.name().to_owned(), group.communicator.rank()));

    let state = weights.0.state.read();
    let binding = state.binding()?;
    let samples = match is_target {
        true => Samples::default(),
        false => Samples::of(&binding.description, &binding.sources(state.tensors.values()))?,
    };
    let schedules = weights.0.schedules.lock();
    Ok(Survey {
        samples,
        version: state.version,
        edits: state.edits,
        ticket: state.inbox.ticket,
        fingerprint: binding.fingerprint,
        has_layout: !state.layout.tensors().is_empty(),
        is_on_device: !state.tensors.values().all(Tensor::is_cpu),
        node: Ray::current().map(|ray| ray.node_address().to_owned()),
        fitted_bucket: schedules.fitted_bucket,
        schedules: schedules
            .known
            .iter()
            .map(|((plan, role), one)| (*plan, *role, Outline::of(one)))
            .collect(),
        groups: groups.collect(),
    })
}

/// It fails unless the description is still that of the survey, under which the plan will be known.
#[remote]
pub(super) fn describe(name: &str, fingerprint: u64) -> Result<Description> {
    let binding = Weights::named(name)?.0.state.read().binding()?;
    if binding.fingerprint == fingerprint {
        Ok(binding.description.clone())
    } else {
        Err(changed())
    }
}

#[remote]
pub(super) fn install(name: &str, plan: u64, role: usize, schedule: Schedule) -> Result<()> {
    let weights = Weights::named(name)?;
    let Schedules { known, installed, .. } = &mut *weights.0.schedules.lock();
    *installed += 1;
    known.retain(|(key, _)| *key != (plan, role));
    known.push_back(((plan, role), Arc::new(schedule)));
    known.drain(..known.len().saturating_sub(MOST_SCHEDULES));
    Ok(())
}

/// Each tie of the plan, with this source's share of the difference between its two names.
#[remote]
pub(super) fn compare_ties(step: Step) -> Result<Vec<(Tie, u64)>> {
    let (weights, schedule) = step.open()?;
    let state = weights.0.state.read();
    state.check_is_unchanged(&step)?;
    let tensors = state.binding()?.sources(state.tensors.values());
    let side = |jobs: &[(usize, Job)]| {
        digest(&tensors, jobs.iter().filter(|(source, _)| *source == step.role).map(|(_, job)| job))
    };
    let compare =
        |tie: &Tie| Ok((tie.clone(), side(&tie.sides[0])?.wrapping_sub(side(&tie.sides[1])?)));
    schedule.ties.iter().map(compare).collect()
}

/// Gives the bytes that the target has read in this sync.
#[remote]
pub(super) fn commit(step: Step, version: u64) -> Result<u64> {
    let weights = Weights::named(&step.name)?;
    let mut state = weights.0.state.write();
    state.check_is_next(&step)?;
    // A sync with nothing to send has no other step.
    if step.number == 0 {
        state.begin_step(&step);
    }
    (state.version, state.inbox.next) = (Some(version), None);
    let total = state.inbox.stats().bytes_read;
    Ok(total.saturating_sub(mem::replace(&mut state.inbox.read_before, total)))
}

impl Step {
    pub(super) fn open(&self) -> Result<(Weights, Arc<Schedule>)> {
        let weights = Weights::named(&self.name)?;
        let mut schedules = weights.0.schedules.lock();
        let place = schedules.known.iter().position(|(key, _)| *key == (self.plan, self.role));
        let (key, schedule) =
            place.and_then(|place| schedules.known.remove(place)).ok_or_else(changed)?;
        schedules.known.push_back((key, Arc::clone(&schedule)));
        drop(schedules);
        Ok((weights, schedule))
    }
}

/// A source's steps.
impl State {
    pub(super) fn check_is_unchanged(&self, step: &Step) -> Result<()> {
        if self.edits == step.edits { Ok(()) } else { Err(changed()) }
    }

    /// Fills a bucket, which has a tensor for each segment.
    pub(super) fn pack(&self, segments: &[Segment], bucket: &mut [Tensor]) -> Result<()> {
        let jobs: Vec<_> = segments.iter().flat_map(|segment| segment.jobs.clone()).collect();
        let tensors = self.binding()?.sources(self.tensors.values());
        copy(&tensors, &mut bucket.iter_mut().collect::<Vec<_>>(), &jobs)?;
        Ok(())
    }
}

/// A target's steps.
impl State {
    pub(super) fn check_is_next(&self, step: &Step) -> Result<()> {
        let Inbox { ticket, next, .. } = self.inbox;
        if ticket > step.ticket {
            return Err(Error::invalid(
                "another sync into these weights has taken over. Leave it to that one, or sync \
                 again afterwards",
            ));
        }
        let is_next = match step.number {
            0 => ticket < step.ticket && self.binding()?.fingerprint == step.fingerprint,
            number => ticket == step.ticket && next == Some((number, self.edits)),
        };
        if is_next { Ok(()) } else { Err(changed()) }
    }

    /// Call it before each write of a checked step.
    pub(super) fn begin_step(&mut self, step: &Step) {
        self.inbox.stats.writes += u64::from(self.inbox.ticket != step.ticket);
        self.begin_edit();
        (self.inbox.ticket, self.inbox.next) = (step.ticket, None);
    }

    pub(super) fn end_step(&mut self, step: &Step) {
        // It may have had nothing to write so far.
        if self.inbox.ticket != step.ticket {
            self.begin_step(step);
        }
        self.inbox.next = Some((step.number + 1, self.edits));
    }

    /// Writes what has arrived, which is a tensor for each segment.
    pub(super) fn unpack(
        &mut self,
        step: &Step,
        segments: &[Segment],
        arrived: &[Tensor],
    ) -> Result<()> {
        let jobs = segments.iter().enumerate().flat_map(|(place, segment)| {
            segment.jobs.iter().map(move |job| Job { from: (place, job.from.1), ..job.clone() })
        });
        let binding = self.binding()?;
        self.begin_step(step);
        let mut targets = binding.targets(self.tensors.values_mut())?;
        let (arrived, jobs) = (Vec::from_iter(arrived), Vec::from_iter(jobs));
        self.inbox.stats.bytes_by_device += copy(&arrived, &mut targets.tensors, &jobs)?;
        self.inbox.stats.bytes_read += segments.iter().map(|one| one.bytes as u64).sum::<u64>();
        Ok(())
    }
}

pub(super) fn changed() -> Error {
    Error::invalid(
        "the weights were changed during the sync, or a bucket was lost. Sync again, with no \
         update meanwhile",
    )
}
