//! Small values under keys that the caller chooses, by which processes find each other and their
//! objects. These calls are for the crates of this project, and are not a stable API.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use super::native::{HostClient, MOST_KEYS};
use super::options::whole_seconds;
use super::requests::{detect_full_store, get};
use super::{Buffer, Keys, Lease};
use crate::{Client, ErrorKind, Result};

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

/// No value is empty.
#[doc(hidden)]
impl Client {
    /// Stores `value` until it is replaced or deleted, or for `ttl`.
    pub fn set_value(&self, key: &str, value: String, ttl: Option<Duration>) -> Result<()> {
        let (owned, ttl) = (key.to_owned(), ttl.map_or(0, whole_seconds));
        self.connection.request("setting", Some(&owned.clone()), move |client| {
            client.set(&owned, &value, ttl).map_err(|failure| detect_full_store(client, failure))
        })
    }

    /// Stores `value` under a [lease](crate::ClientOptions::lease).
    pub fn lease_value(&self, key: &str, value: String) -> Result<LeasedValue> {
        let keys = Keys::from([key.to_owned()]);
        let ttl = self.connection.first_ttl(&keys)?;
        let lease = Lease::new(&self.connection, keys, 0).into_part();
        self.set_value(key, value, Some(ttl)).map(|()| LeasedValue(lease))
    }

    /// Stores `value` for `ttl`, unless the key has one. It says whether the key now has `value`.
    /// Of those who try with different values, on any hosts, one gets `true`.
    pub fn claim_value(&self, key: &str, value: String, ttl: Duration) -> Result<bool> {
        let owned = key.to_owned();
        self.connection.request("claiming", Some(&owned.clone()), move |client| {
            let claimed = client.claim(&owned, &value, whole_seconds(ttl));
            claimed.map_err(|failure| detect_full_store(client, failure))
        })
    }

    /// Each key's value, or `None` if it is missing or was lost with its worker.
    pub fn values(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        self.await_values(keys, Duration::ZERO)
    }

    /// Like [`Client::values`], but waits for the missing ones for about `wait`, which is well
    /// below the timeout.
    pub fn await_values(&self, keys: &[String], wait: Duration) -> Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::with_capacity(keys.len());
        for step in keys.chunks(MOST_KEYS) {
            let owned = step.to_vec();
            let read = move |client: &Arc<HostClient>| {
                let copy = |one: &Option<Buffer>| Some(one.as_ref()?.as_ref().to_vec());
                Ok(Vec::from_iter(get(client, &owned, wait)?.iter().map(copy)))
            };
            let read = || self.connection.request("getting", step.first(), read.clone());
            match self.without_pause(read) {
                Ok(found) => values.extend(found),
                Err(error) if error.kind() != ErrorKind::Expired => return Err(error),
                Err(_) if step.len() == 1 => values.push(None),
                // One lost value fails the whole request.
                Err(_) => {
                    for key in step {
                        values.append(&mut self.values(slice::from_ref(key))?);
                    }
                }
            }
        }
        Ok(values)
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
