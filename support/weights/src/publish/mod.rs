//! How ranks that never talk to each other make versions that are whole or absent.
//!
//! Each rank has one *record* in the store, which only it writes. The record lists the rank's
//! parts, each under a *stamp*: an attempt and a version. A stamp is *whole* when the records of
//! all ranks list it. A worker reads all the records, and takes the parts of the highest whole
//! stamp.
//!
//! To publish, a rank:
//!
//! 1. reads all the records, and chooses its stamp. It joins the highest attempt that any rank has
//!    begun. But it starts a new one if that would repeat itself: if an earlier process of its rank
//!    took part in that attempt, or if it has begun this version or a later one there;
//! 2. deletes its parts that are below the highest whole stamp, or that can never become whole;
//! 3. records the stamp as begun;
//! 4. writes the part, under a lease that frees it if the process dies;
//! 5. records the part's objects as unfinished, and ends their lease;
//! 6. records the part under its stamp.
//!
//! A rank is one process at a time. One that finds a successor's record, in step 1 or before step
//! 5, gives up. These hold wherever a process dies, and however long a worker is frozen:
//!
//! - A rank's stamps only rise, and it lists at most one part under each. So two versions, or two
//!   attempts, never mix. And a stamp that some rank has passed without listing never becomes
//!   whole.
//! - A listed part is complete, and is not deleted until a higher stamp has been seen whole. A
//!   stale record can only make a rank delete less.
//! - An object without a lease is named in a record, so the rank's next process frees it.
//! - A worker gets all its objects before it writes, and those stay in place even if they are
//!   deleted. If one is gone already, a higher stamp is whole, and the worker starts over.

mod publisher;
mod puller;
mod record;

pub use publisher::{PublishOptions, Publisher};
pub use puller::{PullOptions, Puller};
use record::Records;
use yr_transport::Client;

use crate::{Error, Result};

/// So many ranks' records are looked for, in case the first's, which has their number, is missing.
const RANKS_TO_SEARCH: usize = 1024;

/// Deletes every version that was published under `name`. They otherwise outlast their trainers.
///
/// Call it when no trainer is publishing. A worker that is in the middle of a pull finishes it.
pub fn withdraw(client: &Client, name: &str) -> Result<()> {
    let erase = || Records::read(client, name, RANKS_TO_SEARCH)?.erase_from(client, 0);
    erase().map_err(|error| during("withdraw", name, &error))
}

fn during(action: &str, name: &str, error: &Error) -> Error {
    error.kind().because(format!("cannot {action} the weights {name:?}: {error}"))
}
