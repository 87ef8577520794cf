//! Small values under keys that the caller chooses.

use std::sync::Arc;
use std::time::Duration;
use std::{slice, thread};

use serde::de::IgnoredAny;

use super::connection::GETTING;
use super::native::{Ask, HostClient, MOST_KEYS};
use super::options::whole_seconds;
use super::requests::get;
use super::{Buffer, Connection, Keys, Lease};
use crate::{ErrorKind, Result};

const MOST_REREADS: u32 = 20;
const REREAD_PAUSE: Duration = Duration::from_millis(1);

/// Each key's value, or `None` if it is missing or was lost with its worker.
type Found = Vec<Option<Vec<u8>>>;

/// Small JSON values under keys that the caller chooses, by which processes find each other and
/// their objects. [`Client::values`](crate::Client::values) gives one.
///
/// A key has at most 255 letters, digits and hyphens. Those that start with `ra-` are this
/// project's own.
///
/// ```
/// let worker = yr_transport::Worker::start()?;
/// let client = worker.connect()?;
///
/// client.values().set("step", "{\"number\": 7}".to_owned(), None)?;
/// let found = client.values().current(&["step".to_owned()])?;
/// assert_eq!(found, [Some(b"{\"number\": 7}".to_vec())]);
/// # Ok::<(), yr_transport::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Values<'a>(pub(crate) &'a Connection);

/// Keeps a value in the store while this process lives, and deletes it when dropped.
#[derive(Debug)]
#[must_use = "the value is deleted when this is dropped"]
pub struct LeasedValue(Lease);

impl LeasedValue {
    /// Stops renewing the value, and leaves its key alone.
    pub fn abandon(self) {
        self.0.abandon();
    }

    /// Deletes the value by the deadline of `values`, and never later, so that its key can be used again.
    pub fn release(self, values: Values<'_>) -> Result<()> {
        values.0.delete(&self.0.abandon())
    }
}

impl Values<'_> {
    /// Stores `value` until it is replaced or deleted, or for `ttl`. If it fails, the key may have
    /// lost its earlier value.
    pub fn set(self, key: &str, value: String, ttl: Option<Duration>) -> Result<()> {
        let (owned, ttl) = (key.to_owned(), ttl.map_or(0, whole_seconds));
        let size = value.len();
        let set = move |client: &HostClient| client.set(&owned, &value, ttl);
        self.0.write_value("setting", key, size, set)
    }

    /// Stores `value` under a [lease](crate::ClientOptions::lease).
    pub fn lease(self, key: &str, value: String) -> Result<LeasedValue> {
        let keys = Keys::from([key.to_owned()]);
        let ttl = self.0.first_ttl(&keys)?;
        let lease = Lease::new(self.0, keys, 0).into_part();
        if let Err(error) = self.set(key, value, Some(ttl)) {
            // A late deletion could hit the key's next value.
            lease.abandon();
            return Err(error);
        }
        Ok(LeasedValue(lease))
    }

    /// Stores `value` for `ttl`, unless the key has one. It says whether the key now has `value`.
    /// Of those who try with different values, on any hosts, one gets `true`.
    pub fn claim(self, key: &str, value: String, ttl: Duration) -> Result<bool> {
        self.0.claim_as(key.to_owned(), value, ttl)
    }

    /// Each key's value, or `None` if it is missing or was lost with its worker.
    pub fn get(self, keys: &[String]) -> Result<Found> {
        self.wait_for(keys, Duration::ZERO)
    }

    /// Like [`get`](Self::get), but waits for the missing ones for about `wait`, which is well
    /// below the timeout.
    pub fn wait_for(self, keys: &[String], wait: Duration) -> Result<Found> {
        whole_json(keys, self.ask(keys, &Ask::Whole(wait))?, |key| self.ask(key, &Ask::AT_ONCE))
    }

    /// Like [`get`](Self::get), for JSON objects that are overwritten, where an earlier one won't do.
    ///
    /// A whole value can be an older copy, which another get has brought to this host. A part of one
    /// always comes from its writer's host. So this asks for all but the opening brace.
    pub fn current(self, keys: &[String]) -> Result<Found> {
        let read = |keys: &[String]| -> Result<_> {
            let mut values = self.ask(keys, &Ask::Part(1..i32::MAX as usize))?;
            values.iter_mut().flatten().for_each(|rest| rest.insert(0, b'{'));
            Ok(values)
        };
        whole_json(keys, read(keys)?, read)
    }

    fn ask(self, keys: &[String], ask: &Ask) -> Result<Found> {
        let mut values = Vec::with_capacity(keys.len());
        for step in keys.chunks(MOST_KEYS) {
            let asked = ask.clone();
            let read = move |client: &Arc<HostClient>, keys: &[String]| {
                let copy = |one: &Option<Buffer>| Some(one.as_ref()?.as_ref().to_vec());
                Ok(Vec::from_iter(get(client, keys, &asked)?.iter().map(copy)))
            };
            match self.0.without_pause(|| self.0.request_for(GETTING, step, read.clone())) {
                Ok(found) => values.extend(found),
                Err(error) if error.kind() != ErrorKind::Expired => return Err(error),
                Err(_) if step.len() == 1 => values.push(None),
                // One lost value fails the whole request.
                Err(_) => {
                    for key in step {
                        values.extend(self.ask(slice::from_ref(key), &ask.without_wait())?);
                    }
                }
            }
        }
        Ok(values)
    }

    /// Whether the store's head knows of `key`, whatever this host's worker holds.
    pub fn head_knows(self, key: &str) -> Result<bool> {
        match self.0.size(key) {
            Err(error) if error.kind() == ErrorKind::Expired => Ok(false),
            size => size.map(|_| true),
        }
    }

    /// A key that is missing is no error.
    pub fn delete(self, key: &str) -> Result<()> {
        self.0.delete(&[key.to_owned()])
    }
}

/// A get from another host that meets an overwrite can give the new bytes with the old length. So
/// this reads again each value that is no JSON. One that stays so was stored like that.
fn whole_json(
    keys: &[String],
    mut values: Found,
    read: impl Fn(&[String]) -> Result<Found>,
) -> Result<Found> {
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
