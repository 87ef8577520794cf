//! The bytes behind an allocation. All access to simulated memory is here.
//!
//! Like DMA, access takes no lock: a client that races its own work gets mixed bytes, and
//! [`super::ordering`] reports it.

use std::alloc::{self, Layout};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use memmap2::MmapRaw;
use parking_lot::Mutex;

use super::ipc::{Import, anonymous_file};
use crate::error::{Result, acl};
use crate::settings::{Quirk, SETTINGS};

const ALIGNMENT: usize = 64;
/// Device memory gets its garbage in pieces of this size, on first use, so that a large
/// reservation costs nothing.
const PIECE: usize = 256 << 10;
/// The host reads pinned memory unseen, so it gets its garbage at once, up to this length.
const PINNED_GARBAGE: usize = 64 << 20;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device(usize),
    Pinned,
    /// The caller's own memory, lent for one call.
    Pageable,
    /// The simulator's working space.
    Scratch,
}

/// Whose bytes a block has.
pub(crate) enum Origin {
    Allocated(Layout),
    /// The caller's, for one call.
    Lent,
    /// The caller's, which this device has pinned.
    Registered(usize),
    /// Another process's.
    Imported(Import),
}

pub(crate) struct Block {
    start: NonNull<u8>,
    pub(crate) origin: Origin,
    /// Takes the place of `start` once the block has been exported.
    shared: OnceLock<(File, MmapRaw)>,
    pub(crate) size: usize,
    pub(crate) place: Place,
    /// The address by which the client knows the first byte.
    pub(crate) address: usize,
    untouched: Mutex<Vec<bool>>,
    garbage: u8,
    /// Queued work keeps the bytes alive after a free, and fails when it sees this.
    pub(crate) is_freed: AtomicBool,
}

// SAFETY: the block owns plain bytes, or borrows them for a call that outlasts its work.
unsafe impl Send for Block {}
// SAFETY: see the module's note on races.
unsafe impl Sync for Block {}

impl Block {
    /// `address` is the client's name for the block, if that is not the host address.
    pub(crate) fn allocate(size: usize, place: Place, address: Option<usize>) -> Result<Span> {
        let too_much = || failure!(acl::OUT_OF_MEMORY, "the host cannot provide {size} bytes");
        let layout = Layout::from_size_align(size.max(1), ALIGNMENT).map_err(|_| too_much())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or_else(too_much)?;
        prefer_huge_pages(start, size);
        let span = Self::span(start, Origin::Allocated(layout), size, place, address);
        if place == Place::Pinned {
            span.slice(0, size.min(PINNED_GARBAGE)).spoil();
        }
        Ok(span)
    }

    /// Host memory that a C caller has passed in.
    pub(crate) fn lent(address: usize, size: usize) -> Result<Span> {
        Ok(Self::span(host_pointer(address)?, Origin::Lent, size, Place::Pageable, None))
    }

    /// Host memory that a C caller keeps valid until it unregisters it.
    pub(crate) fn registered(address: usize, size: usize, device: usize) -> Result<Span> {
        Ok(Self::span(
            host_pointer(address)?,
            Origin::Registered(device),
            size,
            Place::Pinned,
            None,
        ))
    }

    pub(crate) fn imported(import: Import, device: usize, address: usize) -> Result<Span> {
        let (start, size) = (import.bytes.as_mut_ptr().expose_provenance(), import.bytes.len());
        let (origin, place) = (Origin::Imported(import), Place::Device(device));
        Ok(Self::span(host_pointer(start)?, origin, size, place, Some(address)))
    }

    pub(crate) fn import(&self) -> Option<&Import> {
        if let Origin::Imported(import) = &self.origin { Some(import) } else { None }
    }

    /// Moves the bytes into a file that other processes can map, unless they are there.
    pub(crate) fn share(self: &Arc<Self>) -> io::Result<&File> {
        if let Some((file, _)) = self.shared.get() {
            return Ok(file);
        }
        let file = anonymous_file("bytes")?;
        file.set_len(self.size as u64)?;
        let mapping = MmapRaw::map_raw(&file)?;
        let whole = Span { block: self.clone(), offset: 0, len: self.size };
        // SAFETY: both have `size` bytes.
        unsafe { mapping.as_mut_ptr().copy_from(whole.pointer(), self.size) };
        Ok(&self.shared.get_or_init(|| (file, mapping)).0)
    }

    fn span(
        start: NonNull<u8>,
        origin: Origin,
        size: usize,
        place: Place,
        address: Option<usize>,
    ) -> Span {
        // Varies, so that two buffers that nobody wrote don't compare equal.
        static SERIAL: AtomicU8 = AtomicU8::new(0);
        let is_own = matches!(origin, Origin::Allocated(_));
        let is_on_device = matches!(place, Place::Device(_));
        let pieces = if is_own && is_on_device { size.div_ceil(PIECE) } else { 0 };
        let block = Self {
            start,
            origin,
            shared: OnceLock::new(),
            size,
            place,
            address: address.unwrap_or_else(|| start.as_ptr().expose_provenance()),
            untouched: Mutex::new(vec![true; pieces]),
            garbage: if is_own { 0xA0 + SERIAL.fetch_add(1, Ordering::Relaxed) % 64 } else { 0xEE },
            is_freed: AtomicBool::new(false),
        };
        Span { block: Arc::new(block), offset: 0, len: size }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Origin::Allocated(layout) = self.origin {
            // SAFETY: `allocate` got the pointer with this layout, and no span is left.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

fn host_pointer(address: usize) -> Result<NonNull<u8>> {
    let start = NonNull::new(ptr::with_exposed_provenance_mut(address));
    start.ok_or_else(|| misuse!(acl::NULL_POINTER, "a buffer is null"))
}

/// Page faults would otherwise cost several times as much as the copy that causes them.
fn prefer_huge_pages(start: NonNull<u8>, size: usize) {
    let skipped = start.align_offset(HUGE_PAGE);
    let len = size.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies within the allocation, and the advice changes no content.
        unsafe { libc::madvise(start.as_ptr().add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// A range within a block, which it keeps alive.
#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) block: Arc<Block>,
    offset: usize,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn within(block: &Arc<Block>, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= block.size).then(|| Self { block: block.clone(), offset, len })
    }

    pub(crate) fn empty() -> Self {
        Block::span(NonNull::<u64>::dangling().cast(), Origin::Lent, 0, Place::Scratch, None)
    }

    pub(crate) fn slice(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { block: self.block.clone(), offset: self.offset + offset, len }
    }

    /// The addresses that the client would use.
    pub(crate) fn range(&self) -> Range<usize> {
        let start = self.block.address + self.offset;
        start..start + self.len
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        overlap(&self.range(), &other.range())
    }

    /// The host address of `len` bytes that may be read and written.
    pub(crate) fn pointer(&self) -> *mut u8 {
        if let Some((_, mapping)) = self.block.shared.get() {
            return mapping.as_mut_ptr().wrapping_add(self.offset);
        }
        let Block { start, size, garbage, .. } = *self.block;
        let pieces = self.offset / PIECE..(self.offset + self.len).div_ceil(PIECE);
        let mut untouched = self.block.untouched.lock();
        for piece in pieces {
            if untouched.get_mut(piece).is_some_and(std::mem::take) {
                let offset = piece * PIECE;
                // SAFETY: the piece starts inside the block and is cut off at its end.
                unsafe { start.add(offset).write_bytes(garbage, PIECE.min(size - offset)) };
            }
        }
        start.as_ptr().wrapping_add(self.offset)
    }

    pub(crate) fn copy_from(&self, source: &Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: both spans hold `len` bytes. They may overlap.
        unsafe { self.pointer().copy_from(source.pointer(), self.len) };
    }

    pub(crate) fn fill(&self, value: u8) {
        // SAFETY: the span holds `len` bytes.
        unsafe { self.pointer().write_bytes(value, self.len) };
    }

    /// Changes its first byte, if the machine has this quirk, which garbles a route.
    pub(crate) fn garble(&self, quirk: Quirk) {
        if self.len > 0 && SETTINGS.has(quirk) {
            // SAFETY: the span holds a byte.
            unsafe { *self.pointer() ^= 1 };
        }
    }

    pub(crate) fn spoil(&self) {
        self.fill(self.block.garbage);
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
