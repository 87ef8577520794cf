//! Small values under keys that the caller chooses, by which processes find each other and their
//! objects. These calls are for the crates of this project, and are not a stable API.

use std::sync::Arc;
use std::time::Duration;
use std::{slice, thread};

use serde::de::IgnoredAny;

use super::connection::GETTING;
use super::native::{HostClient, MOST_KEYS};
use super::options::whole_seconds;
use super::requests::{Ask, get};
use super::{Buffer, Keys, Lease};
use crate::{Client, ErrorKind, Result};

const MOST_REREADS: u32 = 20;
const REREAD_PAUSE: Duration = Duration::from_millis(1);

type Values = Vec<Option<Vec<u8>>>;

/// Keeps a value in the store while this process lives, and deletes it when dropped.
#[derive(Debug)]
#[must_use = "the value is deleted when this is dropped"]
pub struct LeasedValue(Lease);

impl LeasedValue {
    /// Stops renewing the value, and leaves its key alone.
    pub fn abandon(self) {
        self.0.abandon();
    }

    /// Deletes the value by `client`'s deadline, and never later, so that its key can be used again.
    pub fn release(self, client: &Client) -> Result<()> {
        client.connection.delete(&self.0.abandon())
    }
}

/// Each value is JSON, and one that is overwritten is an object.
#[doc(hidden)]
impl Client {
    /// Stores `value` until it is replaced or deleted, or for `ttl`.
    pub fn set_value(&self, key: &str, value: String, ttl: Option<Duration>) -> Result<()> {
        let (owned, ttl) = (key.to_owned(), ttl.map_or(0, whole_seconds));
        let size = value.len();
        let set = move |client: &HostClient| client.set(&owned, &value, ttl);
        self.connection.write_value("setting", &key.to_owned(), size, set)
    }

    /// Stores `value` under a [lease](crate::ClientOptions::lease).
    pub fn lease_value(&self, key: &str, value: String) -> Result<LeasedValue> {
        let keys = Keys::from([key.to_owned()]);
        let ttl = self.connection.first_ttl(&keys)?;
        let lease = Lease::new(&self.connection, keys, 0).into_part();
        if let Err(error) = self.set_value(key, value, Some(ttl)) {
            // A late deletion could hit the key's next value.
            lease.abandon();
            return Err(error);
        }
        Ok(LeasedValue(lease))
    }

    /// Stores `value` for `ttl`, unless the key has one. It says whether the key now has `value`.
    /// Of those who try with different values, on any hosts, one gets `true`.
    pub fn claim_value(&self, key: &str, value: String, ttl: Duration) -> Result<bool> {
        self.connection.claim_as(key.to_owned(), value, ttl)
    }

    /// Each key's value, or `None` if it is missing or was lost with its worker.
    pub fn values(&self, keys: &[String]) -> Result<Values> {
        self.await_values(keys, Duration::ZERO)
    }

    /// Like [`Client::values`], but waits for the missing ones for about `wait`, which is well
    /// below the timeout.
    pub fn await_values(&self, keys: &[String], wait: Duration) -> Result<Values> {
        whole_json(keys, self.ask_for_values(keys, &Ask::Whole(wait))?, |key| {
            self.ask_for_values(key, &Ask::AT_ONCE)
        })
    }

    /// Like [`Client::values`], for JSON objects that are overwritten, where an earlier one won't do.
    ///
    /// A whole value can be an older copy, which another get has brought to this host. A part of one
    /// always comes from its writer's host. So this asks for all but the opening brace.
    pub fn current_objects(&self, keys: &[String]) -> Result<Values> {
        let read = |keys: &[String]| -> Result<_> {
            let mut values = self.ask_for_values(keys, &Ask::Part(1..i32::MAX as usize))?;
            values.iter_mut().flatten().for_each(|rest| rest.insert(0, b'{'));
            Ok(values)
        };
        whole_json(keys, read(keys)?, read)
    }

    fn ask_for_values(&self, keys: &[String], ask: &Ask) -> Result<Values> {
        let mut values = Vec::with_capacity(keys.len());
        for step in keys.chunks(MOST_KEYS) {
            let (owned, asked) = (step.to_vec(), ask.clone());
            let read = move |client: &Arc<HostClient>| {
                let copy = |one: &Option<Buffer>| Some(one.as_ref()?.as_ref().to_vec());
                Ok(Vec::from_iter(get(client, &owned, &asked)?.iter().map(copy)))
            };
            let read = || self.connection.request(GETTING, step.first(), read.clone());
            match self.without_pause(read) {
                Ok(found) => values.extend(found),
                Err(error) if error.kind() != ErrorKind::Expired => return Err(error),
                Err(_) if step.len() == 1 => values.push(None),
                // One lost value fails the whole request.
                Err(_) => {
                    for key in step {
                        values.extend(
                            self.ask_for_values(slice::from_ref(key), &ask.without_wait())?,
                        );
                    }
                }
            }
        }
        Ok(values)
    }

    /// Whether the store's head knows of `key`, whatever this host's worker holds.
    pub fn head_knows(&self, key: &str) -> Result<bool> {
        match self.connection.size(key) {
            Err(error) if error.kind() == ErrorKind::Expired => Ok(false),
            size => size.map(|_| true),
        }
    }

    /// Whether its worker may go on serving values that a restarted head has forgotten. A managed
    /// one restarts with its head.
    pub fn worker_may_outlive_head(&self) -> bool {
        !self.connection.worker_waits_for_frozen_clients()
    }

    /// A key that is missing is no error.
    pub fn delete_value(&self, key: &str) -> Result<()> {
        self.connection.delete(&[key.to_owned()].into())
    }

    /// The same connection, with no deadline of a caller's.
    #[must_use]
    pub fn without_deadline(&self) -> Self {
        Self { connection: self.connection.without_deadline(), ..self.clone() }
    }

    /// The address of its worker.
    pub fn worker_address(&self) -> std::net::SocketAddr {
        self.connection.address()
    }

    /// Whether the two are clones of one client.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.connection.shared, &other.connection.shared)
    }
}

/// A get from another host that meets an overwrite can give the new bytes with the old length. So
/// this reads again each value that is no JSON. One that stays so was stored like that.
fn whole_json(
    keys: &[String],
    mut values: Values,
    read: impl Fn(&[String]) -> Result<Values>,
) -> Result<Values> {
    let is_broken = |json: &Vec<u8>| serde_json::from_slice::<IgnoredAny>(json).is_err();
    for (key, value) in keys.iter().zip(&mut values) {
        let mut pauses = (0..MOST_REREADS).map(|tries| tries * REREAD_PAUSE);
        while let Some(pause) = pauses.next().filter(|_| value.as_ref().is_some_and(is_broken)) {
            thread::sleep(pause);
            *value = read(slice::from_ref(key))?.remove(0);
        }
    }
    Ok(values)
}
