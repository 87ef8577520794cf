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
/// For each request of a worker, and for a rank to empty its mailbox.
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
        let pieces = target.tensors.iter().flat_map(|tensor| tensor.pieces());
        let whole = |piece: &Piece| cut(piece, &vec![0; piece.extent().len()], piece.extent());
        let mut boxes = Vec::from_iter(pieces.map(whole));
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

    /// Empties it, and gives the wishes that were there.
    pub(super) fn take(self, client: &Client) -> Vec<Wish> {
        let mut wishes = Vec::new();
        if let Err(error) = self.move_into(&client.within(PATIENCE), &mut wishes) {
            tracing::debug!(%error, "not every worker was heard");
        }
        wishes
    }

    pub(crate) fn empty(self, client: &Client) {
        self.take(client);
    }

    fn move_into(self, client: &Client, wishes: &mut Vec<Wish>) -> Result<()> {
        if !client.values().head_knows(&self.bell())? {
            return Ok(());
        }
        // First, so that a wish that comes meanwhile rings anew.
        client.values().delete(&self.bell())?;
        let slots = Vec::from_iter((0..SLOTS).map(|slot| self.slot(slot)));
        for (slot, value) in slots.iter().zip(client.values().get(&slots)?) {
            let Some(value) = value else { continue };
            wishes.extend(json::decode(&value).map(Wish::new));
            client.values().delete(slot)?;
        }
        Ok(())
    }

    fn slot(self, slot: u64) -> String {
        format!("{}-{}-wish{slot}", self.prefix, self.rank)
    }

    fn bell(self) -> String {
        format!("{}-{}-bell", self.prefix, self.rank)
    }
}
