//! Shared memory. Ray's object store lives in `/dev/shm`; the datasystem's counts as plain memory.

use super::{Context, Outcome, failed, ok, variable, warning};

/// What a local cluster gives Ray's object store.
const LEAST_SHM_MIB: u64 = 1024;
const MOUNT_MORE: &str =
    "Start the container with `--shm-size=2g` or more, or mount a Memory emptyDir at /dev/shm";

pub(super) fn shared_memory(_: Context) -> Result<Outcome, Outcome> {
    let memory_mib = sdk_loader::memory_limit() >> 20;
    if let Some(store_mib) = store_mib().filter(|&store_mib| store_mib >= memory_mib) {
        return Err(failed(
            format!(
                "the store may grow to {store_mib} MiB, but all the memory here is {memory_mib} MiB"
            ),
            "Lower shared_memory_size_mb in YR_DS_WORKER_ARGS, or raise the memory limit",
        ));
    }
    let space = rustix::fs::statvfs("/dev/shm")
        .map_err(|cause| warning(format!("/dev/shm: {cause}"), MOUNT_MORE))?;
    let free_mib = (space.f_bavail * space.f_frsize) >> 20;
    let seen = format!("{free_mib} MiB free in /dev/shm, and {memory_mib} MiB of memory in all");
    Ok(match free_mib {
        ..LEAST_SHM_MIB => {
            warning(format!("{seen}, so Ray's object store may go to disk"), MOUNT_MORE)
        }
        _ => ok(seen),
    })
}

fn store_mib() -> Option<u64> {
    let flags = variable("YR_DS_WORKER_ARGS")?;
    let (_, rest) = flags.rsplit_once("shared_memory_size_mb")?;
    rest.trim_start_matches('=').split_whitespace().next()?.parse().ok()
}
