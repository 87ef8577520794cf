//! Gets and releases that need no request, which costs more than copying a megabyte.
//!
//! The first segment of an object that is put straight into shared memory ends in a *mark*: eight
//! bytes that come from its random id. Its handle says where that is in the store's file, which any
//! process of the worker's user can map.
//!
//! - A managed worker clears the mark before it frees the memory (`marks.cc` in the bridge). So a
//!   copy is right if the mark was there both before and after, however long it took.
//! - A release swaps the mark for one that readers on every host take for "gone". The deletion can
//!   then follow in the background.
//! - A missing mark proves nothing, so the caller asks the worker.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Tensor};
use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use uuid::Uuid;

use super::local::{self, LocalWorker};
use super::shared::SharedMapping;
use super::{Connection, Unpublished};
use crate::Result;
use crate::handle::Packed;

pub(crate) const MARK_BYTES: usize = size_of::<u64>();
/// A larger object is quicker to ask for than to copy. This holds 1 MiB and its table.
pub(crate) const COPIED_UP_TO: usize = 9 << 17;
/// Looking for the worker reads all of `/proc`.
const SEARCH_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// It ends with its owner, even if a deletion in the background is never made.
    Owned,
    /// It has a time to live of its own, so a release must wait for its deletion.
    Detached,
    Released,
}

impl Mark {
    pub(crate) fn of(self, id: Uuid) -> u64 {
        id.as_u64_pair().1 ^ self as u64
    }
}

/// The store of a client's worker, once it has been looked for.
#[derive(Debug, Default)]
pub(super) struct Marks(Mutex<Option<(Instant, Option<Arc<StoreMemory>>)>>);

/// The whole store, mapped.
#[derive(Debug)]
pub(super) struct StoreMemory {
    /// The worker's descriptor, in `/proc`.
    path: PathBuf,
    pub(super) inode: u64,
    memory: MmapRaw,
}

impl StoreMemory {
    fn of(worker: SocketAddr) -> Option<Self> {
        let worker = LocalWorker::at(worker).filter(LocalWorker::clears_marks)?;
        let open = |path: PathBuf| {
            let file = File::options().read(true).write(true).open(&path).ok()?;
            let inode = file.metadata().ok()?.ino();
            // Each tenant has a file of its own, and the datasystem has mapped ours.
            SharedMapping::all().find(|mapping| mapping.inode == inode)?;
            let memory = MmapOptions::new().map_raw(&file).ok()?;
            memory.advise(Advice::DontDump).ok()?;
            Some(Self { path, inode, memory })
        };
        local::store_files(worker.pid).find_map(open)
    }
}

/// Where an object lies, or once lay.
struct Spot {
    store: Arc<StoreMemory>,
    id: Uuid,
    end: usize,
}

impl Spot {
    fn word(&self) -> &AtomicU64 {
        let at = self.end - MARK_BYTES;
        // SAFETY: `Connection::spot` has checked that it is aligned and inside the mapping, which
        // lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.store.memory.as_mut_ptr().add(at).cast()) }
    }

    fn mark(&self) -> Option<Mark> {
        let word = self.word().load(Ordering::Acquire);
        [Mark::Owned, Mark::Detached, Mark::Released]
            .into_iter()
            .find(|mark| mark.of(self.id) == word)
    }

    fn is_readable(&self) -> bool {
        matches!(self.mark(), Some(Mark::Owned | Mark::Detached))
    }
}

impl Connection {
    /// `None` if marks can't be relied on, or can't be reached.
    pub(super) fn store_memory(&self) -> Option<Arc<StoreMemory>> {
        // Let a request give the error.
        if self.is_inherited() || self.deadline.is_some_and(|end| end <= Instant::now()) {
            return None;
        }
        let mut known = self.shared.marks.0.lock();
        match &*known {
            // A dead worker has cleared no marks.
            Some((_, Some(store))) if local::is_file(&store.path, store.inode) => {
                Some(Arc::clone(store))
            }
            Some((searched, None)) if searched.elapsed() < SEARCH_PERIOD => None,
            _ => known
                .insert((Instant::now(), StoreMemory::of(self.address()).map(Arc::new)))
                .1
                .clone(),
        }
    }

    fn spot(&self, packed: &Packed) -> Option<Spot> {
        let end = packed.end.filter(|_| packed.worker == Some(self.address()))?;
        let store = self.store_memory()?;
        let is_inside = (MARK_BYTES..=store.memory.len()).contains(&end);
        (is_inside && end.is_multiple_of(MARK_BYTES)).then_some(Spot { store, id: packed.id, end })
    }

    pub(crate) fn has_marks(&self) -> bool {
        self.store_memory().is_some()
    }

    /// A writable copy of a small object's only segment, if its mark vouches for it.
    pub(crate) fn copy_marked(&self, packed: &Packed) -> Result<Option<Tensor>> {
        let Some(bytes @ ..=COPIED_UP_TO) = packed.bytes else { return Ok(None) };
        let spot = self.spot(packed).filter(|spot| bytes <= spot.end && spot.is_readable());
        let Some(spot) = spot else { return Ok(None) };
        let mut copy = Tensor::zeros(DType::U8, &[bytes])?;
        let (store, target) = (spot.store.memory.as_ptr(), copy.as_bytes_mut()?.as_mut_ptr());
        // SAFETY: both have that many bytes. Another process may write the source meanwhile, so no
        // reference to it is made, and the copy is then thrown away unread.
        unsafe { ptr::copy_nonoverlapping(store.add(spot.end - bytes), target, bytes) };
        fence(Ordering::Acquire);
        Ok(spot.is_readable().then_some(copy))
    }

    /// Fails if a first segment that a request has brought, from any host, is a released object's.
    pub(crate) fn check_not_released(&self, packed: &Packed, segment: &[u8]) -> Result<()> {
        if packed.end.is_some() && segment.ends_with(&Mark::Released.of(packed.id).to_ne_bytes()) {
            return Err(self.gone(&packed.key(0)));
        }
        Ok(())
    }

    pub(crate) fn is_marked_released(&self, packed: &Packed) -> bool {
        self.spot(packed).is_some_and(|spot| spot.mark() == Some(Mark::Released))
    }

    /// Gives an owned object another mark, and says whether it could.
    pub(crate) fn change_mark(&self, packed: &Packed, new: Mark) -> bool {
        let (old, new) = (Mark::Owned.of(packed.id), new.of(packed.id));
        // If the memory is another object's by now, it does not hold our random number.
        let swap = |spot: Spot| {
            spot.word().compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed)
        };
        self.spot(packed).map(swap).is_some_and(|swapped| swapped.is_ok())
    }
}

/// Where an object's first segment ends in the store, unless it lies in private memory.
pub(crate) fn end_of(segment: &Unpublished) -> Option<usize> {
    SharedMapping::at(segment.address())?.end_of(segment)
}

/// Marks a new object, whose first segment has room for that at its end.
pub(crate) fn write(id: Uuid, segment: &mut Unpublished) {
    if let Some(mark) = segment.as_mut().last_chunk_mut() {
        *mark = Mark::Owned.of(id).to_ne_bytes();
    }
}
