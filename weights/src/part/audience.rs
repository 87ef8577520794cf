//! How a worker on another host tells the trainers what it holds.
//!
//! Its *wish* is the boxes of the checkpoint that it holds. Each rank has a *mailbox*: some *slots*
//! for wishes, and a *bell* that says to look in those. The worker writes them through the rank's
//! own host, so no trainer depends on a worker's. The rank empties its mailbox at its next publish,
//! and from then on [cuts](super::cut) its parts for that wish too.
//!
//! All this only spares bytes. So nothing here fails a call, and a wish that is lost is sent again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ascend_tensor::cpu::in_parallel;
use reshard::Piece;
use yr_transport::Client;

use super::packing::cut;
use crate::description::{Description, hash};
use crate::{Result, json};

const SLOTS: u64 = 1024;
/// A wish starts at the slot of its hash, and tries so many.
const SLOTS_TO_TRY: u64 = 16;
/// Longer than a step of training.
const TTL: Duration = Duration::from_secs(24 * 3600);
/// For each request.
const PATIENCE: Duration = Duration::from_secs(2);
const HOSTS_AT_ONCE: usize = 8;

#[derive(Debug)]
pub(super) struct Wish {
    /// The same for all workers that hold the same boxes, wherever they keep them.
    pub(super) id: u64,
    pub(super) boxes: Vec<Piece>,
}

impl Wish {
    pub(super) fn of(target: &Description) -> Self {
        let whole = |piece: &Piece| cut(piece, &vec![0; piece.extent().len()], piece.extent());
        let mut boxes = Vec::from_iter(target.pieces().map(whole));
        boxes.sort_by(|a, b| {
            (a.name(), a.offset(), a.extent()).cmp(&(b.name(), b.offset(), b.extent()))
        });
        Self::new(boxes)
    }

    fn new(boxes: Vec<Piece>) -> Self {
        Self { id: hash(&boxes), boxes }
    }

    /// Leaves it for each of these ranks, on the host of its worker.
    pub(super) fn send(
        &self,
        client: &Client,
        prefix: &str,
        ranks: impl Iterator<Item = (usize, SocketAddr)>,
    ) {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        ranks.for_each(|(rank, worker)| hosts.entry(worker).or_default().push(rank));
        let send = |(worker, ranks): (SocketAddr, Vec<usize>)| -> Result<()> {
            let there = client.of_worker(worker, PATIENCE)?;
            let wish = json::encode(&self.boxes)?;
            ranks
                .into_iter()
                .try_for_each(|rank| Mailbox { prefix, rank }.put(&there, self.id, &wish))
        };
        for error in in_parallel(HOSTS_AT_ONCE, hosts, send).into_iter().filter_map(Result::err) {
            tracing::debug!(%error, "some trainers were not told what this worker holds");
        }
    }
}

/// One rank's, for the weights whose keys have this prefix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mailbox<'a> {
    pub(crate) prefix: &'a str,
    pub(crate) rank: usize,
}

impl Mailbox<'_> {
    fn put(self, client: &Client, id: u64, wish: &str) -> Result<()> {
        for slot in (0..SLOTS_TO_TRY).map(|tries| (id % SLOTS + tries) % SLOTS) {
            if client.values().claim(&self.slot(slot), wish.to_owned(), TTL)? {
                break;
            }
        }
        client.values().set(&self.bell(), "{}".into(), Some(TTL))
    }

    /// If the bell has rung, empties it and gives the wishes that were there.
    pub(super) fn take(self, client: &Client) -> Vec<Wish> {
        let has_rung = client.within(PATIENCE).values().head_knows(&self.bell());
        let found = if has_rung.unwrap_or(false) { self.empty(client) } else { Vec::new() };
        found.iter().filter_map(|json| json::decode(json).ok()).map(Wish::new).collect()
    }

    /// Gives what was in its slots.
    pub(crate) fn empty(self, client: &Client) -> Vec<Vec<u8>> {
        let (slots, mut found) =
            (Vec::from_iter((0..SLOTS).map(|slot| self.slot(slot))), Vec::new());
        let mut empty = || -> Result<()> {
            // First, so that a wish that comes meanwhile rings anew.
            client.within(PATIENCE).values().delete(&self.bell())?;
            found = client.within(PATIENCE).values().get(&slots)?;
            let mut filled = slots.iter().zip(&found).filter(|(_, value)| value.is_some());
            filled.try_for_each(|(slot, _)| client.within(PATIENCE).values().delete(slot))
        };
        if let Err(error) = empty() {
            tracing::debug!(%error, "a mailbox was not emptied");
        }
        found.into_iter().flatten().collect()
    }

    fn slot(self, slot: u64) -> String {
        format!("{}-{}-wish{slot}", self.prefix, self.rank)
    }

    fn bell(self) -> String {
        format!("{}-{}-bell", self.prefix, self.rank)
    }
}
