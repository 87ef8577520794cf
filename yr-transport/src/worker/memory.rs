//! Makes a new worker's memory ready for its first put.

use std::fs::File;

use memmap2::MmapOptions;

use crate::store::local::store_files;

/// What one call takes, so that the caller can stop in between.
const STEP: usize = 16 << 20;

/// Has the kernel allocate and zero the store's first `bytes`, which would otherwise take most of
/// the first put's time. It changes no contents, and stops early once `go_on` is false.
pub(super) fn prefault(pid: u32, bytes: usize, go_on: impl Fn() -> bool) {
    let Some(file) = store_files(pid).find_map(|path| File::open(path).ok()) else { return };
    for offset in (0..bytes / STEP).map(|step| step * STEP).take_while(|_| go_on()) {
        // The pages stay when the mapping goes.
        let _ =
            MmapOptions::new().offset(offset as u64).len(STEP).populate().map_raw_read_only(&file);
    }
}
