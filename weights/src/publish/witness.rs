//! Tells a catalog that a worker has kept from before the restart of the store's head.
//!
//! A worker that others have started outlives its head. It then serves each value that was written
//! through it, even once another host has overwritten that. So beside the catalog goes a *witness*,
//! whose key is that worker's alone. If the worker has its witness and the head does not know of
//! it, the worker's catalog is as old.

use std::net::SocketAddr;

use yr_transport::Client;

use crate::Result;
use crate::description::hash;

/// Call it after each write of the catalog.
pub(super) fn write(client: &Client, prefix: &str) -> Result<()> {
    if client.worker().is_managed() {
        return Ok(());
    }
    client.values().set(&key(prefix, client.worker().address()), "{}".into(), None)
}

/// Whether this host's worker would give a catalog from before the head's restart.
pub(super) fn is_outdated(client: &Client, prefix: &str) -> Result<bool> {
    let keys = [key(prefix, client.worker().address())];
    Ok(!client.worker().is_managed()
        && !client.values().head_knows(&keys[0])?
        && client.values().get(&keys)?[0].is_some())
}

pub(super) fn erase(client: &Client, prefix: &str, worker: SocketAddr) -> Result<()> {
    client.values().delete(&key(prefix, worker))
}

fn key(prefix: &str, worker: SocketAddr) -> String {
    format!("{prefix}-witness-{:016x}", hash(&worker.to_string()))
}
