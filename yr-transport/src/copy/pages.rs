//! A process takes a page fault for each page of the store that it writes for the first time,
//! which costs several times the copy itself.

use std::{mem, ptr};

use ascend_tensor::cpu::page_size;

/// For a smaller block, finding out whether it is mapped costs as much as the page faults would.
const WORTH_ASKING: usize = 128 << 10;

/// Maps all of `block` with one system call. That call costs time even if the pages are mapped, so
/// this first reads one byte, and goes on only if that caused a page fault.
pub(super) fn map_ahead(block: &[u8]) {
    if block.len() < WORTH_ASKING {
        return;
    }
    // Read from the middle, because a fault in a neighbouring block also maps our edges.
    let before = faults();
    // SAFETY: a reference is valid for reads.
    unsafe { ptr::read_volatile(&block[block.len() / 2]) };
    if faults() == before {
        return;
    }
    let lead = block.as_ptr().addr() % page_size();
    let first_page = block.as_ptr().wrapping_sub(lead).cast_mut().cast();
    // For shared memory, READ also makes the pages writable, and is faster than WRITE. A kernel
    // before 5.14 refuses either, and then the pages fault one by one.
    // SAFETY: the range is that of the block's pages, whose contents this doesn't change.
    unsafe { libc::madvise(first_page, lead + block.len(), libc::MADV_POPULATE_READ) };
}

/// Asks for huge pages behind new private memory that is about to be written whole.
pub(crate) fn prefer_huge(block: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let lead = block.as_ptr().align_offset(HUGE_PAGE);
    if let Some(pages) = block.get_mut(lead..).filter(|pages| pages.len() >= HUGE_PAGE) {
        let bytes = pages.len() - pages.len() % HUGE_PAGE;
        // SAFETY: the range is inside the block, whose contents this doesn't change.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

fn faults() -> libc::c_long {
    // SAFETY: `rusage` is plain data, which `getrusage` fills in.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_minflt
    }
}
