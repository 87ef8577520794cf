//! The driver's calls to the actors of one sync, and the targets that it has left out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ray_actor::{ActorHandle, ErrorKind, ObjectRef, Ray, Value};
use ray_ascend_weights::internals::{Failure, Samples, Workers, check_cast};
use tracing::field::Empty;

use super::WeightSync;
use super::steps::{Report, Survey, Terms, read_parts, receive, send, survey, write_part};
use crate::collective::{SUBMISSION_ORDER, check_distinct};
use crate::{Error, Result, Transport, calls};

/// The actors time each other's steps. In case all are frozen, the driver allows a timeout for each of
/// these too.
const BYTES_PER_TIMEOUT: usize = 16 << 20;
/// Once the targets have failed, the sources may know better why.
const TIME_TO_EXPLAIN: Duration = Duration::from_secs(10);

/// One call of `send`.
pub(super) struct Run<'a> {
    sync: &'a WeightSync,
    ray: &'a Ray,
    sources: Vec<ActorHandle>,
    targets: Vec<ActorHandle>,
    /// The targets that are left out, by their place in the list.
    failures: BTreeMap<usize, Error>,
    /// By the targets that have the version.
    bytes_read: u64,
}

/// What the survey has found.
struct Surveyed {
    terms: Terms,
    sources: Vec<Survey>,
    /// Those that answered, each after its place in the list.
    targets: Vec<(usize, Survey)>,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        sync: &'a WeightSync,
        ray: &'a Ray,
        sources: Vec<ActorHandle>,
        targets: Vec<ActorHandle>,
    ) -> Result<Self> {
        sync.cast.map_or(Ok(()), check_cast).map_err(|error| sync.refusal(error))?;
        if sources.is_empty() {
            return Err(sync.refusal("there is no source. Give at least one"));
        } else if sync.deltas && sync.transport != Transport::Yr {
            return Err(sync.refusal("deltas go through the store. Use `Transport::Yr`"));
        }
        check_distinct("the sync, with its sources first,", &[&sources[..], &targets].concat())?;
        Ok(Self { sync, ray, sources, targets, failures: BTreeMap::new(), bytes_read: 0 })
    }

    /// With `wants_all`, a tensor that a target lacks is a mistake, unless there are layouts.
    pub(super) fn finish(mut self, wants_all: bool) -> Result<u64> {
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
            let version = self.survey(wants_all).and_then(|surveyed| {
                self.send(&surveyed)?;
                if surveyed.terms.deltas {
                    self.pass_parts(&surveyed)?;
                }
                Ok(surveyed.terms.version)
            });
            span.record("version", version.as_ref().ok()).record("bytes", self.bytes_read);
            version.and_then(|version| self.check_all_have(version))
        })
    }

    fn survey(&mut self, wants_all: bool) -> Result<Surveyed> {
        let &WeightSync { ref name, transport, bucket_bytes, timeout, cast, deltas } = self.sync;
        let sources =
            self.sources.iter().map(|one| survey::remote(name, false, deltas).run_in(one));
        let sources = Vec::from_iter(sources);
        let calls = self.call_targets(|actor| survey::remote(name, true, deltas).run_in(actor));
        let sources = calls::all(self.ray, sources, timeout)?;
        let targets = self.wait_for_targets("answer", calls);
        let is_own =
            |error: &Error| matches!(error, Error::Ray(own) if own.kind() == ErrorKind::Failed);
        if let Some((place, error)) = self.failures.iter().find(|(_, error)| is_own(error)) {
            return Err(self.sync.refusal(format!("in target {place}, {error}")));
        }
        let version = self.common_version(&sources)?;
        Samples::check_agree(sources.iter().map(|one| &one.samples))
            .map_err(|error| self.sync.refusal(error))?;
        let mut all = sources.iter().chain(targets.iter().map(|(_, survey)| survey));
        let last = targets.iter().map(|(_, survey)| survey.ticket).max().unwrap_or_default();
        let terms = Terms {
            name: name.clone(),
            ticket: last.next(),
            version,
            sources: sources.len(),
            targets: targets.len(),
            cast,
            by_hccl: transport == Transport::Hccl,
            most_bytes: bucket_bytes,
            timeout,
            wants_all: wants_all && all.all(|one| !one.has_layout),
            deltas,
        };
        Ok(Surveyed { terms, sources, targets })
    }

    fn common_version(&self, sources: &[Survey]) -> Result<u64> {
        let version = |(place, source): (usize, &Survey)| {
            let problem =
                || format!("source {place} has no version. Give it one with `Weights::update`");
            source.version.ok_or_else(|| self.sync.refusal(problem()))
        };
        let versions = sources.iter().enumerate().map(version).collect::<Result<Vec<_>>>()?;
        match versions.iter().position(|version| *version != versions[0]) {
            None => Ok(versions[0]),
            Some(place) => Err(self.sync.refusal(format!(
                "source 0 has version {}, but source {place} has {}. Update all first",
                versions[0], versions[place]
            ))),
        }
    }

    /// Has the sources send and the targets receive. It fails if a source does, or a target refuses.
    fn send(&mut self, Surveyed { terms, sources, targets }: &Surveyed) -> Result<()> {
        let addresses = Vec::from_iter(targets.iter().filter_map(|(_, survey)| survey.address));
        let order = SUBMISSION_ORDER.lock();
        let receives = self.call_targets(|actor| receive::remote(terms).run_in(actor));
        let sends = self.sources.iter().zip(sources).enumerate().map(|(rank, (actor, survey))| {
            send::remote(terms, rank, survey.edits, &addresses).run_in(actor)
        });
        // Each call's target, or `None` for a source.
        let (mut places, mut calls): (Vec<_>, Vec<_>) = sends.map(|call| (None, call)).unzip();
        drop(order);
        for (place, call) in receives {
            places.push(Some(place));
            calls.push(call);
        }

        let largest = targets.iter().map(|(_, survey)| survey.bytes).max().unwrap_or(0);
        let steps = u32::try_from(3 + largest / BYTES_PER_TIMEOUT).unwrap_or(u32::MAX);
        let mut give_up = deadline::after(terms.timeout.saturating_mul(steps));
        let (mut lost, mut served) = (BTreeMap::new(), 0);
        // A target that has stalled will not say more than the sources have.
        let is_awaited = |place: &Option<usize>, lost: &BTreeMap<usize, Error>| {
            !matches!(place.and_then(|place| lost.get(&place)), Some(Error::TimedOut(_)))
        };
        while served < targets.len() && places.iter().any(|place| is_awaited(place, &lost)) {
            let left = give_up.saturating_duration_since(Instant::now());
            let Some(&first) = self.ray.wait(&calls, 1, left)?.first() else { break };
            match (places.remove(first), calls.remove(first).get()) {
                (_, Ok(Report::Received(bytes))) => {
                    (self.bytes_read, served) = (self.bytes_read + bytes, served + 1)
                }
                (Some(place), Err(error)) => drop(self.failures.insert(place, error.into())),
                (_, Ok(Report::Sent(failures))) => {
                    lost.extend(failures.into_iter().map(|(one, why)| (targets[one].0, told(why))));
                    give_up = give_up.min(deadline::after(terms.timeout));
                }
                (_, Ok(Report::Stopped(Some(one), why))) => {
                    let (place, why) = (targets[one].0, told(why));
                    return Err(self.sync.refusal(format!("in target {place}, {why}")));
                }
                (_, Ok(Report::Stopped(None, why))) => return Err(told(why)),
                (None, Err(error)) => {
                    // The targets may still be waiting for this source's offer.
                    let cause = yr_transport::ErrorKind::Other.because(error.to_string());
                    Workers::At(&addresses).call_off(terms.ticket, &cause);
                    return Err(error.into());
                }
            }
            if places.iter().all(Option::is_none) {
                give_up = give_up.min(deadline::after(TIME_TO_EXPLAIN));
            }
        }
        for place in places.into_iter().flatten() {
            let late = || Error::TimedOut("the actors gave no answer. Check that they run".into());
            self.failures.insert(place, lost.remove(&place).unwrap_or_else(late));
        }
        Ok(())
    }

    /// For deltas: each source stores a part, and each target reads them all.
    fn pass_parts(&mut self, Surveyed { terms, sources, targets }: &Surveyed) -> Result<()> {
        let uncast = BTreeSet::from_iter(targets.iter().flat_map(|(_, one)| one.float32.clone()));
        let writes = self.sources.iter().zip(sources);
        let writes =
            writes.map(|(actor, one)| write_part::remote(terms, one.edits, &uncast).run_in(actor));
        let parts = calls::all(self.ray, writes.collect(), terms.timeout)?;
        let reads = self.call_targets(|actor| read_parts::remote(terms, &parts).run_in(actor));
        self.bytes_read =
            self.wait_for_targets("read the weights", reads).iter().map(|one| one.1).sum();
        Ok(())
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

    /// Makes a call in each target that is not left out.
    fn call_targets<T>(
        &self,
        call: impl Fn(&ActorHandle) -> ObjectRef<T>,
    ) -> Vec<(usize, ObjectRef<T>)> {
        let targets =
            self.targets.iter().enumerate().filter(|(place, _)| !self.failures.contains_key(place));
        targets.map(|(place, actor)| (place, call(actor))).collect()
    }

    /// The results of the targets that succeed in time. The others are left out from here on.
    fn wait_for_targets<T: Value>(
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

/// What a source has reported.
fn told(failure: Failure) -> Error {
    match yr_transport::Error::from(failure) {
        error if error.kind() == yr_transport::ErrorKind::TimedOut => {
            Error::TimedOut(error.to_string())
        }
        error => error.into(),
    }
}
