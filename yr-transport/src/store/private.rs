//! Copy-on-write mappings of the store, through which a reader can write without changing it.
//!
//! The store is an anonymous file of its worker, which the datasystem maps as shared memory. We map
//! that file again, privately. A page of such a mapping shows the store until it is written, and
//! is then a copy of this process's own.
//!
//! Mapping pages costs as much as copying them, so each mapping covers the whole file and is kept.
//! Ranges of it are lent out, under two rules:
//!
//! - No page is in two loans at once. A second reader of the same page gets another mapping.
//! - A page that is not lent holds no copy. Copies are discarded when their loan ends.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};
use std::{mem, process};

use ascend_tensor::cpu::page_size;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use super::local;
use super::shared::SharedMapping;

/// Each takes as much address space as the store. Further readers of the same pages get copies.
const MOST_MAPPINGS: usize = 16;

/// Those of every client, since a loan can outlast its client.
static MAPPINGS: Mutex<Vec<Weak<Mapping>>> = Mutex::new(Vec::new());

/// The store's files by their inodes. `None` is for one that this process may not open.
#[derive(Debug, Default)]
pub(crate) struct PrivateMappings(Mutex<HashMap<u64, Option<StoreFile>>>);

#[derive(Debug)]
struct StoreFile {
    /// The worker's descriptor, in `/proc`.
    path: PathBuf,
    file: File,
    mappings: Vec<Arc<Mapping>>,
}

#[derive(Debug)]
struct Mapping {
    memory: MmapRaw,
    /// The end of each loan, by its start.
    loans: Mutex<BTreeMap<usize, usize>>,
    /// A forked child may have inherited the lock while it was held.
    process: u32,
}

/// Whole pages of a private mapping, which nothing else uses.
#[derive(Debug)]
pub(crate) struct Loan {
    mapping: Arc<Mapping>,
    pages: Range<usize>,
    /// Where the bytes that were asked for begin.
    offset: usize,
}

impl PrivateMappings {
    /// Lends the bytes that `shared` shows at `addresses`, if they can be mapped again.
    pub(crate) fn lend(&self, shared: &SharedMapping, addresses: Range<usize>) -> Option<Loan> {
        let mut files = self.0.lock();
        if !files.contains_key(&shared.inode) {
            // The worker may be a new one, and our mappings would keep the old one's memory.
            files.retain(|&inode, file| {
                file.as_ref().is_none_or(|file| local::is_file(&file.path, inode))
            });
        }
        let file = files.entry(shared.inode).or_insert_with(|| StoreFile::open(shared.inode));
        let offset = shared.offset_of(addresses.start)?;
        file.as_mut()?.lend(offset..offset + addresses.len())
    }
}

impl StoreFile {
    /// The datasystem's client closes its descriptor, so this opens the worker's.
    fn open(inode: u64) -> Option<Self> {
        let path = local::all_store_files().find(|path| local::is_file(path, inode))?;
        let file = File::open(&path).ok()?;
        // Of huge pages, a write would copy more than was lent.
        let is_usable = file.metadata().ok()?.ino() == inode && has_ordinary_pages(&file);
        is_usable.then_some(Self { path, file, mappings: Vec::new() })
    }

    fn lend(&mut self, bytes: Range<usize>) -> Option<Loan> {
        let page = page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        let lend = |mapping: &Arc<Mapping>| {
            let loan =
                || Loan { mapping: mapping.clone(), pages: pages.clone(), offset: bytes.start };
            mapping.reserve(&pages).then(loan)
        };
        self.mappings.iter().find_map(lend).or_else(|| {
            let has_room = self.mappings.len() < MOST_MAPPINGS;
            let mapping = Arc::new(has_room.then(|| Mapping::of(&self.file))??);
            self.mappings.push(Arc::clone(&mapping));
            let mut all = MAPPINGS.lock();
            all.retain(|one| one.strong_count() > 0);
            all.push(Arc::downgrade(&mapping));
            lend(&mapping)
        })
    }
}

impl Mapping {
    fn of(file: &File) -> Option<Self> {
        // SAFETY: the file may change, but the mapping is only ever used through raw pointers.
        let memory =
            unsafe { MmapOptions::new().no_reserve_swap().map_copy_read_only(file) }.ok()?;
        // This fails after `mlockall`, which would copy every page of a writable mapping at once.
        // SAFETY: nothing has been written yet.
        unsafe { memory.unchecked_advise(UncheckedAdvice::DontNeed) }.ok()?;
        memory.advise(Advice::DontDump).ok()?;
        Some(Self {
            memory: memory.make_mut().ok()?.into(),
            loans: Mutex::default(),
            process: process::id(),
        })
    }

    fn reserve(&self, pages: &Range<usize>) -> bool {
        let mut loans = self.loans.lock();
        let before = loans.range(..pages.end).next_back();
        let is_free =
            pages.end <= self.memory.len() && before.is_none_or(|(_, &end)| end <= pages.start);
        is_free && loans.insert(pages.start, pages.end).is_none()
    }
}

impl Loan {
    pub(crate) fn as_mut_ptr(&self) -> *mut u8 {
        self.mapping.memory.as_mut_ptr().wrapping_add(self.offset)
    }

    /// Whether the kernel says that no page has been copied.
    fn is_unwritten(&self) -> bool {
        // Bits of a page's entry, in the kernel's `Documentation/admin-guide/mm/pagemap.rst`.
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        const OF_A_FILE: u64 = 1 << 61;
        let first = (self.mapping.memory.as_ptr().addr() + self.pages.start) / page_size();
        let mut entries = vec![0u64; self.pages.len() / page_size()];
        let read = File::open("/proc/self/pagemap").and_then(|table| {
            table.read_exact_at(bytemuck::cast_slice_mut(&mut entries), first as u64 * 8)
        });
        read.is_ok()
            && entries.iter().all(|one| one & PRESENT_OR_SWAPPED == 0 || one & OF_A_FILE != 0)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Mapping { memory, loans, process } = &*self.mapping;
        if *process != process::id() {
            return;
        }
        // Held throughout, so that `copy_lent_pages` makes no copy after the check.
        let mut loans = loans.lock();
        // SAFETY: the pages were this loan's alone, and their borrower is gone.
        let discard = || unsafe {
            memory.unchecked_advise_range(
                UncheckedAdvice::DontNeed,
                self.pages.start,
                self.pages.len(),
            )
        };
        // Pages that may still hold copies are never lent again.
        if self.is_unwritten() || discard().is_ok() {
            loans.remove(&self.pages.start);
        }
    }
}

/// Call this before a `fork`. It copies what [`Client::get_writable`](crate::Client::get_writable)
/// has only mapped, since a child keeps nothing in the store, and would see its memory reused.
pub fn copy_lent_pages() {
    let all: Vec<_> = MAPPINGS.lock().iter().filter_map(Weak::upgrade).collect();
    for mapping in all.iter().filter(|mapping| mapping.process == process::id()) {
        let loans = mapping.loans.lock();
        for offset in loans.iter().flat_map(|(&start, &end)| (start..end).step_by(page_size())) {
            // SAFETY: the byte is mapped and writable, and the exchange leaves its value as it is.
            // If another thread writes it meanwhile, the exchange fails, and that write has copied.
            let byte = unsafe { AtomicU8::from_ptr(mapping.memory.as_mut_ptr().add(offset)) };
            let value = byte.load(Ordering::Relaxed);
            let _ = byte.compare_exchange(value, value, Ordering::SeqCst, Ordering::SeqCst);
        }
    }
}

fn has_ordinary_pages(file: &File) -> bool {
    // SAFETY: `statfs` is plain data, which `fstatfs` fills in for an open descriptor.
    unsafe {
        let mut system: libc::statfs = mem::zeroed();
        libc::fstatfs(file.as_raw_fd(), &mut system) == 0 && system.f_type == libc::TMPFS_MAGIC
    }
}
