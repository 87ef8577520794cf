//! Gives each rank of a group to one live process, also between its calls.
//!
//! A *seat* is a key that names its holder, and lasts a few seconds. The holder keeps writing it
//! with a rising count, its *pulse*. Whoever wants a seat that is taken watches it: a pulse proves
//! that the holder lives, and otherwise the seat soon comes free. A holder that is merely slow loses
//! nothing unless someone takes its seat just then.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use deadline::{Background, Stop};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Client;

use super::refusal::Refusal;
use super::{Group, WATCH_PERIOD};
use crate::hosts::Hosts;
use crate::{Error, ErrorKind, Result, invalid, json};

const TTL: Duration = Duration::from_secs(3);
const PULSE_PERIOD: Duration = Duration::from_millis(750);
/// A restart of the store's head forgets times to live, so a seat may have to be cleared by hand.
const LONGEST_SILENCE: Duration = Duration::from_secs(4);
const CONTEST_TTL: Duration = Duration::from_secs(10);
/// How long a drop waits for the seat to be given up. That is ample if the store is healthy.
const DROP_TIMEOUT: Duration = Duration::from_millis(250);

/// What this process knows of each seat that it has had. It outlasts the [`Seat`], since a program
/// may make a new publisher for each version.
static HISTORIES: Mutex<BTreeMap<String, Arc<Mutex<History>>>> = Mutex::new(BTreeMap::new());

#[derive(Debug, Default)]
pub(super) struct History {
    keeper: Weak<Keeper>,
    is_in_call: bool,
    pub(super) has_succeeded: bool,
    pub(super) refusals: u64,
    pub(super) last_call: Option<Uuid>,
    pub(super) hosts: Hosts,
}

/// A rank that this process holds, until its last `Seat` for that rank is dropped.
#[derive(Clone, Debug)]
pub(crate) struct Seat {
    _keeper: Option<Arc<Keeper>>,
    history: Arc<Mutex<History>>,
}

/// The right to make a call from a seat, which one thread has at a time.
#[derive(Debug)]
pub(super) struct Turn<'a>(&'a Mutex<History>);

/// What a seat holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pulse {
    process: Uuid,
    count: u64,
}

/// The thread that writes the pulse.
#[derive(Debug)]
struct Keeper {
    _thread: Background,
    client: Client,
    /// When the seat was last seen to be ours.
    confirmed: Arc<Mutex<Instant>>,
}

pub(super) fn this_process() -> Uuid {
    static ID: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);
    *ID
}

impl Seat {
    /// Takes the group's rank, unless another live process has it.
    pub(crate) fn take(group: &Group) -> Result<Self> {
        let take = || Self::occupy(group, |key| wait_until_ours(group, key));
        match take() {
            // The last holder's host may be lost. The store gives up on it within about a request.
            Err(error)
                if error.kind() == ErrorKind::WorkerUnavailable
                    && Instant::now() < group.give_up
                    && group.client.health_check().is_ok() =>
            {
                take()
            }
            taken => taken,
        }
    }

    /// Takes the rank at once, from whoever has it.
    pub(crate) fn seize(group: &Group) -> Result<Self> {
        Self::occupy(group, |key| Pulse::first().write(group.client, key))
    }

    /// For a group of one that keeps nobody out.
    pub(crate) fn alone() -> Self {
        Self { _keeper: None, history: Arc::default() }
    }

    /// Where the group's ranks were at its last roll call.
    pub(crate) fn hosts(&self) -> Hosts {
        self.history.lock().hosts.clone()
    }

    fn occupy(group: &Group, get: impl FnOnce(&str) -> Result<()>) -> Result<Self> {
        let key = key(&group.prefix, group.rank);
        let known_as = format!("{} {key}", group.client.worker().address());
        let history = Arc::clone(HISTORIES.lock().entry(known_as).or_default());
        let (keeper, is_stranger) = {
            let known = history.lock();
            (known.keeper.upgrade(), !known.has_succeeded && known.refusals == 0)
        };
        let keeper = keeper.filter(|keeper| keeper.client == *group.client);
        if keeper.as_ref().is_none_or(|keeper| keeper.confirmed.lock().elapsed() >= TTL) {
            if is_stranger && group.size > 1 {
                Refusal::erase_predecessors(group)?;
            }
            get(&key)?;
        }
        let keeper = keeper.map_or_else(|| Keeper::start(group.client, key), Ok)?;
        history.lock().keeper = Arc::downgrade(&keeper);
        Ok(Self { _keeper: Some(keeper), history })
    }

    pub(super) fn turn(&self, group: &Group) -> Result<Turn<'_>> {
        let was_in_call = std::mem::replace(&mut self.history.lock().is_in_call, true);
        if was_in_call {
            let (rank, advice) = (group.rank, group.advice.if_taken);
            return Err(invalid(format!("another thread is in a call as rank {rank}. {advice}")));
        }
        Ok(Turn(&self.history))
    }
}

impl Turn<'_> {
    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.0.lock()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.lock().is_in_call = false;
    }
}

fn wait_until_ours(group: &Group, key: &str) -> Result<()> {
    let (client, mut first_seen, mut unreadable_since) = (group.client, None, None);
    while !Pulse::first().claim(client, key)? {
        match (json::read::<Pulse>(client, key)?, first_seen) {
            // Its value went with the holder's host, and the store does not always end such a key.
            (None, _) => {
                if unreadable_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_SILENCE {
                    client.values().delete(key)?;
                    unreadable_since = None;
                }
            }
            (Some(pulse), _) if pulse.is_ours() => break,
            (Some(pulse), Some((first, _))) if pulse.follows(first) => {
                return Err(taken(group, group.rank));
            }
            (Some(pulse), Some((first, since))) if pulse == first => {
                if Instant::now() >= since + LONGEST_SILENCE {
                    client.values().delete(key)?;
                }
            }
            (Some(pulse), _) => {
                (first_seen, unreadable_since) = (Some((pulse, Instant::now())), None);
                let contest = json::encode(&(group.rank, pulse.process))?;
                client.values().set(&contest_key(&group.prefix), contest, Some(CONTEST_TTL))?;
            }
        }
        if Instant::now() >= group.give_up {
            return Err(ErrorKind::TimedOut.because(format!(
                "another process has had rank {} within the last {TTL:?}. Allow longer than that, \
                 to learn whether it still runs",
                group.rank
            )));
        }
        thread::sleep(WATCH_PERIOD);
    }
    Ok(())
}

/// A rank whose seat someone has lately wanted, and the process that had it then.
pub(super) fn contested(group: &Group) -> Result<Option<(usize, Uuid)>> {
    json::read(group.client, &contest_key(&group.prefix))
}

pub(super) fn taken(group: &Group, rank: usize) -> Error {
    invalid(format!("two live processes claim rank {rank}. {}", group.advice.if_taken))
}

impl Pulse {
    /// That of whoever has rank 0 of a group.
    pub(crate) fn of_leader(client: &Client, prefix: &str) -> Result<Option<Self>> {
        json::read(client, &key(prefix, 0))
    }

    pub(crate) fn is_ours(self) -> bool {
        self.process == this_process()
    }

    /// Whether its holder has been alive since `earlier` was read.
    pub(crate) fn follows(self, earlier: Self) -> bool {
        self.process == earlier.process && self.count != earlier.count
    }

    fn first() -> Self {
        Self { process: this_process(), count: 0 }
    }

    fn claim(self, client: &Client, key: &str) -> Result<bool> {
        client.values().claim(key, json::encode(&self)?, TTL)
    }

    fn write(self, client: &Client, key: &str) -> Result<()> {
        client.values().set(key, json::encode(&self)?, Some(TTL))
    }

    /// Says whether the seat is ours.
    fn renew(self, client: &Client, key: &str) -> Result<bool> {
        match json::read::<Self>(client, key)? {
            None => self.claim(client, key),
            Some(stored) if stored.is_ours() => self.write(client, key).map(|()| true),
            Some(_) => Ok(false),
        }
    }
}

impl Keeper {
    fn start(client: &Client, key: String) -> Result<Arc<Self>> {
        let (client, confirmed) = (client.without_deadline(), Arc::new(Mutex::new(Instant::now())));
        let shared = (client.clone(), Arc::clone(&confirmed));
        let keep = move |stop: &Stop| keep(&shared.0, &key, &shared.1, stop);
        let _thread = Background::start("weights-seat", keep)?.abandoned_after(DROP_TIMEOUT);
        Ok(Arc::new(Self { _thread, client, confirmed }))
    }
}

fn keep(client: &Client, key: &str, confirmed: &Mutex<Instant>, stop: &Stop) {
    let mut pulse = Pulse::first();
    while !stop.comes_within(PULSE_PERIOD) {
        let start = Instant::now();
        pulse.count += 1;
        if pulse.renew(client, key).unwrap_or(false) {
            *confirmed.lock() = start;
        }
    }
    if json::read(client, key).is_ok_and(|stored| stored.is_some_and(Pulse::is_ours)) {
        // Otherwise it ends by itself.
        let _ = client.values().delete(key);
    }
}

fn key(prefix: &str, rank: usize) -> String {
    format!("{prefix}-seat-{rank}")
}

fn contest_key(prefix: &str) -> String {
    format!("{prefix}-contest")
}
