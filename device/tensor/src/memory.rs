//! A block of memory, and the count of the tensors that can see each part of it.
//!
//! A [`Memory`] starts as one region, and `Tensor::split` divides that into several. Each tensor
//! has a [`Share`] of one region, and may write only while no other tensor has one. Queued work
//! holds the `Memory` itself, so it keeps the bytes alive without counting as a tensor.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use smallvec::SmallVec;

use crate::Device;
use crate::usage::Usage;

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host,
    /// Host memory that this device's streams can copy to and from.
    Pinned(Device),
    Npu(Device),
}

/// Bytes that stay valid for as long as `_owner` lives. On the host they are initialised.
///
/// Queued work holds its memory, so dropped memory is always idle.
pub(crate) struct Memory {
    base: NonNull<u8>,
    pub(crate) len: usize,
    pub(crate) place: Place,
    pub(crate) usage: Usage,
    /// See [`crate::ipc::is_imported`].
    pub(crate) is_imported: AtomicBool,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the bytes belong to no thread, and `Share` allows a write only with no other access.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// # Safety
    /// `bytes` lie at `place`, and stay valid until `owner` is dropped. On the host they are
    /// initialised. Only tensors over this memory use them, and those are read-only unless the
    /// bytes are writable.
    pub(crate) unsafe fn new(
        bytes: NonNull<[u8]>,
        place: Place,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        let (usage, is_imported) = Default::default();
        Self { base: bytes.cast(), len: bytes.len(), place, usage, is_imported, _owner: owner }
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(offset)
    }
}

/// Disjoint regions of one memory, with the number of tensors inside each.
struct Regions {
    memory: Arc<Memory>,
    holders: SmallVec<[AtomicUsize; 1]>,
}

/// One tensor's hold on a region. The only holder of a region may write to it.
pub(crate) struct Share {
    regions: Arc<Regions>,
    index: usize,
}

/// Recognises a region without counting as a holder of it.
pub(crate) struct RegionId(Arc<Regions>, usize);

impl Share {
    pub(crate) fn new(memory: Memory) -> Self {
        let holders = [AtomicUsize::new(1)].into();
        Self { regions: Arc::new(Regions { memory: Arc::new(memory), holders }), index: 0 }
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.regions.memory
    }

    pub(crate) fn is_exclusive(&self) -> bool {
        // This pairs with the release in `drop`, so that former holders' reads come before our
        // write.
        self.holders().load(Ordering::Acquire) == 1
    }

    /// Trades an exclusive share for `parts` of them, which the caller gives to disjoint tensors.
    pub(crate) fn divide(self, parts: usize) -> impl Iterator<Item = Self> {
        let regions = Arc::new(Regions {
            memory: Arc::clone(self.memory()),
            holders: (0..parts).map(|_| AtomicUsize::new(1)).collect(),
        });
        (0..parts).map(move |index| Self { regions: Arc::clone(&regions), index })
    }

    pub(crate) fn region(&self) -> RegionId {
        RegionId(Arc::clone(&self.regions), self.index)
    }

    pub(crate) fn is_in(&self, region: &RegionId) -> bool {
        Arc::ptr_eq(&self.regions, &region.0) && self.index == region.1
    }

    fn holders(&self) -> &AtomicUsize {
        &self.regions.holders[self.index]
    }
}

impl Clone for Share {
    #[inline]
    fn clone(&self) -> Self {
        // Our count cannot overflow: the `Arc`'s is never lower, and it aborts first.
        let regions = Arc::clone(&self.regions);
        self.holders().fetch_add(1, Ordering::Relaxed);
        Self { regions, index: self.index }
    }
}

impl Drop for Share {
    #[inline]
    fn drop(&mut self) {
        self.holders().fetch_sub(1, Ordering::Release);
    }
}
