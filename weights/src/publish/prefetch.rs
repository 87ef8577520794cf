//! Brings a version to a worker's host ahead of its pull.
//!
//! A thread reads the version into a *stage*: tensors in host memory that are just like the worker's
//! own. So the casts, the transposes and the links are behind it, and the pull only copies the stage.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Tensor};
use parking_lot::{Condvar, Mutex, MutexGuard};
use uuid::Uuid;
use yr_transport::Client;

use super::catalog::Version;
use super::search::Search;
use super::{NEED, PullOptions};
use crate::copy::{self, Job};
use crate::description::Binding;
use crate::part::{Reader, Request};
use crate::{ErrorKind, Result, if_full, prefix};

const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);
/// A prefetch has seen a version this soon after a pull has, if it wants the same.
const TIME_TO_CHOOSE: Duration = Duration::from_millis(300);
const UNWANTED: &str = "another has begun, or its `Puller` or `Weights` is gone";

/// A [prefetch](crate::Puller::prefetch) that is under way or over. It goes on if this is dropped.
#[derive(Clone, Debug, Default)]
pub struct Prefetch(Arc<(Mutex<Progress>, Condvar)>);

#[derive(Debug, Default)]
struct Progress {
    /// The version that is being read, after its line.
    chosen: Option<(Option<Uuid>, Version)>,
    outcome: Option<Result<u64>>,
}

impl Prefetch {
    /// Waits until the version is on this host, and gives its number.
    pub fn wait(&self) -> Result<u64> {
        loop {
            if let Some(outcome) = self.wait_while(|_| true)? {
                return outcome;
            }
        }
    }

    /// What [`wait`](Self::wait) gives, if it would not have to wait.
    pub fn outcome(&self) -> Option<Result<u64>> {
        self.0.0.lock().outcome.clone()
    }

    /// Gives the outcome, unless it stops waiting first. The outer error is an interrupt.
    fn wait_while(&self, is_worth_it: impl Fn(&Progress) -> bool) -> Result<Option<Result<u64>>> {
        let (progress, has_ended) = &*self.0;
        loop {
            let mut progress = progress.lock();
            if progress.outcome.is_some() || !is_worth_it(&progress) {
                return Ok(progress.outcome.clone());
            }
            has_ended.wait_for(&mut progress, INTERRUPT_PERIOD);
            drop(progress);
            deadline::interrupt::check()?;
        }
    }
}

/// A puller's last prefetch. Dropping this ends it.
#[derive(Debug, Default)]
pub(super) struct Prefetcher {
    /// Locked by a prefetch's thread throughout.
    stage: Arc<Mutex<Stage>>,
    last: Option<Last>,
}

#[derive(Debug)]
struct Last {
    prefetch: Prefetch,
    wanted: Option<u64>,
    /// The binding's fingerprint, and the cast.
    form: (u64, Option<DType>),
    /// Its thread gives up once this is gone.
    _interest: Arc<()>,
}

#[derive(Debug, Default)]
pub(super) struct Stage {
    fingerprint: Option<u64>,
    tensors: Vec<Tensor>,
    pub(super) reader: Reader,
    /// The version that the tensors hold, and the copies that pass it on.
    held: Option<(Version, Vec<Job>)>,
}

impl Prefetcher {
    pub(super) fn start(
        &mut self,
        client: &Client,
        name: &str,
        binding: Arc<Binding>,
        options: &PullOptions,
    ) -> Result<Prefetch> {
        let (prefetch, _interest) = (Prefetch::default(), Arc::new(()));
        let (interest, form) = (Arc::downgrade(&_interest), (binding.fingerprint, options.cast));
        let (stage, own, client) = (Arc::clone(&self.stage), prefetch.clone(), client.clone());
        let (name, wanted, options) = (name.to_owned(), options.version, options.clone());
        let work = move || {
            let _wait =
                deadline::waits::begin(format!("a prefetch of the weights {name:?}")).logged();
            let fill = || stage.lock().fill(&client, &prefix(&name)?, &binding, &options, &own);
            let explain = |error| match interest.strong_count() == 0 {
                true => ErrorKind::Other.because(UNWANTED),
                false => if_full(error, NEED),
            };
            let outcome = deadline::interrupt::when_unwanted(interest.clone(), fill)
                .map_err(|error| super::during("prefetch", &name, explain(error)));
            own.0.0.lock().outcome = Some(outcome);
            own.0.1.notify_all();
        };
        deadline::spawn("weights-prefetch", work)?;
        self.last = Some(Last { prefetch: prefetch.clone(), wanted, form, _interest });
        Ok(prefetch)
    }

    fn last_for(&self, request: Request) -> Option<&Last> {
        // What has needed no cast is the same with any.
        let suits = |&&Last { form: (fingerprint, cast), .. }: &&Last| {
            fingerprint == request.binding.fingerprint && (cast.is_none() || cast == request.cast)
        };
        self.last.as_ref().filter(suits)
    }

    /// The version of the `wanted` number that it has got or is getting, after its line.
    pub(super) fn version_for(
        &self,
        request: Request,
        wanted: Option<u64>,
    ) -> Option<(Option<Uuid>, Version)> {
        let progress = self.last_for(request)?.prefetch.0.0.lock();
        let chosen = progress.chosen.as_ref().filter(|(_, one)| Some(one.stamp.version) == wanted);
        chosen.filter(|_| !matches!(progress.outcome, Some(Err(_)))).cloned()
    }

    /// The stage, if it holds this version. It waits for a prefetch that is getting that.
    pub(super) fn staged(
        &self,
        client: &Client,
        version: &Version,
        request: Request,
    ) -> Result<Option<MutexGuard<'_, Stage>>> {
        let Some(Last { prefetch, wanted, .. }) = self.last_for(request) else { return Ok(None) };
        let (may_choose, since) =
            (wanted.is_none_or(|one| one == version.stamp.version), Instant::now());
        let is_getting_it = |progress: &Progress| {
            let may_be_it = match &progress.chosen {
                Some((_, chosen)) => chosen == version,
                None => may_choose && since.elapsed() < TIME_TO_CHOOSE,
            };
            may_be_it && client.deadline().is_none_or(|deadline| Instant::now() < deadline)
        };
        // If it has failed, a plain pull gives the reason or succeeds.
        if !matches!(prefetch.wait_while(is_getting_it)?, Some(Ok(_))) {
            return Ok(None);
        }
        let stage = self.stage.lock();
        let can_judge = !request.reads_all_names || stage.reader.not_taken().is_some();
        let is_held = stage.held.as_ref().is_some_and(|(held, _)| held == version);
        Ok((can_judge && is_held).then_some(stage))
    }
}

impl Stage {
    fn fill(
        &mut self,
        client: &Client,
        prefix: &str,
        binding: &Binding,
        options: &PullOptions,
        prefetch: &Prefetch,
    ) -> Result<u64> {
        let description = &binding.description;
        if self.fingerprint != Some(binding.fingerprint) {
            *self = Self::default();
            for (tensor, &dtype) in description.tensors.iter().zip(&description.dtypes) {
                self.tensors.push(Tensor::zeros(dtype, tensor.shape())?);
            }
            self.fingerprint = Some(binding.fingerprint);
        }
        let request = Request {
            trusts_targets: true,
            // A worker that may be the whole model will have to show that, if it pulls the newest.
            reads_all_names: options.strict
                || crate::coverage::check_no_slices(description).is_ok(),
            mailboxes: Some(prefix),
            ..Request::new(binding, options.cast)
        };
        let (mut search, give_up) =
            (Search::new(client, prefix, options.version), deadline::after(options.wait));
        loop {
            let Some(version) = search.wait_or_give_up(give_up)? else { continue };
            let line = search.last_seen.unwrap_or_default().0;
            (prefetch.0.0.lock().chosen, self.held) = (Some((line, version.clone())), None);
            let mut targets = Vec::from_iter(&mut self.tensors);
            match self.reader.read(client, &version.parts, request, &mut targets, || Ok(())) {
                Err(error) if error.kind() == ErrorKind::Expired && Instant::now() < give_up => {
                    prefetch.0.0.lock().chosen = None;
                    search.miss(&version, error);
                }
                outcome => {
                    outcome?;
                    let number = version.stamp.version;
                    self.held = Some((version, self.reader.onward_copies(description)));
                    return Ok(number);
                }
            }
        }
    }

    /// Does what a read by the tensors' own `reader` would.
    pub(super) fn pass_on(
        &self,
        request: Request,
        targets: &mut [&mut Tensor],
        reader: &mut Reader,
        before_writing: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.reader.check_coverage(request)?;
        before_writing()?;
        let jobs = self.held.as_ref().map_or(&[][..], |(_, jobs)| jobs);
        reader.forget();
        reader.stats.writes += 1;
        reader.stats.bytes_by_device += copy::copy(&Vec::from_iter(&self.tensors), targets, jobs)?;
        reader.stats.bytes_read += jobs.iter().map(Job::bytes_read).sum::<usize>() as u64;
        Ok(())
    }
}
