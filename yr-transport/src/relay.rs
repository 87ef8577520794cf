//! Lets the readers of a segment take it from each other, so that it leaves its sender's host once.
//!
//! The hosts that want a segment at about the same time form a binary tree. Each *node* is a key
//! that one process has claimed. A reader goes down from the root by the bits of its host's hash,
//! and claims the first free node. It takes the segment from the node above, or the root from the
//! sender, and leaves a *copy* in its own store for those below. The processes of one host go the
//! same way, so they come upon the node that one of them has, and share its copy.
//!
//! - A copy has a key that is never used again, so it can only hold that segment's bytes.
//! - Nodes and copies end by their time to live, and no release waits for them.
//! - Every step has a short deadline. If one fails, the reader goes to the sender, and leaves all
//!   relays alone for a while. So a lost or slow relay costs one delay, and never the get.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{slice, thread};

use ascend_tensor::Tensor;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::device::buffered::Placed;
use crate::format::malformed;
use crate::handle::Packed;
use crate::store::local::LocalWorker;
use crate::store::{Connection, Keys, Lease};
use crate::{ErrorKind, Result, Values};

/// Shorter than a request's default timeout, so that a put which waits for the copies' room gets it.
const TTL: Duration = Duration::from_secs(6);
/// For a copy to appear and to arrive.
const PATIENCE: Duration = Duration::from_secs(4);
/// For the requests that move no segment between hosts.
const ANSWER_TIME: Duration = Duration::from_secs(2);
/// Until then the cluster has given up on a lost host.
const PAUSE: Duration = Duration::from_secs(10);
const LONGEST_POLL: Duration = Duration::from_millis(10);
const DEEPEST: usize = 24;
const FEWEST_CLIENTS: usize = 4;
/// Later copies reuse the pages of earlier ones, which is several times faster than taking new pages.
const MOST_KEPT: usize = 384 << 20;

/// What one client knows of relaying.
#[derive(Debug, Default)]
pub(crate) struct Relays {
    /// Tells this client from the other readers of an object.
    reader: OnceLock<Uuid>,
    paused_until: Mutex<Option<Instant>>,
    /// From the oldest.
    copies: Mutex<VecDeque<Kept>>,
    /// How many clients its worker had, and when.
    neighbours: Mutex<Option<(u64, Instant)>>,
}

/// A copy that this client has made.
#[derive(Debug)]
struct Kept {
    node: Node,
    bytes: usize,
    /// When its node does.
    ends: Instant,
}

/// The value of a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Holder {
    worker: SocketAddr,
    copy: String,
}

#[derive(Clone, Debug)]
struct Node {
    key: String,
    holder: Holder,
}

/// A reader's place in a segment's tree.
#[derive(Default)]
struct Place {
    /// Where it takes the segment from, if not from the sender.
    above: Option<Node>,
    /// The node that it has claimed, and when that ends.
    own: Option<(Node, Instant)>,
}

/// One client's way to the relays.
#[derive(Clone, Copy)]
pub(crate) struct Relay<'a> {
    connection: &'a Connection,
    /// Of its host's store.
    capacity: usize,
}

impl<'a> Relay<'a> {
    /// `None` if a segment of this size is not to be relayed now. A worker that others started may
    /// outlive its head, which then forgets to end the copies.
    pub(crate) fn for_segment(connection: &'a Connection, bytes: usize) -> Option<Self> {
        let capacity = usize::try_from(connection.worker().capacity_bytes?).ok()?;
        let can_relay = connection.worker().waits_for_frozen_clients
            && connection.worker().keeps_no_replicas
            && bytes <= capacity / 4
            && connection.shared.relays.paused_until.lock().is_none_or(|end| Instant::now() >= end);
        can_relay.then_some(Self { connection, capacity })
    }

    /// Whether another client has lately been reading the object too. One that is alone can spare
    /// itself the copies.
    pub(crate) fn has_company(self, packed: &Packed) -> bool {
        let look = || {
            let (connection, company) =
                (self.connection.within(ANSWER_TIME), packed.key("company"));
            let reader = self.connection.shared.relays.reader.get_or_init(Uuid::new_v4).to_string();
            if !connection.claim_as(packed.key("reader"), reader, TTL)? {
                connection.claim_as(company.clone(), "{}".into(), TTL)?;
            }
            // Copies outlast a release, after which no get may succeed.
            Ok(connection.exist(&[company, packed.key(0)])? == [true; 2])
        };
        self.or_pause(look())
    }

    /// The segment of this key, from a relay if there is one.
    pub(crate) fn get(
        self,
        key: &str,
        from_sender: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Place { above, own } = self.or_pause(self.find_place(key));
        let taken = above.and_then(|node| self.or_pause(self.take(&node)));
        let segment = taken.map_or_else(from_sender, Ok);
        let Some((node, ends)) = own else { return segment };
        let offer = |segment| self.or_pause(self.offer(&node, ends, segment).map(Some));
        let copy = segment.as_ref().ok().and_then(offer);
        if copy.is_none() && Instant::now() < ends {
            // Those below need not wait for it.
            self.connection.delete_soon([node.key].into());
        }
        copy.map_or(segment, Ok)
    }

    fn find_place(self, segment: &str) -> Result<Place> {
        let (connection, worker) = (self.connection.within(ANSWER_TIME), self.connection.address());
        let own = Holder { worker, copy: format!("ra-{}-copy", Uuid::new_v4().simple()) };
        let claim = serde_json::to_string(&own).map_err(malformed)?;
        let way = BuildHasherDefault::<DefaultHasher>::new().hash_one((worker, segment));
        let mut above = None;
        for depth in 0..DEEPEST {
            let key = format!("{segment}-relay{depth}-{}", way & ((1 << depth) - 1));
            let ends = Instant::now() + TTL;
            if connection.claim_as(key.clone(), claim.clone(), TTL)? {
                return Ok(Place { above, own: Some((Node { key, holder: own }, ends)) });
            }
            // It has just ended, or was lost with its host.
            let Some(json) = Values(&connection).get(slice::from_ref(&key))?.remove(0) else {
                continue;
            };
            let holder: Holder = serde_json::from_slice(&json).map_err(malformed)?;
            let is_here = holder.worker == worker;
            above = Some(Node { key, holder });
            if is_here {
                break;
            }
        }
        Ok(Place { above, own: None })
    }

    /// `None` if the node has ended without a copy. Only the head is asked until there is one.
    fn take(self, node: &Node) -> Result<Option<Tensor>> {
        let (waiting, keys) =
            (self.connection.within(PATIENCE), [node.holder.copy.clone(), node.key.clone()]);
        let began = Instant::now();
        loop {
            match waiting.exist(&keys)?[..] {
                [true, _] => break,
                [false, true] => thread::sleep((began.elapsed() / 4).min(LONGEST_POLL)),
                _ => return Ok(None),
            }
        }
        match waiting.get(&keys[..1]) {
            Err(error) if error.kind() == ErrorKind::Expired => Ok(None),
            got => Ok(got?.pop().map(Tensor::from_owner)),
        }
    }

    /// Stores the node's copy, and gives a view of that, so that the segment is held only once.
    fn offer(self, node: &Node, ends: Instant, segment: &Tensor) -> Result<Tensor> {
        let (connection, bytes) = (self.connection.within(ANSWER_TIME), segment.byte_len());
        let keys = Keys::from([node.holder.copy.clone()]);
        self.delete_copies_beyond(self.room().saturating_sub(bytes));
        let lease =
            connection.write(keys.clone(), &[bytes], &[Placed { offset: 0, tensor: segment }])?;
        let view = connection.get(&keys)?.remove(0);
        Lease::detach_all(vec![lease], TTL)?;
        self.connection.shared.relays.copies.lock().push_back(Kept {
            node: node.clone(),
            bytes,
            ends,
        });
        Ok(Tensor::from_owner(view))
    }

    /// The bytes of copies to keep, so that all of a host's clients take at most half of its store.
    fn room(self) -> usize {
        let mut known = self.connection.shared.relays.neighbours.lock();
        known.take_if(|(_, counted)| counted.elapsed() > TTL);
        let count = || LocalWorker::at(self.connection.address())?.stats()?.clients;
        let (clients, _) = known.get_or_insert_with(|| (count().unwrap_or(0), Instant::now()));
        // The worker's report is some seconds old.
        (self.capacity / 2 / (*clients as usize).max(FEWEST_CLIENTS)).min(MOST_KEPT)
    }

    /// It also deletes those that have ended, since a lost host holds up the head's own deletions.
    fn delete_copies_beyond(self, most_bytes: usize) {
        let (mut copies, now) = (self.connection.shared.relays.copies.lock(), Instant::now());
        let mut bytes: usize = copies.iter().map(|copy| copy.bytes).sum();
        while copies.front().is_some_and(|oldest| bytes > most_bytes || oldest.ends <= now)
            && let Some(Kept { node, bytes: size, ends }) = copies.pop_front()
        {
            bytes -= size;
            // Once a node has ended, its key may be another's.
            let keys = (now < ends).then_some(node.key).into_iter().chain([node.holder.copy]);
            self.connection.delete_soon(keys.collect());
        }
    }

    /// The cause may be a full store, so the copies go too.
    fn or_pause<T: Default>(self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            tracing::debug!(%error, "segments come from their senders for a while");
            *self.connection.shared.relays.paused_until.lock() = Some(Instant::now() + PAUSE);
            self.delete_copies_beyond(0);
            T::default()
        })
    }
}
