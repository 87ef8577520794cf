//! An operation as it runs on its stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Direction, Frame, Links, Tag};
use crate::abi::OpaqueId;
use crate::acl::block::Span;
use crate::acl::queue::Running;
use crate::error::{Error, Result, acl};
use crate::state::{self, State};

pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) peer: usize,
    pub(super) tag: Tag,
    pub(super) span: Span,
    /// The operation in words. The two ends must agree on it.
    pub(super) description: Arc<str>,
}

pub(super) struct Exchange<'a> {
    pub(super) running: &'a Running,
    pub(super) communicator: OpaqueId,
    pub(super) links: &'a Links,
    pub(super) rank: usize,
    pub(super) timeout: Option<Duration>,
}

impl Exchange<'_> {
    /// Makes all the transfers, none blocking another. A misuse error means that a peer disagrees.
    pub(super) fn run(&self, transfers: &[Transfer]) -> Result {
        let deadline = self.timeout.map(|timeout| Instant::now() + timeout);
        // The ranks are out of step for good after a timeout or an abort.
        self.move_bytes(transfers, deadline).inspect_err(|_| self.links.sever())?;
        let mut disagreement = None;
        let mut state = state::lock();
        for Transfer { direction, peer, tag, span, description } in transfers {
            let Some(mail) = state.mailbox(self.communicator, *peer) else { break };
            mail.wanted.remove(&(*direction, *tag));
            if *direction == Direction::Receive
                && let Some((theirs, len)) = mail.arrived.remove(tag)
                && (*theirs != **description || len != span.len)
            {
                disagreement = Some(misuse!(
                    0,
                    "rank {} expects {} bytes of {description}; rank {peer} sent {len} of {theirs}",
                    self.rank,
                    span.len
                ));
            }
        }
        disagreement.map_or(Ok(()), Err)
    }

    fn move_bytes(&self, transfers: &[Transfer], deadline: Option<Instant>) -> Result {
        let mut state = state::lock();
        for transfer in transfers.iter().filter(|t| t.direction == Direction::Receive) {
            let mail = state.mailbox(self.communicator, transfer.peer).ok_or_else(destroyed)?;
            mail.destinations.insert(transfer.tag, transfer.span.clone());
        }
        drop(state);
        for &Transfer { direction, peer, tag, .. } in transfers {
            let frame = match direction {
                Direction::Send => Frame::Offer(tag),
                Direction::Receive => Frame::Request(tag),
            };
            self.send(peer, &frame, deadline)?;
        }
        let (mut sends, receives): (Vec<_>, Vec<_>) =
            transfers.iter().partition(|transfer| transfer.direction == Direction::Send);
        while let Some(first) = sends.first() {
            let index = self.wait_for(first.peer, deadline, |state| {
                sends.iter().position(|send| {
                    let mail = state.mailbox(self.communicator, send.peer);
                    mail.is_some_and(|mail| mail.wanted.contains(&(Direction::Send, send.tag)))
                })
            })?;
            let send = sends.remove(index);
            self.send(send.peer, &Frame::Data(send.tag, &send.description, &send.span), deadline)?;
        }
        receives.iter().try_for_each(|&&Transfer { peer, tag, .. }| {
            self.wait_for(peer, deadline, |state| {
                state.mailbox(self.communicator, peer)?.arrived.contains_key(&tag).then_some(())
            })
        })
    }

    fn send(&self, peer: usize, frame: &Frame, deadline: Option<Instant>) -> Result {
        let may_go_on = || {
            deadline.is_none_or(|deadline| Instant::now() < deadline)
                && self.running.check_aborted(&state::lock()).is_ok()
        };
        // Hardware cannot tell a dead peer from a slow one, so a closed socket ends nothing early.
        self.links
            .send(peer, frame, &may_go_on)
            .or_else(|_| self.wait_for(peer, deadline, |_| None))
    }

    fn wait_for<T>(
        &self,
        peer: usize,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T> {
        let check = |state: &mut State| match state.communicators.contains_key(&self.communicator) {
            true => check(state).map(Ok),
            false => Some(Err(destroyed())),
        };
        self.running.wait_for(deadline, check)?.unwrap_or_else(|| {
            Err(failure!(
                acl::EXECUTION_TIMEOUT,
                "EI0002: rank {} waited for rank {peer} for longer than HCCL_EXEC_TIMEOUT ({:?})",
                self.rank,
                self.timeout.unwrap_or_default()
            ))
        })
    }
}

fn destroyed() -> Error {
    failure!(acl::DMA_FAULT, "its communicator was destroyed")
}
