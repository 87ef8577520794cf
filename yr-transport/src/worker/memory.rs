//! A worker's store is an anonymous file, which its parent can open through `/proc`.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr;

/// What one call takes, so that the caller can stop in between.
const STEP: usize = 16 << 20;

fn store_files(pid: u32) -> impl Iterator<Item = PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.map(|descriptor| descriptor.path()).filter(|path| {
        fs::read_link(path)
            .is_ok_and(|file| file.to_string_lossy().starts_with("/memfd:datasystem"))
    })
}

pub(super) fn resident_bytes(pid: u32) -> u64 {
    store_files(pid)
        .filter_map(|path| fs::metadata(path).ok())
        .map(|file| file.blocks() * 512)
        .sum()
}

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
