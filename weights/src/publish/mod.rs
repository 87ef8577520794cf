//! How ranks make versions that are whole or absent, and how workers find those.
//!
//! One [`catalog`] lists the newest whole versions, each with every rank's part. It is all that a
//! worker reads. Each rank also has a [`record`] of its own, which names its objects so that its
//! next process can free them. A version is known by its *stamp*, and is made in one of two ways:
//!
//! - The ranks [meet](crate::meeting), and the stamp has a fresh id ([`together`]).
//! - The caller vouches for the run by an attempt's number, and nobody waits ([`vouched`]).
//!
//! Either way, a rank:
//!
//! 1. deletes its parts that the catalog's lasting versions lack, and that can't become whole;
//! 2. writes its new part, under a lease that frees it if the process dies;
//! 3. records the part's objects, and ends their lease.
//!
//! One rank then adds the version to the catalog. A publisher that finds a successor's record, in
//! step 1 or before step 3, gives up. These hold wherever a process dies or is frozen:
//!
//! - The parts of a version in the catalog have one stamp, and are complete.
//! - The parts of the newest version, and of those that are kept, are not deleted. An old view of the catalog makes a rank delete less.
//! - An object without a lease is named in a record.
//! - What a worker has got stays in place even if it is deleted. If an object is gone before the
//!   worker has all of it, the worker [looks](search) again, and starts over. A team does so as one.

mod backed_up;
mod catalog;
mod listing;
mod options;
mod prefetch;
mod published;
mod publisher;
mod puller;
mod record;
mod register;
mod room;
mod search;
mod together;
mod vouched;
mod witness;

use std::time::Duration;

use catalog::Catalog;
pub use listing::{Listing, Unfinished, WholeVersion, list};
pub use options::{PublishOptions, PullOptions};
pub use prefetch::Prefetch;
pub use published::Published;
pub use publisher::Publisher;
pub(crate) use puller::NEED;
pub use puller::Puller;
use record::Records;
use search::Search;
use yr_transport::Client;

use crate::part::Part;
use crate::{Error, Result, prefix};

/// So many ranks' records are looked for, in case the first's, which has their number, is missing.
const RANKS_TO_SEARCH: usize = 1024;

/// Deletes every version that was published under `name`. They otherwise outlast their trainers.
///
/// Call it when no trainer is publishing. A worker on another host that is in the middle of a
/// pull may have to start over, and then waits for a new version.
pub fn withdraw(client: &Client, name: &str) -> Result<()> {
    let erase = || {
        let prefix = prefix(name)?;
        Catalog::erase(client, &prefix)?;
        let records = Records::read(client, &prefix, RANKS_TO_SEARCH)?;
        for worker in records.workers() {
            witness::erase(client, &prefix, worker)?;
        }
        records.erase_from(client, 0)?;
        register::remove(client, name)
    };
    erase().map_err(|error| during("withdraw", name, error))
}

/// The number of the newest whole version under `name`, if there is one. It does not wait.
pub fn newest(client: &Client, name: &str) -> Result<Option<u64>> {
    let found = prefix(name).and_then(|prefix| Search::new(client, &prefix, None).look());
    Ok(found.map_err(|error| during("look for", name, error))?.map(|version| version.stamp.version))
}

/// Waits for the newest whole version or that one, and gives its number and its parts.
pub(crate) fn find(
    client: &Client,
    prefix: &str,
    wanted: Option<u64>,
    wait: Duration,
) -> Result<(u64, Vec<Part>)> {
    let (mut search, give_up) = (Search::new(client, prefix, wanted), deadline::after(wait));
    loop {
        if let Some(version) = search.wait_or_give_up(give_up)? {
            return Ok((version.stamp.version, version.parts));
        }
    }
}

fn during(action: &str, name: &str, error: Error) -> Error {
    error.reworded(|error| format!("cannot {action} the weights {name:?}: {error}"))
}
