//! What the actors of a sync keep, and the calls that the driver makes in them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use ray_actor::remote;
use ray_ascend_weights::internals::{
    Address, Deltas, Failure, Means, Part, Reader, Receiver, Receiving, Request, Samples, Sender,
    Sending, Stop, Ticket, Workers, Writer, Written, stem, taken_over,
};
use serde::{Deserialize, Serialize};
use yr_transport::Client;

use crate::store::with_client;
use crate::weights::registered::State;
use crate::weights::{Piece, Route};
use crate::{DType, Error, Result, Tensor, Weights, job};

/// An actor's weights, without their description or data.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Survey {
    pub(super) version: Option<u64>,
    pub(super) edits: u64,
    pub(super) has_layout: bool,
    pub(super) bytes: usize,
    /// In a source.
    pub(super) samples: Samples,
    /// In a target, as are the fields below.
    pub(super) address: Option<Address>,
    pub(super) ticket: Ticket,
    /// For deltas, the stems of the checkpoint's names that it holds in float32.
    pub(super) float32: BTreeSet<String>,
}

/// What every actor is told of a sync.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) name: String,
    pub(super) ticket: Ticket,
    pub(super) version: u64,
    pub(super) sources: usize,
    pub(super) targets: usize,
    pub(super) cast: Option<DType>,
    pub(super) by_hccl: bool,
    pub(super) most_bytes: usize,
    pub(super) timeout: Duration,
    /// Whether a tensor that a target lacks is a mistake.
    pub(super) wants_all: bool,
    /// If so, the send only checks the input, and the bytes go as parts afterwards.
    pub(super) deltas: bool,
}

/// How an actor's side of a send has ended. Targets go by their numbers among those that take part.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// With the targets that lack the version.
    Sent(Vec<(usize, Failure)>),
    /// With the target that refused it, if one did.
    Stopped(Option<usize>, Failure),
    /// With the bytes that it read.
    Received(u64),
}

/// What a source keeps.
#[derive(Debug, Default)]
pub(in crate::weights) struct Outbox {
    sender: Sender,
    writer: Writer,
    /// For deltas, its last two parts, each after the count of edits and the dtypes that it was written
    /// with. The older is kept for the targets of a sync that is still running.
    parts: VecDeque<((u64, Vec<DType>), Written)>,
}

/// What a target keeps.
#[derive(Debug, Default)]
pub(in crate::weights) struct Inbox {
    /// The highest that it has begun.
    ticket: Ticket,
    receiver: Option<Receiver>,
    /// For deltas. Its statistics count the receiver's work too.
    pub(in crate::weights) reader: Reader,
    /// The count of edits after the reader's last write.
    last_read: u64,
}

#[remote]
pub(super) fn survey(name: &str, is_target: bool, for_deltas: bool) -> Result<Survey> {
    let weights = Weights::named(name)?;
    let common = |state: &State| Survey {
        version: state.version,
        edits: state.edits,
        has_layout: !state.layout.tensors().is_empty(),
        bytes: state.tensors.values().map(Tensor::byte_len).sum(),
        ..Survey::default()
    };
    if !is_target {
        let state = weights.0.state.read();
        let binding = state.binding()?;
        let samples = Samples::of(&binding.description, &binding.sources(state.tensors.values()))?;
        return Ok(Survey { samples, ..common(&state) });
    }
    let state = &mut *weights.0.state.write();
    let binding = state.binding()?;
    binding.targets(state.tensors.values_mut())?;
    let tensors = binding.description.tensors.iter().zip(&binding.description.dtypes);
    let uncast = tensors.filter(|(_, dtype)| for_deltas && **dtype == DType::F32);
    let float32 =
        uncast.flat_map(|(one, _)| one.pieces()).map(|one| stem(one.name()).into()).collect();
    let address = Some(listening(&mut state.inbox.receiver)?.address());
    Ok(Survey { address, ticket: state.inbox.ticket, float32, ..common(state) })
}

/// `edits` is as it was at the survey.
#[remote]
pub(super) fn send(terms: Terms, rank: usize, edits: u64, targets: Vec<Address>) -> Result<Report> {
    let weights = Weights::named(&terms.name)?;
    let state = weights.0.state.read();
    state.check_is_unchanged(edits)?;
    let binding = state.binding()?;
    let sending = Sending {
        call: terms.ticket,
        version: terms.version,
        rank,
        trainers: terms.sources,
        workers: Workers::At(&targets),
        cast: terms.cast,
        avoided: if terms.by_hccl { &[Route::Ipc] } else { &[] },
        most_bytes: terms.most_bytes,
        // Every target has just answered the survey.
        grace: terms.timeout,
    };
    let (tensors, means) = (binding.sources(state.tensors.values()), terms.means()?);
    let sent = weights.0.outbox.lock().sender.send(sending, means, &binding, &tensors, || Ok(()));
    Ok(match sent {
        Ok(lost) => Report::Sent(lost.iter().map(|(target, why)| (*target, why.into())).collect()),
        Err(Stop { worker, error }) => Report::Stopped(worker, (&error).into()),
    })
}

#[remote]
pub(super) fn receive(terms: Terms) -> Result<Report> {
    let weights = Weights::named(&terms.name)?;
    let state = &mut *weights.0.state.write();
    let (call, means, before) = (Some(terms.ticket), terms.means()?, state.inbox.reader.stats);
    let binding = state.take_turn(terms.ticket).and_then(|()| state.binding());
    let Inbox { receiver, reader, .. } = &mut state.inbox;
    let receiver = listening(receiver)?;
    let (mut targets, binding) = binding
        .and_then(|binding| Ok((binding.targets(state.tensors.values_mut())?, binding)))
        .inspect_err(|error| receiver.refuse(call, &as_refusal(error), || Ok(())))?;
    let Terms { targets: workers, wants_all, deltas: is_trial, .. } = terms;
    let (receiving, stats) = (Receiving { call, workers, wants_all, is_trial }, &mut reader.stats);
    let received =
        receiver.receive(receiving, means, &binding, &mut targets.tensors, stats, || Ok(()));
    drop(targets);
    let after = reader.stats;
    if after.writes != before.writes || received.is_ok() && !is_trial {
        state.begin_edit();
        state.version = received.as_ref().ok().copied();
    }
    Ok(received.map(|_| Report::Received(after.bytes_read - before.bytes_read))?)
}

/// Stores the source's part, as it would to publish. The tensors of the `uncast` names stay float32.
#[remote]
pub(super) fn write_part(terms: Terms, edits: u64, uncast: BTreeSet<String>) -> Result<Part> {
    let weights = Weights::named(&terms.name)?;
    let state = weights.0.state.read();
    state.check_is_unchanged(edits)?;
    let binding = state.binding()?;
    let described = binding.description.tensors.iter().zip(&binding.description.dtypes);
    let stored = Vec::from_iter(described.map(|(tensor, &dtype)| {
        let is_kept =
            tensor.pieces().iter().map(Piece::name).any(|name| uncast.contains(stem(name)));
        terms.cast.filter(|_| dtype == DType::F32 && !is_kept).unwrap_or(dtype)
    }));
    let (Outbox { writer, parts, .. }, contents) = (&mut *weights.0.outbox.lock(), (edits, stored));
    if let Some((_, last)) = parts.back().filter(|(known, _)| *known == contents) {
        return Ok(last.part.clone());
    }
    for (_, old) in parts.drain(..parts.len().saturating_sub(1)) {
        // One that can't be deleted is left to its lease.
        let _ = old.release();
    }
    let (tensors, base) =
        (binding.sources(state.tensors.values()), parts.back().map(|one| &one.1.part));
    let new = with_client(|client| {
        writer.write(client, &binding, &tensors, contents.1.clone(), Deltas::Since(base))
    })?;
    let part = new.part.clone();
    parts.push_back((contents, new));
    Ok(part)
}

/// Gives the bytes that it read.
#[remote]
pub(super) fn read_parts(terms: Terms, parts: Vec<Part>) -> Result<u64> {
    let weights = Weights::named(&terms.name)?;
    let state = &mut *weights.0.state.write();
    state.take_turn(terms.ticket)?;
    let (binding, Inbox { reader, last_read, .. }) = (state.binding()?, &mut state.inbox);
    if *last_read != state.edits {
        reader.forget();
    }
    let (before, mut targets) = (reader.stats, binding.targets(state.tensors.values_mut())?);
    let request = Request::new(&binding, terms.cast);
    let outcome =
        with_client(|client| reader.read(client, &parts, request, &mut targets.tensors, || Ok(())));
    drop(targets);
    let after = reader.stats;
    if outcome.is_ok() || after.writes != before.writes {
        state.begin_edit();
        (state.version, state.inbox.last_read) =
            (outcome.is_ok().then_some(terms.version), state.edits);
    }
    outcome.map(|()| after.bytes_read - before.bytes_read)
}

impl Terms {
    fn means(&self) -> Result<Means<'static>> {
        let hccl_device = self.by_hccl.then(job::assigned_device).transpose()?.flatten();
        Ok(Means { store: &store, hccl_device, wait: self.timeout, deadline: None })
    }
}

impl State {
    fn check_is_unchanged(&self, edits: u64) -> Result<()> {
        let problem =
            "the weights were changed during the sync. Sync again, with no update meanwhile";
        if self.edits == edits { Ok(()) } else { Err(Error::invalid(problem)) }
    }

    fn take_turn(&mut self, ticket: Ticket) -> Result<()> {
        if self.inbox.ticket > ticket {
            return Err(taken_over().into());
        }
        self.inbox.ticket = ticket;
        Ok(())
    }
}

fn listening(receiver: &mut Option<Receiver>) -> Result<&mut Receiver> {
    let listen = || Ok::<_, Error>(Receiver::new(job::context()?.ray().node_address())?);
    let known = receiver.take().map_or_else(listen, Ok)?;
    Ok(receiver.insert(known))
}

fn store() -> yr_transport::Result<Client> {
    crate::store_client().map_err(|error| match error {
        Error::Transport(error) => error,
        other => yr_transport::ErrorKind::Setup.because(other.to_string()),
    })
}

fn as_refusal(error: &Error) -> yr_transport::Error {
    yr_transport::ErrorKind::InvalidInput.because(error.to_string())
}
