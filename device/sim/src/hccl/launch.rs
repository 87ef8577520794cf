//! What every operation does on the host: the checks, link set-up, and queueing.

use std::sync::Arc;

use serde_json::json;

use super::communicator::{self, ActiveCall, Activity};
use super::dtype::Dtype;
use super::exchange::{Exchange, Transfer};
use super::expansion::Expansion;
use super::link::{Direction, Tag};
use crate::abi::OpaqueId;
use crate::acl::block::Span;
use crate::acl::ordering::Uses;
use crate::acl::queue::{self, Running};
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::monitor;
use crate::settings::SETTINGS;
use crate::state::{self, Guard};

const MAX_COUNT: u64 = 0x7_FFFF_FFFF;

/// The last two arguments of every operation.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) comm: OpaqueId,
    pub(crate) stream: OpaqueId,
}

/// An operation whose communicator, context and stream have passed their checks.
pub(crate) struct Launch {
    pub(super) target: Target,
    device: usize,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) hosts: Vec<String>,
    pub(super) expansion: Expansion,
    _call: ActiveCall,
}

/// A running collective. In each round, every rank trades some bytes, or none, with every other.
pub(super) struct Collective<'a> {
    exchange: &'a Exchange<'a>,
    description: Arc<str>,
    number: u64,
    rounds: u64,
    pub(super) rank: usize,
    pub(super) size: usize,
    /// Which peer's data a reduction starts from.
    pub(super) rotation: usize,
}

impl Collective<'_> {
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size).filter(move |&peer| peer != rank)
    }

    pub(super) fn round(
        &mut self,
        send: impl Fn(usize) -> Option<Span>,
        receive: impl Fn(usize) -> Option<Span>,
    ) -> Result {
        let tag = Tag::collective(self.number, self.rounds);
        self.rounds += 1;
        let transfer = |direction, peer, span: Option<Span>| Transfer {
            direction,
            peer,
            tag,
            span: span.unwrap_or_else(Span::empty),
            description: self.description.clone(),
        };
        let both = |peer| {
            [
                transfer(Direction::Send, peer, send(peer)),
                transfer(Direction::Receive, peer, receive(peer)),
            ]
        };
        self.exchange.run(&self.peers().flat_map(both).collect::<Vec<_>>())
    }
}

pub(super) fn refuse_on(chip: Chip) -> Result {
    require!(SETTINGS.chip != chip, hccl::NOT_SUPPORT, "{chip:?} lacks this operation");
    Ok(())
}

pub(super) fn byte_len(count: u64, dtype: Dtype) -> Result<usize> {
    require!(count <= MAX_COUNT, hccl::PARA, "the count {count} is above {MAX_COUNT}");
    Ok(count as usize * dtype.size())
}

impl Launch {
    pub(super) fn begin(target: Target) -> Result<Self> {
        let mut state = state::lock();
        let communicator = state.own_communicator(target.comm)?;
        let (device, rank) = (communicator.context.device, communicator.rank);
        let (hosts, expansion) = (communicator.hosts.clone(), communicator.config.expansion);
        require!(target.stream != OpaqueId::NULL, hccl::PTR, "the stream is null");
        state.own_stream(target.stream)?;
        state.allocate_buffers(target.comm)?;
        drop(state);
        let call = ActiveCall::begin(device, Activity::Submitting, target.comm);
        queue::admit(&mut state::lock(), target.stream)?;
        Ok(Self { target, device, rank, size: hosts.len(), hosts, expansion, _call: call })
    }

    /// A count of 0 succeeds before any check, without meeting the peers.
    pub(crate) fn unless_empty(
        count: u64,
        target: Target,
        operation: impl FnOnce(Self) -> Result,
    ) -> Result {
        if count == 0 { Ok(()) } else { operation(Self::begin(target)?) }
    }

    pub(super) fn buffer(&self, address: usize, len: usize) -> Result<Span> {
        state::lock().resolve_on(self.device, address, len)
    }

    pub(super) fn check_rank(&self, rank: u32) -> Result<usize> {
        require!(
            (rank as usize) < self.size,
            hccl::PARA,
            "rank {rank} is not one of {}",
            self.size
        );
        Ok(rank as usize)
    }

    /// On a topic's first use with a peer, blocks until that peer uses it too. Only here does HCCL
    /// compare the ranks' arguments. Topics of one channel meet, and so can disagree.
    pub(super) fn set_up_links(
        &self,
        (channel, topic): (&str, &'static str),
        peers: &[usize],
        description: &str,
    ) -> Result {
        let mut state = state::lock();
        let communicator = state.communicator(self.target.comm)?;
        let is_new = |peer: &usize| !communicator.linked.contains(&(topic, *peer));
        let peers: Vec<_> = peers.iter().copied().filter(is_new).collect();
        if peers.is_empty() {
            return Ok(());
        }
        let ours = json!(format!("{description}, buffer {} MB", communicator.config.buffer_mb));
        drop(state);
        let notes = communicator::trade_notes(self.target.comm, channel, &ours, &peers)?;
        if let Some((peer, theirs)) = peers.iter().zip(&notes).find(|(_, theirs)| **theirs != ours)
        {
            let rank = self.rank;
            return Err(misuse!(
                hccl::PARA,
                "EI0005: rank {rank} has {ours}, but rank {peer} has {theirs}"
            ));
        }
        let mut state = state::lock();
        state
            .communicator(self.target.comm)?
            .linked
            .extend(peers.iter().map(|&peer| (topic, peer)));
        Ok(())
    }

    /// Blocks until the stream is empty, with no deadline of its own.
    pub(super) fn synchronize(&self) -> Result {
        crate::acl::stream::synchronize(self.target.stream, -1)
    }

    /// Queues a collective. All ranks must pass the same `arguments`.
    pub(super) fn collective(
        &self,
        arguments: &str,
        uses: Uses,
        body: impl FnOnce(&mut Collective) -> Result + Send + 'static,
    ) -> Result {
        let function = monitor::current_call().function;
        let description: Arc<str> = format!("{function}({arguments})").into();
        let Self { rank, size, .. } = *self;
        let peers: Vec<_> = (0..size).filter(|&peer| peer != rank).collect();
        self.set_up_links(("collective", function), &peers, &description)?;

        let mut state = state::lock();
        let communicator = state.communicator(self.target.comm)?;
        let number = communicator.collectives;
        communicator.collectives += 1;
        let rotation = if communicator.config.is_deterministic { 0 } else { number as usize };
        let tag = Tag::collective(number, 0);
        let first = peers.iter().map(|&peer| (peer, Direction::Send, tag)).collect();
        self.enqueue(state, uses, first, move |exchange| {
            body(&mut Collective { exchange, description, number, rounds: 0, rank, size, rotation })
        })
    }

    /// Queues work that a peer's wish for any of `transfers` releases.
    pub(super) fn enqueue(
        &self,
        mut state: Guard,
        uses: Uses,
        transfers: Vec<(usize, Direction, Tag)>,
        body: impl FnOnce(&Exchange) -> Result + Send + 'static,
    ) -> Result {
        let (Target { comm, stream }, rank) = (self.target, self.rank);
        let communicator = state.communicator(comm)?;
        let (links, previous) = (communicator.links.clone(), communicator.last_operation);
        let config = communicator.config.clone();
        if previous.is_some_and(|previous| !state.precedes(previous, Some(stream))) {
            monitor::report(
                "the communicator is busy on another stream, and no event orders the two",
            );
        }
        let outputs = uses.writes.clone();
        let work = move |running: &Running| {
            let timeout = config.exec_timeout();
            match body(&Exchange { running, communicator: comm, links: &links, rank, timeout }) {
                // Hardware would not notice, so the caller gets no error, and no right answer.
                Err(disagreement) if disagreement.is_misuse => {
                    monitor::report_for(running.function, &disagreement.text);
                    outputs.iter().for_each(Span::spoil);
                    Ok(())
                }
                outcome => outcome,
            }
        };
        let (position, end) = match self.own_stream(&mut state)? {
            Some(own) => state.enqueue_aside(own, stream, uses, work)?,
            None => state.enqueue(stream, uses, work).map(|position| (position, position))?,
        };
        let communicator = state.communicator(comm)?;
        communicator.last_operation = Some(end);
        let mut is_wanted = false;
        for (peer, direction, tag) in transfers {
            let mail = &mut communicator.mail[peer];
            if mail.wanted.contains(&(direction, tag)) {
                is_wanted = true;
            } else {
                mail.deferred.insert((direction, tag), position);
            }
        }
        if is_wanted {
            state.release(position);
        }
        Ok(())
    }

    /// The stream that HCCL runs this communicator's operations on, if it is not the caller's.
    fn own_stream(&self, state: &mut Guard) -> Result<Option<OpaqueId>> {
        let communicator = state.communicator(self.target.comm)?;
        let (context, own) = (communicator.context.handle, communicator.own_stream);
        if self.expansion == Expansion::AiCpu || SETTINGS.chip == Chip::Ascend950 {
            state.stop_on_failure(context);
        }
        if own.is_none() && self.expansion.has_own_stream() {
            // No caller can name it, so like a default stream it is not counted.
            let own = state.add_stream(OpaqueId::NULL, self.device, true);
            state.communicator(self.target.comm)?.own_stream = Some(own);
        }
        Ok(state.communicator(self.target.comm)?.own_stream)
    }
}
