//! The names under which weights are published. The store can't list its keys, so each name takes
//! a slot of a fixed table, near its hash. Only listings read that.

use std::collections::BTreeSet;
use std::time::Duration;

use yr_transport::Client;

use crate::description::hash;
use crate::{Result, json};

const SLOTS: u64 = 4096;
/// How many slots a name may take.
const NEAR: u64 = 32;

fn key(slot: u64) -> String {
    format!("ra-weights-name-{}", slot % SLOTS)
}

/// Each key with the name that it holds.
fn read(
    client: &Client,
    slots: impl Iterator<Item = u64>,
) -> Result<Vec<(String, Option<String>)>> {
    let keys = Vec::from_iter(slots.map(key));
    let names = client.values().get(&keys)?.into_iter().map(|value| json::decode(&value?).ok());
    Ok(keys.into_iter().zip(names).collect())
}

fn near(client: &Client, name: &str) -> Result<Vec<(String, Option<String>)>> {
    read(client, (hash(&name) % SLOTS..).take(NEAR as usize))
}

/// No publish fails for want of this.
pub(super) fn add(client: &Client, name: &str) {
    let add = || -> Result<bool> {
        for (key, holder) in near(client, name)? {
            let is_free = holder.is_none();
            if holder.as_deref() == Some(name)
                || is_free && client.values().claim(&key, json::encode(&name)?, Duration::MAX)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    };
    let outcome = add();
    if !matches!(outcome, Ok(true)) {
        tracing::debug!(?outcome, name, "the weights will be listed only by their name");
    }
}

pub(super) fn remove(client: &Client, name: &str) -> Result<()> {
    let mut own =
        near(client, name)?.into_iter().filter(|(_, holder)| holder.as_deref() == Some(name));
    own.try_for_each(|(key, _)| client.values().delete(&key))
}

pub(super) fn all(client: &Client) -> Result<BTreeSet<String>> {
    Ok(read(client, 0..SLOTS)?.into_iter().filter_map(|(_, name)| name).collect())
}
