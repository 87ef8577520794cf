//! Makes a new worker's memory ready for its first put.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;

use crate::store::local::store_files;

/// What one call takes, so that the caller can stop in between.
const STEP: usize = 16 << 20;

/// Has the kernel allocate and zero the store's first `bytes`, which would otherwise take most of
/// the first put's time. It changes no contents, and stops early once `go_on` is false.
pub(super) fn prefault(pid: u32, bytes: usize, go_on: impl Fn() -> bool) {
    let Some(file) = store_files(pid).find_map(|path| File::open(path).ok()) else { return };
    for offset in (0..bytes / STEP).map(|step| step * STEP).take_while(|_| go_on()) {
        // SAFETY: the mapping is new, read-only, never dereferenced, and removed again.
        unsafe {
            let (descriptor, offset) = (file.as_raw_fd(), offset as libc::off_t);
            let flags = libc::MAP_SHARED | libc::MAP_POPULATE;
            let mapping =
                libc::mmap(ptr::null_mut(), STEP, libc::PROT_READ, flags, descriptor, offset);
            if mapping != libc::MAP_FAILED {
                libc::munmap(mapping, STEP);
            }
        }
    }
}
