//! Every key is stored with a short time to live, which a thread keeps restarting. So a process
//! that dies leaves nothing behind.
//!
//! A key's time to live is kept by its *master*. With one master for the whole cluster, one call
//! renews all our keys. Otherwise every worker is the master of some keys, and a client can't tell
//! of which. A worker serves a call whose keys have several masters on several threads, which write
//! to the same containers without a lock and can crash it. So there each call takes one key, the
//! most urgent first, and keys get a longer time to live to make up for the slower pace.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, slice, thread};

use parking_lot::Mutex;
use yr_datasystem_sys::yr_status;

use super::native::{HostClient, Outcome};
use super::options::whole_seconds;
use super::{DROP_TIMEOUT, anchor};

/// So that a lease survives a few lost renewals.
const RENEWALS_PER_LEASE: u32 = 4;
/// With several masters, the time to live that each key adds to all: about ten times its renewal.
const TIME_PER_KEY: Duration = Duration::from_millis(10);
/// With several masters, one that has vanished holds up the other keys' renewals until the cluster
/// gives up on it. That takes a minute, which is this many of the default lease.
const SPARE_LEASES: u32 = 2;
/// With several masters, the calls that fit well into the shortest timeout.
const CALLS_PER_REQUEST: usize = 64;
/// How often to look for what dead writers have [left](anchor).
const SEARCH_PERIOD: Duration = Duration::from_secs(5);
/// A worker that is cut off for longer than this restarts, empty.
const LONGEST_RETRY: Duration = Duration::from_secs(360);
/// A deletion waits so long for others, since a request costs as much as ten more keys.
const TIME_FOR_COMPANY: Duration = Duration::from_millis(10);
/// Later deletions wait no longer for one that is under way.
const SLOW: Duration = Duration::from_secs(2);
/// What follows `;` names the key's master, and no worker has this name.
const KEY_OF_NO_MASTER: &str = "ra-probe;00000000-0000-4000-8000-000000000000";

/// The keys of one object.
pub(crate) type Keys = Arc<[String]>;

/// The keys of deletions to try again, each with the time of its failure.
type Failed = Vec<(Instant, Keys)>;
type Work = Box<dyn FnOnce(&Arc<HostClient>) + Send>;

/// A job of the thread that deletes.
#[derive(Debug)]
pub(super) enum Deletion {
    Keys(Keys),
    /// The sender is dropped once the earlier jobs have been tried.
    Awaited(Sender<()>),
}

/// Its threads end when their senders are dropped, and it then waits a moment for them.
#[derive(Debug)]
pub(super) struct Leases {
    pub(super) held: Arc<Held>,
    /// On a thread of their own: one can block for a whole timeout, if a reader's host is gone.
    pub(super) deletions: Sender<Deletion>,
    deleter: thread::Thread,
    _renewals: Sender<()>,
    _threads: Threads,
}

impl Leases {
    pub(super) fn start(
        client: &Arc<HostClient>,
        worker: SocketAddr,
        lease: Duration,
    ) -> Result<Self, deadline::Error> {
        let held = Arc::new(Held::new(lease));
        let ((deletions, to_delete), (_renewals, closed)) = (mpsc::channel(), mpsc::channel());
        let (running, ended) = mpsc::channel();
        let spawn = |name: &str, work: Work| {
            let (client, running) = (Arc::clone(client), running.clone());
            deadline::spawn(name, move || {
                work(&client);
                drop((client, running));
            })
        };
        let renewed = Arc::clone(&held);
        spawn("yr-renew", Box::new(move |client| renewed.renew_until(&closed, client)))?;
        let delete = Box::new(move |client: &_| delete_each(&to_delete, client, worker));
        let deleter = spawn("yr-delete", delete)?.thread().clone();
        Ok(Self { held, deletions, deleter, _renewals, _threads: Threads(Mutex::new(ended)) })
    }

    /// Has those that were asked for so far wait for no others.
    pub(super) fn hurry_deletions(&self) {
        self.deleter.unpark();
    }

    /// Waits a moment until those that were asked for so far have been tried.
    pub(super) fn wait_for_deletions(&self) {
        let (waiter, done) = mpsc::channel();
        let _ = self.deletions.send(Deletion::Awaited(waiter));
        let _ = done.recv_timeout(DROP_TIMEOUT);
    }
}

fn delete_each(deletions: &Receiver<Deletion>, client: &Arc<HostClient>, worker: SocketAddr) {
    // A restart of the head forgets times to live, so a key that we fail to delete may never go.
    let (mut next_search, failed) = (Instant::now(), Arc::<Mutex<Failed>>::default());
    // A request to a worker that dies lasts a whole timeout, in which its successor's store would
    // fill up. So each is left to itself after a moment.
    let threads = deadline::Pool::new("yr-delete");
    let request = |job: Work| {
        let client = Arc::clone(client);
        let outcome = threads.run(deadline::after(SLOW), move || job(&client), SLOW, || ());
        !matches!(outcome, Err(deadline::Error::NoThread(_)))
    };
    loop {
        if Instant::now() >= next_search {
            let failed = Arc::clone(&failed);
            request(Box::new(move |client| {
                anchor::delete_abandoned(client, worker);
                let mut due = mem::take(&mut *failed.lock());
                while due.last().is_some_and(|(_, keys)| client.delete(keys).is_ok()) {
                    due.pop();
                }
                due.retain(|(when, _)| when.elapsed() < LONGEST_RETRY);
                failed.lock().append(&mut due);
            }));
            next_search = Instant::now() + SEARCH_PERIOD;
        }
        let first = match deletions.recv_timeout(SEARCH_PERIOD) {
            Ok(first) => first,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        thread::park_timeout(TIME_FOR_COMPANY);
        let (mut keys, mut waiters) = (Vec::new(), Vec::new());
        for job in [first].into_iter().chain(deletions.try_iter()) {
            match job {
                Deletion::Keys(more) => keys.extend_from_slice(&more),
                Deletion::Awaited(waiter) => waiters.push(waiter),
            }
        }
        keys.sort_unstable();
        keys.dedup();
        let (keys, failures) = (Keys::from(keys), Arc::clone(&failed));
        let again = Arc::clone(&keys);
        let has_begun = request(Box::new(move |client| {
            if let Err(failure) = client.delete(&keys) {
                tracing::debug!(?failure, "dropped objects are deleted later");
                failures.lock().push((Instant::now(), keys));
            }
        }));
        if !has_begun {
            failed.lock().push((Instant::now(), again));
        }
    }
}

#[derive(Debug)]
struct Threads(Mutex<Receiver<()>>);

impl Drop for Threads {
    fn drop(&mut self) {
        let _ = self.0.get_mut().recv_timeout(DROP_TIMEOUT);
    }
}

/// The keys whose leases are renewed.
#[derive(Debug)]
pub(super) struct Held {
    pub(super) lease: Duration,
    /// Known before the first key is stored.
    has_one_master: OnceLock<bool>,
    /// When each key runs out, which matters only with several masters.
    keys: Mutex<HashMap<String, Instant>>,
    /// Locked during a renewal, which would otherwise undo a final time to live set meanwhile.
    renewing: Mutex<()>,
}

impl Held {
    fn new(lease: Duration) -> Self {
        let (keys, renewing) = Default::default();
        Self { lease, has_one_master: OnceLock::new(), keys, renewing }
    }

    /// The time to live, in seconds, to store an object of `count` keys with.
    pub(super) fn first_ttl(&self, client: &HostClient, count: usize) -> Outcome<u32> {
        if self.has_one_master.get().is_none() {
            let _ = self.has_one_master.set(has_one_master(client)?);
        }
        Ok(whole_seconds(self.ttl(count)))
    }

    pub(super) fn add(&self, keys: &[String]) {
        let end = Instant::now() + self.ttl(keys.len());
        self.keys.lock().extend(keys.iter().map(|key| (key.clone(), end)));
    }

    pub(super) fn contains(&self, key: &str) -> bool {
        self.keys.lock().contains_key(key)
    }

    pub(super) fn remove(&self, keys: &[String]) {
        let mut held = self.keys.lock();
        for key in keys {
            held.remove(key);
        }
    }

    /// The most keys that one [`Held::set_ttl`] should get, to end within the timeout.
    pub(super) fn keys_per_request(&self) -> usize {
        if self.may_batch() { usize::MAX } else { CALLS_PER_REQUEST }
    }

    /// Stops renewing `keys`, and gives them a last time to live.
    pub(super) fn set_ttl(
        &self,
        client: &HostClient,
        keys: &[String],
        ttl: Duration,
    ) -> Outcome<()> {
        self.remove(keys);
        drop(self.renewing.lock());
        self.expire(client, keys, ttl)
    }

    pub(super) fn expire(
        &self,
        client: &HostClient,
        keys: &[String],
        ttl: Duration,
    ) -> Outcome<()> {
        let keys_per_call = if self.may_batch() { usize::MAX } else { 1 };
        keys.chunks(keys_per_call).try_for_each(|keys| client.expire(keys, whole_seconds(ttl)))
    }

    fn may_batch(&self) -> bool {
        self.has_one_master.get() == Some(&true)
    }

    /// The time to live that lasts until `count` keys are renewed.
    pub(super) fn ttl(&self, count: usize) -> Duration {
        if self.may_batch() { self.lease } else { self.paced(count) + self.lease * SPARE_LEASES }
    }

    /// The lease, and the time to renew `count` keys one by one at an easy pace.
    fn paced(&self, count: usize) -> Duration {
        self.lease + TIME_PER_KEY * count as u32
    }

    fn renew_until(&self, closed: &Receiver<()>, client: &HostClient) {
        let period = self.lease / RENEWALS_PER_LEASE;
        let mut pause = period;
        while closed.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let next_round = Instant::now() + period;
            if self.may_batch() {
                let _renewing = self.renewing.lock();
                let keys: Vec<String> = self.keys.lock().keys().cloned().collect();
                renew(client, &keys, self.lease);
            } else {
                self.renew_one_by_one(client, next_round);
                pause = next_round.saturating_duration_since(Instant::now());
            }
        }
    }

    /// Stops at `next_round`, since more urgent keys may have come by then.
    fn renew_one_by_one(&self, client: &HostClient, next_round: Instant) {
        let held = self.keys.lock();
        let ttl = self.ttl(held.len());
        let due_by = Instant::now() + ttl - self.paced(held.len()) / RENEWALS_PER_LEASE;
        let due = held.iter().filter(|&(_, &end)| end <= due_by);
        let mut due: Vec<_> = due.map(|(key, &end)| (end, key.clone())).collect();
        drop(held);
        due.sort_unstable();

        for (_, key) in due.iter().take_while(|_| Instant::now() < next_round) {
            let _renewing = self.renewing.lock();
            // Even if the call fails, or keys that are gone would stay ahead of all others.
            let is_held = self.keys.lock().get_mut(key).map(|end| *end = Instant::now() + ttl);
            if is_held.is_some() {
                renew(client, slice::from_ref(key), ttl);
            }
        }
    }
}

fn renew(client: &HostClient, keys: &[String], ttl: Duration) {
    // Also fails for a key that is being put, or that someone has deleted.
    if let Err(failure) = client.expire(keys, whole_seconds(ttl)) {
        tracing::debug!(?failure, "not every lease was renewed");
    }
}

/// A sole master is asked about any key, and does not find this one. Where there can be several,
/// the worker has nobody to ask, and lists the key as failed without a reason.
fn has_one_master(client: &HostClient) -> Outcome<bool> {
    match client.expire(&[KEY_OF_NO_MASTER.to_owned()], 1) {
        Err(failure) if failure.status == yr_status::YR_NOT_FOUND => Ok(true),
        Err(failure) if failure.text.contains("keys failed") => Ok(false),
        outcome => outcome.map(|()| false),
    }
}
