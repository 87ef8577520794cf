//! A worker's side.
//!
//! A pull is a [meeting](crate::meeting) of the worker's team, or of the worker alone. In one round
//! rank 0 picks the version, in the next all say whether they have got its first chunks, and only
//! then do they write. In the third they say whether they have got the rest. If one came too late
//! for either, they all pick again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ascend_tensor::Tensor;
use reshard::{Layout, Piece};
use tracing::field::Empty;
use yr_transport::Client;

use super::catalog::Version;
use super::prefetch::Prefetcher;
use super::search::Search;
use super::{Prefetch, Published, PullOptions};
use crate::binder::{Binder, Bound};
use crate::copy::check_cast;
use crate::description::{Binding, Targets, hash};
use crate::hosts::Hosts;
use crate::meeting::seat::Seat;
use crate::meeting::{Advice, Group, Meeting};
use crate::part::{Part, Reader, Request, Stats};
use crate::send::ReceivingSide;
use crate::{Error, ErrorKind, ReceiveOptions, Result, coverage, if_full, invalid, names};

/// Even after its wait, a pull goes on until so many versions were freed before it had got them.
const FEWEST_TRIES: usize = 16;

const SPOILT: &str = ". The tensors now hold no whole version, so get one before using them";

pub(crate) const NEED: &str = "some chunks of 16 MiB for each worker that pulls from other hosts";

const ADVICE: Advice = Advice {
    if_missing: "Every worker of the team must pull at the same time, each from its own process or \
                 thread",
    if_taken: "Give each worker its own rank, and each engine its own name for its team",
};

/// One worker's side of some weights. Keep it from one version to the next: it has the plan, and
/// knows which version the tensors hold.
///
/// ```
/// use ascend_tensor::{DType, Tensor};
/// use ray_ascend_weights::{Layout, Piece, PullOptions, Puller};
/// # use ray_ascend_weights::{PublishOptions, Publisher};
///
/// let store = yr_transport::Worker::start()?;
/// let client = store.connect()?;
/// // A trainer has published the matrix [[1, 2], [3, 4]] as version 7.
/// # let matrix = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// # let mut publisher = Publisher::new("policy", Layout::new());
/// # publisher.publish(&client, 7, [("w", &matrix)], &PublishOptions::new(0, 1))?;
///
/// // This worker holds its second column, and is the only one of its engine.
/// let mut layout = Layout::new();
/// layout.insert("column", [2, 1], [Piece::of("w", [2, 2]).narrow(1, 1..2)])?;
/// let mut column = Tensor::zeros(DType::F32, &[2, 1])?;
///
/// let mut puller = Puller::new("policy", layout);
/// let newest = PullOptions::new().team("engine", 0, 1);
/// assert_eq!(puller.pull(&client, [("column", &mut column)], &newest)?, 7);
/// assert_eq!(column.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Puller {
    name: String,
    binder: Binder,
    reader: Reader,
    /// What the tensors hold.
    version: Option<u64>,
    /// Where the ranks were that published the last version it tried.
    trainers: Hosts,
    /// Its rank in its team.
    seat: Option<Seat>,
    receiving: ReceivingSide,
    prefetcher: Prefetcher,
    /// Of the last pull, if its plan has seen all the published names.
    not_taken: Option<Arc<BTreeSet<String>>>,
}

impl Puller {
    /// For the weights that trainers publish under `name`. A tensor that `layout` lacks is the
    /// whole of the checkpoint's tensor of its own name.
    pub fn new(name: impl Into<String>, layout: Layout) -> Self {
        Self {
            name: name.into(),
            binder: Binder::new(layout),
            reader: Reader::default(),
            version: None,
            trainers: Hosts::default(),
            seat: None,
            receiving: ReceivingSide::default(),
            prefetcher: Prefetcher::default(),
            not_taken: None,
        }
    }

    /// For when the tensors have been sharded anew.
    pub fn set_layout(&mut self, layout: Layout) {
        self.binder = Binder::new(layout);
    }

    /// Overwrites the tensors, on any devices, with a whole version, and gives its number.
    ///
    /// A worker that holds slices of tensors, or only some layers or experts, must name a
    /// [team](PullOptions::team) or a [version](PullOptions::version). If each of an engine's workers
    /// took the newest by itself, a publish could come between them.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) if the wait ends, [`Expired`](ErrorKind::Expired) if the
    /// version has been freed, and [`InvalidInput`](ErrorKind::InvalidInput) if the tensors don't
    /// fit it. They are then as they were, unless [`Puller::version`] has become `None`.
    pub fn pull<'a>(
        &mut self,
        client: &Client,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
        options: &PullOptions,
    ) -> Result<u64> {
        let (name, before) = (&self.name, self.stats());
        let span =
            tracing::debug_span!("pull", name, version = Empty, ranks = Empty, bytes = Empty);
        let _wait = deadline::waits::begin(format!("a pull of the weights {name:?}")).logged();
        let pulled = deadline::timed!(
            span.clone(),
            self.try_pull(client, self.bind(tensors, options), options).inspect(|version| {
                span.record("version", version).record("ranks", self.trainers.0.len());
                span.record("bytes", self.stats().bytes_read - before.bytes_read);
            })
        );
        pulled.map_err(|error| {
            let team = self.seat.as_ref().map(Seat::hosts).unwrap_or_default();
            let error = team.explain("the team", self.trainers.explain("the trainer", error));
            self.after_failure("pull", before, error)
        })
    }

    /// Begins to bring this worker's share of a version into host memory, on another thread. It
    /// writes no tensor, and ends an earlier prefetch.
    ///
    /// A [`pull`](Self::pull) of that version, with the same cast, is then one local copy. It first
    /// waits for the prefetch, and succeeds even if the version has been freed since. The puller
    /// keeps that memory for its next prefetch. The options' team is not used.
    pub fn prefetch<'a>(
        &mut self,
        client: &Client,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
        options: &PullOptions,
    ) -> Result<Prefetch> {
        let tensors = Vec::from_iter(tensors);
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_ref(), *tensor)).collect();
        self.start_prefetch(client, self.binder.bind(&named), options)
    }

    /// Like [`prefetch`](Self::prefetch), for the tensors of the last call, which may be in use.
    /// It gives `None` if there has been no call with this layout.
    pub fn prefetch_as_before(
        &mut self,
        client: &Client,
        options: &PullOptions,
    ) -> Result<Option<Prefetch>> {
        let Some(binding) = self.binder.last() else { return Ok(None) };
        self.start_prefetch(client, Ok(binding), options).map(Some)
    }

    fn start_prefetch(
        &mut self,
        client: &Client,
        binding: Result<Arc<Binding>>,
        options: &PullOptions,
    ) -> Result<Prefetch> {
        let start = || {
            options.cast.map_or(Ok(()), check_cast)?;
            self.prefetcher.start(client, &self.name, binding?, options)
        };
        start().map_err(|error| super::during("prefetch", &self.name, error))
    }

    /// The published tensors of which the last pull took nothing, in the order of their names.
    ///
    /// A worker that has read only its own part of the trainers' lists reads the newest version's now.
    pub fn not_taken(&self, client: &Client) -> Result<Vec<String>> {
        if let Some(known) = self.not_taken_if_known() {
            return Ok(known.iter().cloned().collect());
        }
        let binding = self.binder.last().filter(|_| self.version.is_some());
        let binding =
            binding.ok_or_else(|| invalid("the tensors hold no version. Pull one first"))?;
        let published =
            Published::find(client, &self.name, &PullOptions::new().wait(Duration::ZERO))?;
        let all = || published.tensors().map(|(name, ..)| name);
        let (held, _) = names::align(binding.description.pieces().map(Piece::name), all());
        let held = BTreeSet::from_iter(held);
        Ok(all().filter(|name| !held.contains(*name)).map(str::to_owned).collect())
    }

    /// The same, unless that would take a request.
    pub fn not_taken_if_known(&self) -> Option<&BTreeSet<String>> {
        self.not_taken.as_deref()
    }

    /// Overwrites the tensors, on any devices, with what the trainers [send](crate::Publisher::send)
    /// meanwhile, and gives its version.
    ///
    /// # Errors
    /// The tensors are then as they were, unless [`Puller::version`] has become `None`.
    pub fn receive<'a>(
        &mut self,
        client: &Client,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
        options: &ReceiveOptions,
    ) -> Result<u64> {
        let before = self.stats();
        let Self { name, binder, receiving, reader, .. } = self;
        let span = tracing::debug_span!("receive", name, rank = options.rank);
        let _wait = deadline::waits::begin(format!("a receive of the weights {name:?}")).logged();
        let stats = &mut reader.stats;
        let received = deadline::timed!(
            span,
            receiving.receive(client, name, binder.bind_targets(tensors), stats, options)
        );
        let version = received.map_err(|error| self.after_failure("receive", before, error))?;
        // No published version is a base for deltas now.
        self.forget();
        Ok(*self.version.insert(version))
    }

    /// Like [`refuse`](Self::refuse), for a [`receive`](Self::receive). It fails the trainers' calls.
    pub fn refuse_receive(&mut self, client: &Client, reason: &str, options: &ReceiveOptions) {
        let Self { name, receiving, reader, .. } = self;
        // The error is the reason.
        let _ = receiving.receive(client, name, Err(invalid(reason)), &mut reader.stats, options);
    }

    /// Stands in for a [`pull`](Self::pull) that this worker can't make, so that the calls of the
    /// rest of its team fail at once with this `reason`, instead of waiting.
    pub fn refuse(&mut self, client: &Client, reason: &str, options: &PullOptions) {
        if let Ok(group) = self.group(client, options) {
            group.refuse(&mut self.seat, &invalid(reason));
        }
    }

    /// The version that the tensors hold all of. There is none after a call that failed midway.
    pub fn version(&self) -> Option<u64> {
        self.version
    }

    /// Says that something else has written the tensors, so that they hold no version.
    pub fn forget(&mut self) {
        self.version = None;
        self.reader.forget();
    }

    /// What its pulls and receives have done so far.
    pub fn stats(&self) -> Stats {
        self.reader.stats
    }

    fn after_failure(&mut self, action: &str, before: Stats, error: Error) -> Error {
        let is_spoilt = self.stats().writes != before.writes;
        if is_spoilt {
            self.forget();
        }
        let state = if is_spoilt { SPOILT } else { "" };
        super::during(action, &self.name, error.reworded(|error| format!("{error}{state}")))
    }

    fn group<'a>(&self, client: &'a Client, options: &'a PullOptions) -> Result<Group<'a>> {
        let team = options.team.as_ref();
        let prefix = format!("ra-team-{:016x}", hash(&(&self.name, team.map(|team| &team.name))));
        let place = team.map_or((0, 1), |team| (team.rank, team.size));
        let group = Group::new(client, prefix, place, options.wait, &ADVICE)?;
        Ok(Group { job: options.job.as_deref(), version: options.version, ..group })
    }

    fn bind<'a>(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a mut Tensor)>,
        options: &PullOptions,
    ) -> Result<Bound<'a>> {
        options.cast.map_or(Ok(()), check_cast)?;
        let (binding, targets) = self.binder.bind_targets(tensors)?;
        if is_on_its_own(options) {
            coverage::check_no_slices(&binding.description)?;
        }
        Ok((binding, targets))
    }

    /// `bound` is an error if this worker must refuse the call.
    fn try_pull(
        &mut self,
        client: &Client,
        bound: Result<Bound>,
        options: &PullOptions,
    ) -> Result<u64> {
        let (prefix, group) = (crate::prefix(&self.name)?, self.group(client, options)?);
        let (binding, mut targets) =
            bound.inspect_err(|error| group.refuse(&mut self.seat, error))?;
        let request = Request {
            binding: &binding,
            cast: options.cast,
            trusts_targets: options.same_tensors,
            needs_whole_model: is_on_its_own(options),
            is_strict: options.strict,
            reads_all_names: options.strict || is_on_its_own(options),
            mailboxes: Some(&prefix),
        };
        let seat = match group.size {
            1 => Seat::alone(),
            _ => self.seat.insert(Seat::take(&group)?).clone(),
        };
        let mut search = Search::new(client, &prefix, options.version);
        search.prefetched = self.prefetcher.version_for(request, options.version);
        group.meet(&seat, |meeting| {
            let mut tries = 1;
            loop {
                let version = pick(meeting, &group, &mut search)?;
                self.trainers.0 = version.parts.iter().map(Part::worker).collect();
                let outcome = self.read(meeting, client, &version, request, &mut targets);
                let may_retry =
                    tries < FEWEST_TRIES || group.rank > 0 || Instant::now() < group.give_up;
                match outcome {
                    Ok(()) => return Ok(*self.version.insert(version.stamp.version)),
                    Err(error) if error.kind() == ErrorKind::Expired && may_retry => {
                        search.miss(&version, error);
                    }
                    Err(error) => return Err(error),
                }
                tries += 1;
            }
        })
    }

    /// Writes the version, unless a worker of the team can't get it. Then it has expired for all.
    fn read(
        &mut self,
        meeting: &mut Meeting,
        client: &Client,
        version: &Version,
        request: Request,
        targets: &mut Targets,
    ) -> Result<()> {
        let mut report = |miss: Option<String>| {
            let first =
                meeting.round(miss, |all| Ok(Some(all.iter().flatten().next().cloned())))?;
            first.map_or(Ok(()), |miss| Err(ErrorKind::Expired.because(miss)))
        };
        let mut reported = None;
        let before_writing = || reported.get_or_insert_with(|| report(None)).clone();
        let (reader, targets) = (&mut self.reader, &mut targets.tensors);
        let (outcome, not_taken) = match self.prefetcher.staged(client, version, request)? {
            Some(staged) => (
                staged.pass_on(request, targets, reader, before_writing),
                staged.reader.not_taken(),
            ),
            None => (
                reader.read(client, &version.parts, request, targets, before_writing),
                reader.not_taken(),
            ),
        };
        if outcome.is_ok() {
            self.not_taken = not_taken;
        }
        match outcome {
            Err(error) if error.kind() != ErrorKind::Expired => Err(if_full(error, NEED)),
            Err(error) if matches!(reported, Some(Err(_))) => Err(error),
            outcome => report(outcome.err().map(|error| error.to_string())),
        }
    }
}

fn is_on_its_own(options: &PullOptions) -> bool {
    options.version.is_none() && options.team.is_none()
}

/// The round in which rank 0 waits for the version.
fn pick(meeting: &mut Meeting, group: &Group, search: &mut Search) -> Result<Version> {
    let picked = meeting.round((), |_| search.wait_or_give_up(group.give_up));
    match picked {
        // Its own time may have ended while rank 0 was still waiting for the trainers.
        Err(error)
            if error.kind() == ErrorKind::TimedOut
                && group.rank > 0
                && matches!(search.look(), Ok(None)) =>
        {
            let besides = search.give_up()?;
            Err(error.reworded(|error| format!("{error}. Besides, {besides}")))
        }
        picked => picked,
    }
}
