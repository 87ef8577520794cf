//! The datasystem's own mappings of the store in this process.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ascend_tensor::cpu::page_size;

use super::{Unpublished, local};

/// How much of its store a managed worker allocates at its start, and so is worth mapping ahead.
pub(crate) const MOST_PREFAULTED: usize = 512 << 20;
/// A call holds up the process's other changes to its mappings, so each is short.
const STEP: usize = 4 << 20;
/// A new worker may still be allocating the pages.
const PATIENCE: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(crate) struct SharedMapping {
    addresses: Range<usize>,
    offset: usize,
    pub(super) inode: u64,
}

impl SharedMapping {
    /// The one that holds `address`. It holds for as long as the caller keeps a buffer there.
    pub(crate) fn at(address: usize) -> Option<Self> {
        Self::all().find(|mapping| mapping.holds(address))
    }

    pub(super) fn all() -> impl Iterator<Item = Self> {
        let files = File::open("/proc/self/maps").into_iter();
        let lines = files.flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        lines.filter_map(|line| Self::parse(&String::from_utf8_lossy(&line)))
    }

    fn parse(line: &str) -> Option<Self> {
        let hex = |text: &str| usize::from_str_radix(text, 16).ok();
        let mut words = line.split_whitespace();
        let ((start, end), is_shared) =
            (words.next()?.split_once('-')?, words.next()?.ends_with('s'));
        let (offset, inode) = (hex(words.next()?)?, words.nth(1)?.parse().ok()?);
        let found = Self { addresses: hex(start)?..hex(end)?, offset, inode };
        (is_shared && words.next()?.starts_with(local::STORE_FILE)).then_some(found)
    }

    pub(crate) fn holds(&self, address: usize) -> bool {
        self.addresses.contains(&address)
    }

    /// Where `address` lies in the store's file.
    pub(super) fn offset_of(&self, address: usize) -> Option<usize> {
        self.holds(address).then(|| self.offset + address - self.addresses.start)
    }

    pub(super) fn end_of(&self, buffer: &Unpublished) -> Option<usize> {
        Some(self.offset_of(buffer.address())? + buffer.len())
    }

    /// Maps the pages at the start of the store, as far as they exist. It allocates none.
    fn map_resident_start(&self) {
        let bytes = self.addresses.len().min(MOST_PREFAULTED);
        for start in (0..bytes / STEP).map(|step| self.addresses.start + step * STEP) {
            let (start, give_up) = (ptr::without_provenance_mut(start), Instant::now() + PATIENCE);
            while !is_resident(start) {
                if Instant::now() >= give_up {
                    return;
                }
                thread::sleep(POLL);
            }
            // SAFETY: the advice changes no contents, even if the mapping has gone meanwhile.
            if unsafe { libc::madvise(start, STEP, libc::MADV_POPULATE_READ) } != 0 {
                return;
            }
        }
    }
}

fn is_resident(step: *mut libc::c_void) -> bool {
    let mut pages = vec![0; STEP / page_size()];
    // SAFETY: it writes a byte for each page, and fails for addresses that are not mapped.
    let outcome = unsafe { libc::mincore(step, STEP, pages.as_mut_ptr()) };
    outcome == 0 && pages.iter().all(|page| page & 1 == 1)
}

pub(crate) fn map_in_background() {
    let map =
        || Vec::from_iter(SharedMapping::all()).iter().for_each(SharedMapping::map_resident_start);
    let _ = deadline::spawn("yr-map", map);
}
