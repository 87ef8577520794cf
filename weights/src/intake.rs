//! Takes a version in steps, for an inference engine that says for itself what it holds.
//!
//! Such a worker must see the checkpoint's names before it has a layout, and may have room for only
//! some tensors at a time. Its engine also has its own way for the workers to agree. So:
//!
//! 1. Each [finds](Intake::find) a published version, or [meets](Intake::meet) trainers that send.
//! 2. All [choose](Intake::choose) what the first has found, and work out their [`Step`]s from its
//!    [checkpoint](Intake::checkpoint).
//! 3. Each [checks](Intake::check) its steps. If all are content, they [take](Intake::take) them.
//! 4. Each [ends](Intake::end) the intake.

use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use serde::{Deserialize, Serialize};
use yr_transport::Client;

use crate::copy::check_cast;
use crate::description::{Binding, Description, hash};
use crate::part::{self, Checkpoint, Part, Reader, Request};
use crate::recent::Recent;
use crate::send::{Means, Portion, Receiver, ReceivingSide, Ticket, Visit};
use crate::{ErrorKind, ReceiveOptions, Result, Stats, if_full, invalid, prefix, publish};

/// One worker's side of some weights. Keep it from one version to the next, since it has the plans.
#[derive(Debug)]
pub struct Intake {
    prefix: String,
    name: String,
    source: Option<Source>,
    /// Whether no step of this version has been taken.
    is_first_step: bool,
    /// By the fingerprints of their steps.
    readers: Recent<u64, Reader>,
    receiving: ReceivingSide,
    /// What it has done.
    pub stats: Stats,
}

#[derive(Debug)]
enum Source {
    Published(Vec<Part>),
    /// With how long a trainer may stay silent.
    Sent(Visit, Duration),
}

/// A version that one worker has found, for the others to take too.
#[derive(Debug, Serialize, Deserialize)]
pub struct Found {
    /// Its number.
    pub version: u64,
    /// Versions that have the same have the same checkpoint.
    pub fingerprint: u64,
    origin: Origin,
}

#[derive(Debug, Serialize, Deserialize)]
enum Origin {
    Parts(Vec<Part>),
    Call(Ticket),
}

/// Some tensors that are filled together, described before they need exist.
#[derive(Debug)]
pub struct Step {
    binding: Binding,
    cast: Option<DType>,
}

impl Step {
    /// `dtypes` are those of the layout's tensors, and `cast` is what floats may be turned into.
    pub fn new(layout: &Layout, dtypes: Vec<DType>, cast: Option<DType>) -> Result<Self> {
        cast.map_or(Ok(()), check_cast)?;
        if dtypes.len() != layout.tensors().len() {
            return Err(invalid("a step needs one dtype for each tensor"));
        }
        let description = Description { tensors: layout.tensors().to_vec(), dtypes };
        Ok(Self { binding: Binding::of(description), cast })
    }

    fn check_fits(&self, given: &[Tensor]) -> Result<()> {
        let Description { tensors, dtypes } = &self.binding.description;
        let described = tensors.iter().zip(dtypes).map(|(one, &dtype)| (one.shape(), dtype));
        if described.eq(given.iter().map(|one| (one.shape(), one.dtype()))) {
            return Ok(());
        }
        Err(invalid("the tensors' shapes or dtypes have changed since they were planned for"))
    }

    fn portion(&self) -> Portion<'_> {
        Portion { binding: &self.binding, cast: self.cast }
    }

    fn request<'a>(&'a self, mailboxes: Option<&'a str>) -> Request<'a> {
        Request { mailboxes, ..Request::new(&self.binding, self.cast) }
    }
}

impl Intake {
    /// For the weights that trainers publish or send under `name`.
    pub fn new(name: String) -> Result<Self> {
        let (source, is_first_step, readers, receiving, stats) = Default::default();
        Ok(Self { prefix: prefix(&name)?, name, source, is_first_step, readers, receiving, stats })
    }

    /// Waits for the newest whole version, or for that one.
    pub fn find(&self, client: &Client, wanted: Option<u64>, wait: Duration) -> Result<Found> {
        let (version, parts) = publish::find(client, &self.prefix, wanted, wait)?;
        let fingerprint = hash(&Vec::from_iter(parts.iter().map(Part::fingerprint)));
        Ok(Found { version, fingerprint, origin: Origin::Parts(parts) })
    }

    /// Waits for trainers that send. They then wait in turn, until the [end](Self::end).
    pub fn meet(&mut self, client: &Client, options: &ReceiveOptions) -> Result<Found> {
        self.end(Some("the worker has begun another update"));
        let (receiver, post) = self.receiving.listen(client, &self.name, options)?;
        let meet = |means: Means| receiver.meet(options.into(), means, post);
        let visit = Means::of(client, options.wait, meet)?;
        let (version, fingerprint, call) = (visit.version(), visit.fingerprint(), visit.call);
        self.source = Some(Source::Sent(visit, options.wait));
        Ok(Found { version, fingerprint, origin: Origin::Call(call) })
    }

    /// Makes this the version to take. One that is sent must be the one that it has met.
    pub fn choose(&mut self, found: Found) -> Result<()> {
        self.is_first_step = true;
        match (found.origin, &self.source) {
            (Origin::Parts(parts), None) => self.source = Some(Source::Published(parts)),
            (Origin::Call(call), Some(Source::Sent(visit, _))) if visit.call == call => (),
            _ => {
                let problem = "the engine's workers are in different updates. Update it again";
                return Err(ErrorKind::Other.because(problem));
            }
        }
        Ok(())
    }

    /// The tensors that the trainers have between them.
    pub fn checkpoint(&mut self, client: &Client) -> Result<Checkpoint> {
        let as_named = match self.source.as_mut().ok_or_else(has_no_version)? {
            Source::Published(parts) => part::checkpoint(client, parts),
            Source::Sent(visit, wait) => Means::of(client, *wait, |means| {
                let described = visit.descriptions(means)?.iter();
                let tensors = described.flat_map(|one| one.tensors.iter().zip(&one.dtypes));
                Ok(tensors.flat_map(|(one, &dtype)| part::listed(one.pieces(), dtype)).collect())
            }),
        };
        Ok(part::unwrapped(as_named?).0)
    }

    /// Fails if the step would be refused.
    pub fn check(&mut self, client: &Client, step: &Step) -> Result<()> {
        let Self { source, readers, receiving, stats, .. } = self;
        match source.as_mut().ok_or_else(has_no_version)? {
            Source::Published(parts) => with_reader(readers, stats, step, |reader| {
                reader.check(client, parts, step.request(None))
            }),
            Source::Sent(visit, wait) => Means::of(client, *wait, |means| {
                receiver(receiving)?.check(visit, means, step.portion(), stats)
            }),
        }
    }

    /// Overwrites the step's tensors, which come in name order. If it fails, they are as they were
    /// unless `stats.writes` has risen.
    pub fn take(&mut self, client: &Client, step: &Step, tensors: &mut [Tensor]) -> Result<()> {
        step.check_fits(tensors)?;
        let mut targets = step.binding.targets(tensors)?;
        // Trainers cut their shares for each layout that they hear of, and later steps are many.
        let mailboxes = std::mem::take(&mut self.is_first_step).then_some(&self.prefix[..]);
        let Self { source, readers, receiving, stats, .. } = self;
        match source.as_mut().ok_or_else(has_no_version)? {
            Source::Published(parts) => with_reader(readers, stats, step, |reader| {
                reader.read(client, parts, step.request(mailboxes), &mut targets.tensors, || Ok(()))
            }),
            Source::Sent(visit, wait) => Means::of(client, *wait, |means| {
                receiver(receiving)?.take(visit, means, step.portion(), &mut targets.tensors, stats)
            }),
        }
    }

    /// Lets go of the version. Trainers that send learn that the worker has it, or of its `refusal`.
    pub fn end(&mut self, refusal: Option<&str>) {
        match (self.source.take(), &mut self.receiving.receiver) {
            (Some(Source::Sent(visit, _)), Some(receiver)) => {
                receiver.end(visit, refusal.map(invalid).as_ref());
            }
            (Some(_), _) => self.readers.end_call(),
            (None, _) => (),
        }
    }
}

fn with_reader(
    readers: &Recent<u64, Reader>,
    stats: &mut Stats,
    step: &Step,
    work: impl FnOnce(&mut Reader) -> Result<()>,
) -> Result<()> {
    let reader = readers.get(step.binding.fingerprint);
    let mut reader = reader.lock();
    reader.stats = *stats;
    let outcome = work(&mut reader);
    *stats = reader.stats;
    outcome.map_err(|error| if_full(error, publish::NEED))
}

fn receiver(receiving: &ReceivingSide) -> Result<&Receiver> {
    receiving.receiver.as_ref().ok_or_else(has_no_version)
}

fn has_no_version() -> crate::Error {
    invalid("no version has been chosen")
}
