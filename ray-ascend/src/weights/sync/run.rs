//! The driver's calls to the actors of one sync, and the targets that it has left out.

use std::collections::BTreeMap;
use std::time::Instant;

use ray_actor::{ActorHandle, ErrorKind, ObjectRef, Ray, Value};
use ray_ascend_weights::internals::check_cast;
use tracing::field::Empty;

use super::prepare::Prepared;
use super::steps::{Step, commit};
use super::{WeightSync, by_deltas, by_hccl, by_store};
use crate::collective::check_distinct;
use crate::{Error, Result, Transport};

/// One call of `send`.
pub(super) struct Run<'a> {
    pub(super) sync: &'a WeightSync,
    pub(super) ray: &'a Ray,
    pub(super) sources: Vec<ActorHandle>,
    pub(super) targets: Vec<ActorHandle>,
    /// The targets that are left out, by their place in the list.
    pub(super) failures: BTreeMap<usize, Error>,
    /// Whether a tensor that a target lacks is a mistake, unless there are layouts.
    pub(super) wants_all: bool,
    /// By the targets that have the version.
    bytes_read: u64,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        sync: &'a WeightSync,
        ray: &'a Ray,
        sources: Vec<ActorHandle>,
        targets: Vec<ActorHandle>,
        wants_all: bool,
    ) -> Result<Self> {
        sync.cast.map_or(Ok(()), check_cast).map_err(|error| sync.refusal(error))?;
        if sources.is_empty() {
            return Err(sync.refusal("there is no source. Give at least one"));
        } else if sync.deltas && sync.transport != Transport::Yr {
            return Err(sync.refusal("deltas go through the store. Use `Transport::Yr`"));
        }
        check_distinct("the sync, with its sources first,", &[&sources[..], &targets].concat())?;
        Ok(Self {
            sync,
            ray,
            sources,
            targets,
            failures: BTreeMap::new(),
            wants_all,
            bytes_read: 0,
        })
    }

    pub(super) fn finish(mut self) -> Result<u64> {
        let WeightSync { name, transport, .. } = self.sync;
        let (sources, targets) = (self.sources.len(), self.targets.len());
        let span = tracing::debug_span!(
            "sync",
            name,
            ?transport,
            sources,
            targets,
            version = Empty,
            bytes = Empty
        );
        deadline::timed!(span.clone(), {
            let version = match transport {
                Transport::Yr if self.sync.deltas => by_deltas::run(&mut self),
                Transport::Yr => by_store::run(&mut self),
                Transport::Hccl => by_hccl::run(&mut self),
            };
            span.record("version", version.as_ref().ok()).record("bytes", self.bytes_read);
            version.and_then(|version| self.check_all_have(version))
        })
    }

    fn check_all_have(mut self, version: u64) -> Result<u64> {
        let failed: Vec<_> = self.failures.keys().collect();
        let lack = format!("targets {failed:?} did not get version {version}");
        match self.failures.pop_first() {
            None => Ok(version),
            Some((_, Error::TimedOut(why))) => {
                Err(self.sync.error(Error::TimedOut, format!("{lack}: {why}")))
            }
            Some((_, first)) => {
                Err(first.so(format!("{lack} of the weights {:?}", self.sync.name)))
            }
        }
    }

    /// Gives the version to each target that has taken this many steps.
    pub(super) fn commit(&mut self, prepared: &Prepared, steps: usize) -> u64 {
        let calls = self.call_targets(|place, actor| {
            let step = self.step(prepared, place, steps);
            commit::remote(&step, prepared.version).run_in(actor)
        });
        self.bytes_read =
            self.wait_for_targets("answer", calls).iter().map(|(_, bytes)| bytes).sum();
        prepared.version
    }

    /// A step of the target at `place`, which is among those that were surveyed.
    pub(super) fn step(&self, prepared: &Prepared, place: usize, number: usize) -> Step {
        let among = prepared.targets.partition_point(|(other, _)| *other < place);
        prepared.step(&self.sync.name, prepared.sources.len() + among, number)
    }

    /// Makes a call in each target that is not left out.
    pub(super) fn call_targets<T>(
        &self,
        call: impl Fn(usize, &ActorHandle) -> ObjectRef<T>,
    ) -> Vec<(usize, ObjectRef<T>)> {
        let targets =
            self.targets.iter().enumerate().filter(|(place, _)| !self.failures.contains_key(place));
        targets.map(|(place, actor)| (place, call(place, actor))).collect()
    }

    /// The results of the targets that succeed in time. The others are left out from here on.
    pub(super) fn wait_for_targets<T: Value>(
        &mut self,
        task: &str,
        calls: Vec<(usize, ObjectRef<T>)>,
    ) -> Vec<(usize, T)> {
        let (start, timeout) = (Instant::now(), self.sync.timeout);
        let (mut results, mut late) = (Vec::new(), Vec::new());
        for (place, call) in calls {
            match call.get_timeout(timeout.saturating_sub(start.elapsed())) {
                Ok(result) => results.push((place, result)),
                Err(error) if error.kind() == ErrorKind::TimedOut => late.push(place),
                Err(error) => drop(self.failures.insert(place, error.into())),
            }
        }
        let problem = format!(
            "targets {late:?} did not {task} within {timeout:?}. They may be busy with another call"
        );
        self.failures
            .extend(late.into_iter().map(|place| (place, Error::TimedOut(problem.clone()))));
        results
    }
}

/// Whether the actor's own code refused, so that it is alive and answers.
pub(super) fn is_own_error(error: &Error) -> bool {
    matches!(error, Error::Ray(error) if error.kind() == ErrorKind::Failed)
}
