//! Puts that need no request.
//!
//! A *spare* is a value that is allocated and published before its object exists. Nobody knows its
//! key, and a get of our own keeps its memory in place, even if this process is frozen. A put only
//! fills one, and starts to renew its lease.
//!
//! A client that puts objects of about one size in quick succession has a thread make spares of
//! that size, many to a request. It has at most about as many as it has put lately, and gives them
//! back when the puts pause.

use std::collections::{BTreeMap, VecDeque};
use std::iter;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::leases::{Deletion, Held, Leases};
use super::marks::{self, MARK_BYTES};
use super::native::{Ask, HostClient};
use super::shared::SharedMapping;
use super::{Connection, Keys, Lease, Unpublished};
use crate::Result;
use crate::device::buffered::Placed;
use crate::device::registered;
use crate::handle::Packed;

/// How long a spare is kept, and the longest pause within a run of puts.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// How long none are made after a failure, as when the store is full.
const REST: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);
/// One client's spares take at most this part of the store, and at most [`MOST_BYTES`].
const PART_OF_STORE: u64 = 32;
const MOST_BYTES: u64 = 160 << 20;
/// Of one size there are at most so many, and beyond a few only as many as fill [`SIZE_BYTES`].
const MOST_OF_A_SIZE: usize = 64;
const SIZE_BYTES: usize = 32 << 20;
/// Spares of one size may take this much from the start. Less is not worth the requests.
const FIRST_BYTES: usize = 1 << 20;
/// More than the worker puts ahead of each value, before it rounds the size up as we do.
const WORKERS_HEADER: usize = 2 << 10;

#[derive(Debug)]
pub(crate) struct Spare {
    packed: Packed,
    buffer: Unpublished,
    /// From before its lease began.
    made: Instant,
    /// The store's file, which is another after the worker's restart.
    inode: u64,
}

/// A client's spares. Its thread has this and no [`Connection`], which it would keep open.
#[derive(Debug)]
pub(super) struct Spares {
    client: Arc<HostClient>,
    held: Arc<Held>,
    worker: SocketAddr,
    shelves: Mutex<Shelves>,
    is_low: Condvar,
    deletions: Sender<Deletion>,
    /// Short enough for a spare's first lease to last until it is renewed.
    longest_wait: Duration,
}

#[derive(Debug, Default)]
struct Shelves {
    by_size: BTreeMap<usize, Shelf>,
    has_thread: bool,
    failed: Option<Instant>,
}

#[derive(Debug)]
struct Shelf {
    /// The oldest first.
    ready: VecDeque<Spare>,
    /// In this run of puts.
    puts: usize,
    last_put: Instant,
}

/// The size of the spares for a segment. Large ones fit closely, since the rest crosses links too.
fn size_for(bytes: usize) -> usize {
    let taken = bytes + MARK_BYTES + WORKERS_HEADER;
    let steps = if taken < 1 << 20 { 4 } else { 16 };
    taken.next_multiple_of((1 << taken.ilog2()) / steps) - WORKERS_HEADER
}

impl Connection {
    /// Room for a segment of `bytes`, if any is ready.
    pub(crate) fn take_spare(&self, bytes: usize) -> Option<Spare> {
        let (store, size) = (self.store_memory()?, size_for(bytes));
        let most_bytes = (self.worker().capacity_bytes? / PART_OF_STORE).min(MOST_BYTES) as usize;
        let stock = &self.shared.spares;
        let mut shelves = stock.shelves.lock();
        if size > most_bytes || shelves.failed.is_some_and(|failed| failed.elapsed() < REST) {
            return None;
        }
        let new = || Shelf { ready: VecDeque::new(), puts: 0, last_put: Instant::now() };
        let shelf = shelves.by_size.entry(size).or_insert_with(new);
        shelf.puts = if shelf.last_put.elapsed() < stock.longest_wait { shelf.puts + 1 } else { 1 };
        shelf.last_put = Instant::now();
        stock.discard(shelf, |spare| spare.inode != store.inode || stock.is_too_old(spare));
        let spare = shelf.ready.pop_front();

        if shelf.lacks(size) > 0 {
            if shelves.has_thread {
                stock.is_low.notify_one();
            } else {
                let stock = Arc::clone(stock);
                shelves.has_thread =
                    deadline::spawn("yr-spares", move || stock.tend(most_bytes)).is_ok();
            }
        }
        spare
    }
}

impl Spare {
    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Makes it an object.
    pub(crate) fn fill(
        self,
        connection: &Connection,
        layout: &[Placed],
    ) -> Result<(Packed, Lease)> {
        let lease = Lease::new(connection, self.packed.keys(), self.len());
        let mut buffers = [self.buffer];
        registered::write_out(connection, &mut buffers, layout)?;
        marks::write(self.packed.id, &mut buffers[0]);
        Ok((self.packed, lease))
    }
}

impl Shelf {
    /// How many to make now.
    fn lacks(&self, size: usize) -> usize {
        let most = (SIZE_BYTES / size).clamp(4, MOST_OF_A_SIZE);
        let wanted = self.puts.max(FIRST_BYTES / size).min(most);
        if self.puts > 1 && self.ready.len() <= wanted / 2 { wanted - self.ready.len() } else { 0 }
    }
}

impl Shelves {
    /// The size of each spare to make.
    fn order(&self, most_bytes: usize) -> Vec<usize> {
        let mut bytes: usize =
            self.by_size.iter().map(|(size, shelf)| size * shelf.ready.len()).sum();
        let lacking =
            self.by_size.iter().flat_map(|(&size, shelf)| iter::repeat_n(size, shelf.lacks(size)));
        let fits = |size: &usize| {
            bytes += size;
            bytes <= most_bytes
        };
        lacking.take_while(fits).collect()
    }
}

impl Spares {
    pub(super) fn new(client: Arc<HostClient>, worker: SocketAddr, leases: &Leases) -> Self {
        let (held, deletions) = (Arc::clone(&leases.held), leases.deletions.clone());
        let ((shelves, is_low), longest_wait) =
            (Default::default(), LONGEST_WAIT.min(held.lease / 4));
        Self { client, held, worker, shelves, is_low, deletions, longest_wait }
    }

    /// Gives them all back, and waits until `deadline` for those that are being made.
    pub(super) fn clear(&self, deadline: Instant) {
        let mut shelves = self.shelves.lock();
        self.empty(&mut shelves);
        self.is_low.notify_all();
        self.is_low.wait_while_until(&mut shelves, |shelves| shelves.has_thread, deadline);
    }

    fn is_too_old(&self, spare: &Spare) -> bool {
        spare.made.elapsed() >= self.longest_wait
    }

    fn discard(&self, shelf: &mut Shelf, is_unfit: impl Fn(&Spare) -> bool) {
        let unfit = shelf.ready.iter().take_while(|spare| is_unfit(spare)).count();
        shelf.ready.drain(..unfit).for_each(|spare| self.delete(spare.packed.keys()));
    }

    fn delete(&self, keys: Keys) {
        let _ = self.deletions.send(Deletion::Keys(keys));
    }

    fn empty(&self, shelves: &mut Shelves) {
        shelves.by_size.values_mut().for_each(|shelf| self.discard(shelf, |_| true));
        shelves.by_size.clear();
    }

    fn tidy(&self, shelves: &mut Shelves) {
        shelves.by_size.retain(|_, shelf| {
            let has_paused = shelf.last_put.elapsed() >= self.longest_wait;
            self.discard(shelf, |spare| has_paused || self.is_too_old(spare));
            !has_paused
        });
    }

    /// Keeps the shelves filled, until the puts pause.
    fn tend(self: &Arc<Self>, most_bytes: usize) {
        let threads = deadline::Pool::new("yr-spares");
        let mut shelves = self.shelves.lock();
        loop {
            self.tidy(&mut shelves);
            if shelves.by_size.is_empty() {
                shelves.has_thread = false;
                self.is_low.notify_all();
                return;
            }
            let sizes = shelves.order(most_bytes);
            if sizes.is_empty() {
                self.is_low.wait_for(&mut shelves, TICK);
                continue;
            }
            // A full store makes the request wait, perhaps for the room of our own spares.
            let made = MutexGuard::unlocked(&mut shelves, || {
                let (stock, never) = (Arc::clone(self), deadline::after(Duration::MAX));
                let tidy = || self.tidy(&mut self.shelves.lock());
                threads.run(never, move || stock.make(&sizes), TICK, tidy)
            });
            let Ok(Some(spares)) = made else {
                self.empty(&mut shelves);
                shelves.failed = Some(Instant::now());
                continue;
            };
            for spare in spares {
                match shelves.by_size.get_mut(&spare.len()) {
                    Some(shelf) => shelf.ready.push_back(spare),
                    None => self.delete(spare.packed.keys()),
                }
            }
        }
    }

    fn make(&self, sizes: &[usize]) -> Option<Vec<Spare>> {
        let made = Instant::now();
        let objects: Vec<_> = sizes.iter().map(|&size| Packed::new(self.worker, &[size])).collect();
        let keys: Keys = objects.iter().map(|packed| packed.key(0)).collect();
        let spares = self.publish_and_get(&keys, sizes).and_then(|buffers| {
            // A client that shares no memory with its worker gets copies.
            let mapping = SharedMapping::at(buffers.first()?.address())?;
            let spare = |(packed, buffer): (Packed, Unpublished)| {
                let packed = Packed { end: Some(mapping.end_of(&buffer)?), ..packed };
                Some(Spare { packed, buffer, made, inode: mapping.inode })
            };
            objects.into_iter().zip(buffers).map(spare).collect::<Option<Vec<_>>>()
        });
        if spares.is_none() {
            tracing::debug!("no spares could be made, so puts make their own requests");
            self.delete(keys);
        }
        spares
    }

    fn publish_and_get(&self, keys: &[String], sizes: &[usize]) -> Option<Vec<Unpublished>> {
        let Self { client, held, .. } = self;
        let mut created =
            client.create(keys, sizes, held.first_ttl(client, keys.len()).ok()?).ok()?;
        // The datasystem would send whatever this process had left in those.
        created.iter_mut().filter(|one| !one.is_in_store()).for_each(|one| one.as_mut().fill(0));
        client.publish(&created).ok()?;
        // SAFETY: nobody else knows the keys.
        let writable = |buffer| unsafe { Unpublished::of_unknown_key(buffer) };
        let found = client.get(keys, &Ask::AT_ONCE).ok()?;
        found.into_iter().map(|buffer| buffer.map(writable)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::ALIGNMENT;

    #[test]
    fn a_spare_holds_its_segment_and_mark_with_little_waste() {
        for bytes in (0..18).flat_map(|shift| [64 << shift, 100 << shift, (128 << shift) - 64]) {
            let (size, slack) = (size_for(bytes), if bytes < 1 << 20 { 4 } else { 16 });
            assert!(size >= bytes + MARK_BYTES && size.is_multiple_of(ALIGNMENT), "{bytes}");
            assert!(size <= bytes + bytes / slack + 1024, "{bytes}");
        }
        assert!(size_for((1 << 20) + 4096) <= marks::COPIED_UP_TO);
    }
}
