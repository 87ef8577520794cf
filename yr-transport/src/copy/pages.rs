//! A process takes a page fault for each page of the store that it writes for the first time,
//! which costs several times the copy itself.

use std::{mem, ptr};

/// Below this, finding out costs as much as the faults.
const WORTH_ASKING: usize = 128 << 10;

/// Maps all of `block` in one call, unless it is mapped already: that call isn't free either.
pub(super) fn map_ahead(block: &[u8]) {
    if block.len() < WORTH_ASKING {
        return;
    }
    // The middle, since a fault in a neighbouring block also maps the pages around it.
    let before = faults();
    // SAFETY: a reference is valid for reads.
    unsafe { ptr::read_volatile(&block[block.len() / 2]) };
    if faults() == before {
        return;
    }
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let lead = block.as_ptr().addr() % page;
    let first_page = block.as_ptr().wrapping_sub(lead).cast_mut().cast();
    // Shared memory comes out writable too, and faster than with MADV_POPULATE_WRITE. A kernel
    // before 5.14 refuses, and then the pages fault one by one.
    // SAFETY: the range is that of the block's pages, whose contents this doesn't change.
    unsafe { libc::madvise(first_page, lead + block.len(), libc::MADV_POPULATE_READ) };
}

fn faults() -> libc::c_long {
    // SAFETY: `rusage` is plain data, which `getrusage` fills in.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_minflt
    }
}
