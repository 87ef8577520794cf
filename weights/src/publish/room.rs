//! Refuses a publish that a store can never hold, and works out the size that would do.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use yr_transport::Client;

use super::catalog::{Catalog, lasting};
use crate::{ErrorKind, Result};

/// The worker rounds each buffer's size up, and other objects pass through meanwhile.
const SPARE_PART: u64 = 4;
const SPARE_BYTES: u64 = 64 << 20;

/// The room that one rank's share takes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Need {
    pub(super) worker: SocketAddr,
    pub(super) capacity: Option<u64>,
    pub(super) bytes: u64,
}

/// How many are in the store while a publish is under way.
pub(super) fn versions(keep: Option<usize>) -> u64 {
    (keep.unwrap_or(1) as u64).saturating_add(1)
}

/// Fails if the new shares and the versions that stay are more than some host's whole store.
pub(super) fn check(
    client: &Client,
    needs: impl Iterator<Item = Need>,
    catalog: Option<&Catalog>,
    keep: Option<usize>,
) -> Result<()> {
    let mut hosts = BTreeMap::<_, Need>::new();
    for need in needs {
        hosts.entry(need.worker).and_modify(|host| host.bytes += need.bytes).or_insert(need);
    }
    for Need { worker, capacity, bytes } in hosts.into_values() {
        let parts = lasting(catalog, keep).flat_map(|version| &version.parts);
        let parts = Vec::from_iter(parts.filter(|part| part.worker() == Some(worker)));
        // Trainers that ask to keep versions would otherwise fail only after so many steps.
        let to_keep = bytes.saturating_mul(keep.unwrap_or(0) as u64);
        let mut staying = parts.iter().map(|part| part.bytes).sum::<u64>();
        let fits = |staying: u64, capacity| bytes.saturating_add(staying.max(to_keep)) <= capacity;
        let Some(capacity) = capacity.filter(|&capacity| !fits(staying, capacity)) else {
            continue;
        };
        for part in parts {
            // It may have been lost with its worker.
            staying -= if part.is_stored(client)? { 0 } else { part.bytes };
        }
        if fits(staying, capacity) {
            continue;
        }
        let staying = staying.max(to_keep);
        let (versions, mib) = (versions(keep), |bytes: u64| bytes.div_ceil(1 << 20));
        let all = bytes.saturating_mul(versions).max(bytes.saturating_add(staying));
        let size = mib(all.saturating_add(all / SPARE_PART + SPARE_BYTES));
        let error = ErrorKind::StoreFull.because(format!(
            "the store at {worker} holds {} MiB, so it can never fit this host's {} MiB of the version \
             beside the {} MiB that are kept. For {versions} versions it needs {size} MiB. Ask for that \
             with `start_store(size_mb={size})` or `YR_DS_WORKER_ARGS=--shared_memory_size_mb={size}`",
            mib(capacity),
            mib(bytes),
            mib(staying),
        ));
        return Err(error
            .with_shortfall(bytes.saturating_add(staying), capacity)
            .at_worker(worker));
    }
    Ok(())
}
