//! What a store holds of published weights.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use yr_transport::Client;

use super::catalog::{Catalog, Version};
use super::record::{Listed, Records};
use super::register;
use crate::meeting::Group;
use crate::{ErrorKind, Result, prefix};

/// All that is published under one name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// What trainers and workers know the weights by.
    pub name: String,
    /// Those that can be pulled, by their numbers, rising.
    pub versions: Vec<WholeVersion>,
    /// Those that some ranks have begun, likewise.
    pub unfinished: Vec<Unfinished>,
}

/// A version that every rank has published.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WholeVersion {
    /// Its number.
    pub version: u64,
    /// Of all its shares. Release 707c09e recorded none.
    pub bytes: u64,
    /// The time since it became whole, if that was recorded.
    pub age: Option<Duration>,
    /// How many trainers published it.
    pub ranks: usize,
}

/// A version that is not whole yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unfinished {
    /// Its number.
    pub version: u64,
    /// Those that have yet to come. There are none while all are writing their shares.
    pub missing_ranks: Vec<usize>,
}

/// Every name that has a version, whole or not, in order.
pub fn list(client: &Client) -> Result<Vec<Listing>> {
    let all = register::all(client)?.into_iter().map(|name| Listing::of(client, &name));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.retain(|listing| !listing.is_empty());
    Ok(all)
}

impl Listing {
    /// It only looks, and does not wait.
    pub fn of(client: &Client, name: &str) -> Result<Self> {
        let look = || {
            let prefix = prefix(name)?;
            let catalog = Catalog::read(client, &prefix)?;
            let mut versions = Vec::new();
            for version in catalog.iter().flat_map(Catalog::versions) {
                if is_stored(client, version)? {
                    versions.push(WholeVersion::of(version));
                }
            }
            versions.sort_by_key(|one| one.version);
            let unfinished = unfinished(client, &prefix, catalog.as_ref())?;
            Ok(Self { name: name.to_owned(), versions, unfinished })
        };
        look().map_err(|error| super::during("list", name, error))
    }

    /// Whether nothing is published under the name.
    pub fn is_empty(&self) -> bool {
        self.versions.is_empty() && self.unfinished.is_empty()
    }
}

impl WholeVersion {
    fn of(Version { stamp, parts, made }: &Version) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            version: stamp.version,
            bytes: parts.iter().map(|part| part.bytes).sum(),
            age: made.map(|made| now.saturating_sub(Duration::from_secs(made))),
            ranks: parts.len(),
        }
    }
}

fn is_stored(client: &Client, version: &Version) -> Result<bool> {
    let mut answers = version.parts.iter().map(|part| part.is_stored(client));
    match answers.find(|stored| !matches!(stored, Ok(true))) {
        Some(Err(error)) if error.kind() == ErrorKind::Expired => Ok(false),
        other => other.unwrap_or(Ok(true)),
    }
}

fn unfinished(client: &Client, prefix: &str, catalog: Option<&Catalog>) -> Result<Vec<Unfinished>> {
    let records = Records::read(client, prefix, super::RANKS_TO_SEARCH)?;
    let newest = catalog.map(|one| one.newest.stamp);
    let mut found = BTreeMap::from_iter(Group::waiting_for(client, prefix)?);
    // Ranks that give an attempt don't meet, and leave their shares for the others to complete.
    for &Listed { stamp, world_size, .. } in records.iter().flat_map(|record| &record.parts) {
        if stamp.call.is_none() && stamp.follows(newest) {
            let lacking = records.lacking(stamp, world_size);
            found.extend((!lacking.is_empty()).then_some((stamp.version, lacking)));
        }
    }
    let unfinished = |(version, missing_ranks)| Unfinished { version, missing_ranks };
    Ok(found.into_iter().map(unfinished).collect())
}
