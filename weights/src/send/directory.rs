//! Where workers post their addresses in the store, and trainers look them up.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use yr_transport::Client;

use super::link::Address;
use crate::{Result, json};

/// A worker that waits posts again and again, so a post needs no lease and outlasts no job.
const TTL: Duration = Duration::from_secs(10);
const POST_PERIOD: Duration = Duration::from_secs(3);
/// A lookup waits for every host that has a post, and one of those may be lost.
const LOOKUP_TIME: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A trainer's view of the posts, for one call.
#[derive(Debug)]
pub(super) struct Directory<'a> {
    client: &'a Client,
    prefix: &'a str,
    pub(super) workers: usize,
    /// It is kept from call to call, so that a steady job asks the store nothing.
    known: &'a Mutex<Vec<Option<Address>>>,
    began: Instant,
    /// Locked by the lane that looks for all.
    next_lookup: Mutex<Instant>,
}

impl<'a> Directory<'a> {
    pub(super) fn new(
        client: &'a Client,
        prefix: &'a str,
        workers: usize,
        known: &'a Mutex<Vec<Option<Address>>>,
    ) -> Self {
        let began = Instant::now();
        known.lock().resize(workers, None);
        Self { client, prefix, workers, known, began, next_lookup: Mutex::new(began) }
    }

    /// The worker's last known address. It is looked up if there is none, or if it `is_in_doubt`.
    pub(super) fn find(&self, worker: usize, is_in_doubt: bool) -> Option<Address> {
        let is_unknown = self.known.lock()[worker].is_none();
        if (is_unknown || is_in_doubt)
            && let Some(mut next) =
                self.next_lookup.try_lock().filter(|next| Instant::now() >= **next)
        {
            if let Err(error) = self.look_up() {
                tracing::debug!(%error, "the workers' addresses were not read");
            }
            *next = Instant::now() + (self.began.elapsed() / 4).min(LONGEST_PAUSE);
        }
        self.known.lock()[worker]
    }

    fn look_up(&self) -> Result<()> {
        let keys = Vec::from_iter((0..self.workers).map(|worker| key(self.prefix, worker)));
        let posts = self.client.within(LOOKUP_TIME).values().current(&keys)?;
        for (known, post) in self.known.lock().iter_mut().zip(posts) {
            *known = post.as_deref().map(json::decode).transpose()?.or(*known);
        }
        Ok(())
    }
}

/// Gives what a worker calls while it waits. Trainers that know its address are given time to come
/// before it posts again, unless it `is_new`.
pub(super) fn poster<'a>(
    client: &'a Client,
    key: String,
    address: Address,
    is_new: bool,
) -> impl FnMut() -> Result<()> + 'a {
    let mut due = Instant::now() + if is_new { Duration::ZERO } else { super::watch::TICK };
    move || {
        if Instant::now() >= due {
            client.values().set(&key, json::encode(&address)?, Some(TTL))?;
            due = Instant::now() + POST_PERIOD;
        }
        Ok(())
    }
}

pub(super) fn key(prefix: &str, worker: usize) -> String {
    format!("{prefix}-worker-{worker}")
}
