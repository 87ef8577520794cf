//! The caching allocator, for a device's own memory and for its pinned host memory.
//!
//! Queued work holds its memory, so a block comes back only when it is idle on every stream.
//! Any stream may then reuse it at once.

use std::collections::BTreeMap;
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ascend_acl_sys as sys;
use parking_lot::Mutex;

use super::Device;
use crate::memory::{Memory, Place};
use crate::runtime::call;
use crate::{Error, Result};

/// Pinned pages are lost to the rest of the host, so only this many idle bytes are kept.
const PINNED_CACHE_LIMIT: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Npu,
    Pinned,
}

#[derive(Default)]
pub(super) struct Pool(Mutex<Blocks>);

#[derive(Default)]
struct Blocks {
    idle: BTreeMap<usize, Vec<Address>>,
    idle_bytes: usize,
}

#[derive(Clone, Copy)]
struct Address(NonNull<u8>);

// SAFETY: CANN's allocations belong to no thread.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

/// Goes back to its pool when dropped.
struct Block {
    device: Device,
    kind: Kind,
    address: Address,
    size: usize,
    /// Otherwise it goes back to the driver.
    is_kept: bool,
}

/// Rounds up so that near sizes share blocks, wasting at most an eighth and at most 2 MiB.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).clamp(512, 2 << 20))
}

impl Pool {
    pub(super) fn idle_bytes(&self) -> usize {
        self.0.lock().idle_bytes
    }

    fn take(&self, size: usize) -> Option<Address> {
        let mut blocks = self.0.lock();
        let address = blocks.idle.get_mut(&size)?.pop()?;
        blocks.idle_bytes -= size;
        Some(address)
    }
}

impl Device {
    /// `bytes` is at most `isize::MAX`.
    pub(super) fn allocate(self, kind: Kind, bytes: usize) -> Result<Memory> {
        let place = match kind {
            Kind::Npu => Place::Npu(self),
            Kind::Pinned => Place::Pinned(self),
        };
        if bytes == 0 {
            // SAFETY: there are no bytes.
            return Ok(unsafe { Memory::new(NonNull::from(&[][..]), place, Arc::new(())) });
        }
        let (pool, size) = (self.pool(kind), size_class(bytes));
        let cached = pool.take(size).or_else(|| {
            self.collect_finished();
            pool.take(size)
        });
        let address = cached.map_or_else(|| self.allocate_fresh(kind, size), Ok)?;
        let block = Arc::new(Block { device: self, kind, address, size, is_kept: true });
        // SAFETY: the block has at least `bytes`, for us alone, and `malloc` zeroed pinned ones.
        Ok(unsafe { Memory::new(NonNull::slice_from_raw_parts(address.0, bytes), place, block) })
    }

    /// Device memory that is not kept for reuse. `size` is not 0, and at most `isize::MAX`.
    pub(crate) fn allocate_once(self, size: usize) -> Result<Memory> {
        let address = self.allocate_fresh(Kind::Npu, size)?;
        let block =
            Arc::new(Block { device: self, kind: Kind::Npu, address, size, is_kept: false });
        // SAFETY: the block has `size` bytes, for us alone.
        Ok(unsafe {
            Memory::new(NonNull::slice_from_raw_parts(address.0, size), Place::Npu(self), block)
        })
    }

    pub(super) fn empty_pool(self, kind: Kind) {
        let blocks = mem::take(&mut *self.pool(kind).0.lock());
        blocks.idle.into_values().flatten().for_each(|address| self.free(kind, address));
    }

    fn pool(self, kind: Kind) -> &'static Pool {
        match kind {
            Kind::Npu => &self.0.npu_pool,
            Kind::Pinned => &self.0.pinned_pool,
        }
    }

    fn allocate_fresh(self, kind: Kind, size: usize) -> Result<Address> {
        if let Some(address) = self.malloc(kind, size)? {
            return Ok(address);
        }
        self.empty_pool(kind);
        self.malloc(kind, size)?.ok_or_else(|| {
            let detail = match (kind, self.memory_info()) {
                (Kind::Pinned, _) => "of pinned host memory: use smaller buffers".to_owned(),
                (Kind::Npu, Ok(info)) => format!(
                    "on {self}, which has {} of {} bytes free: drop some tensors or communicators",
                    info.free, info.total
                ),
                (Kind::Npu, Err(_)) => format!("on {self}: drop some tensors or communicators"),
            };
            Error::OutOfMemory { bytes: size, detail }
        })
    }

    /// `None` means out of memory.
    fn malloc(self, kind: Kind, size: usize) -> Result<Option<Address>> {
        let (acl, _context) = (self.acl(), self.bind()?);
        let policy = sys::aclrtMemMallocPolicy::ACL_MEM_MALLOC_HUGE_FIRST;
        let mut address = ptr::null_mut();
        // SAFETY: the pointer is to a live pointer.
        let result = unsafe {
            match kind {
                Kind::Npu => call!(acl, aclrtMalloc(&mut address, size, policy)),
                Kind::Pinned => call!(acl, aclrtMallocHost(&mut address, size)),
            }
        };
        if let Err(Error::Acl { code: sys::ACL_ERROR_RT_MEMORY_ALLOCATION, .. }) = result {
            return Ok(None);
        }
        result?;
        let address = NonNull::new(address.cast::<u8>());
        if let (Kind::Pinned, Some(address)) = (kind, address) {
            // SAFETY: ACL gave us `size` bytes of host memory. Slices of it must be initialised.
            unsafe { address.write_bytes(0, size) };
        }
        Ok(address.map(Address))
    }

    fn free(self, kind: Kind, address: Address) {
        let Ok(_context) = self.bind() else { return };
        // SAFETY: the block is ours and idle. If ACL refuses, it is only leaked.
        let _ = unsafe {
            match kind {
                Kind::Npu => self.acl().aclrtFree(address.0.as_ptr().cast()),
                Kind::Pinned => self.acl().aclrtFreeHost(address.0.as_ptr().cast()),
            }
        };
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut blocks = self.device.pool(self.kind).0.lock();
        let is_full =
            self.kind == Kind::Pinned && blocks.idle_bytes + self.size > PINNED_CACHE_LIMIT;
        if is_full || !self.is_kept {
            drop(blocks);
            return self.device.free(self.kind, self.address);
        }
        blocks.idle.entry(self.size).or_default().push(self.address);
        blocks.idle_bytes += self.size;
    }
}
