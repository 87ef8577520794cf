//! Send, receive, and batches of them. They pair up in order, with no tags and no buffering.

use std::collections::HashSet;
use std::sync::Arc;

use super::dtype::Dtype;
use super::exchange::Transfer;
use super::launch::{Launch, Target, byte_len, refuse_on};
use super::link::{Direction, Tag};
use super::uneven::disjoint_uses;
use crate::abi::In;
use crate::acl::block::Span;
use crate::chip::Chip;
use crate::error::{Result, hccl};
use crate::settings::Quirk;
use crate::state;

/// `HcclSendRecvItem`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Item {
    pub(crate) kind: u32,
    pub(crate) buffer: usize,
    pub(crate) count: u64,
    pub(crate) dtype: u32,
    pub(crate) peer: u32,
}

impl Item {
    pub(crate) const SEND: u32 = 0;
    pub(crate) const RECV: u32 = 1;

    fn check(&self, launch: &Launch) -> Result<Checked> {
        let direction = match self.kind {
            Self::SEND => Direction::Send,
            Self::RECV => Direction::Receive,
            other => return Err(misuse!(hccl::PARA, "{other} is neither send nor receive")),
        };
        let dtype = Dtype::movable(self.dtype)?;
        Ok(Checked {
            direction,
            peer: launch.check_rank(self.peer)?,
            span: launch.buffer(self.buffer, byte_len(self.count, dtype)?)?,
            description: format!("{} x {dtype}", self.count).into(),
        })
    }
}

struct Checked {
    direction: Direction,
    peer: usize,
    span: Span,
    description: Arc<str>,
}

fn spans(items: &[Checked], direction: Direction) -> Vec<Span> {
    items.iter().filter(|item| item.direction == direction).map(|item| item.span.clone()).collect()
}

pub(crate) fn single(item: Item, target: Target) -> Result {
    Launch::unless_empty(item.count, target, |launch| {
        let item = item.check(&launch)?;
        require!(item.peer != launch.rank, hccl::NOT_SUPPORT, "a rank cannot be its own peer");
        submit(&launch, vec![item])
    })
}

pub(crate) fn batch(items: In<Item>, count: u32, target: Target) -> Result {
    let launch = Launch::begin(target)?;
    require!(count > 0, hccl::PARA, "the batch is empty");
    let items = items.to_vec(count as usize)?;
    let mut lanes = HashSet::new();
    require!(
        items.iter().all(|item| lanes.insert((item.kind, item.peer))),
        hccl::PARA,
        "the batch has two sends to one rank, or two receives from it"
    );
    let items = items.iter().filter(|item| item.count > 0).map(|item| item.check(&launch));
    submit(&launch, items.collect::<Result<_>>()?)
}

fn submit(launch: &Launch, items: Vec<Checked>) -> Result {
    refuse_on(Chip::Ascend310P)?;
    let uses = disjoint_uses(&spans(&items, Direction::Send), &spans(&items, Direction::Receive))?;
    let (local, remote): (Vec<_>, Vec<_>) =
        items.into_iter().partition(|item| item.peer == launch.rank);
    let (sources, destinations) =
        (spans(&local, Direction::Send), spans(&local, Direction::Receive));
    require!(
        sources.iter().map(|span| span.len).eq(destinations.iter().map(|span| span.len)),
        hccl::PARA,
        "the rank's sends to itself and its receives from itself don't pair up"
    );
    let mut peers: Vec<_> = remote.iter().map(|item| item.peer).collect();
    peers.sort_unstable();
    peers.dedup();
    launch.set_up_links(("pair", "pair"), &peers, "send and receive")?;

    let mut state = state::lock();
    let mail = &mut state.communicator(launch.target.comm)?.mail;
    let number = |Checked { direction, peer, span, description }| {
        let so_far = &mut mail[peer].transfers[direction as usize];
        *so_far += 1;
        Transfer { direction, peer, tag: Tag::point_to_point(*so_far), span, description }
    };
    let transfers: Vec<_> = remote.into_iter().map(number).collect();
    let awaited = transfers.iter().map(|t| (t.peer, t.direction, t.tag)).collect();
    launch.enqueue(state, uses, awaited, move |exchange| {
        destinations.iter().zip(&sources).for_each(|(to, from)| to.copy_from(from));
        exchange.run(&transfers)?;
        let received = transfers.iter().filter(|one| one.direction == Direction::Receive);
        received.for_each(|one| one.span.garble(Quirk::GarbledRecv));
        Ok(())
    })
}
