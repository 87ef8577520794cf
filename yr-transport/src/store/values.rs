//! Small values under keys that the caller chooses, by which processes find each other's objects.
//! They have no lease. These calls are for the crates of this project, and are not a stable API.

use std::slice;

use super::native::MOST_KEYS;
use super::requests::{detect_full_store, get};
use crate::{Client, ErrorKind, Result};

#[doc(hidden)]
impl Client {
    /// Stores `value`, which is not empty, until it is replaced or deleted.
    pub fn set_value(&self, key: &str, value: Vec<u8>) -> Result<()> {
        let (key, sizes) = (key.to_owned(), [value.len() as u64]);
        let keys = [key.clone()];
        self.connection.request("setting", Some(&key), move |client| {
            let created = client.create(&keys, &sizes, 0);
            let mut buffers = created.map_err(|failure| detect_full_store(client, failure))?;
            buffers[0].as_mut().copy_from_slice(&value);
            client.publish(buffers)
        })
    }

    /// Each key's value, or `None` if it is missing or was lost with its worker.
    pub fn values(&self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let mut values = Vec::with_capacity(keys.len());
        for step in keys.chunks(MOST_KEYS) {
            let owned = step.to_vec();
            match self
                .connection
                .request("getting", step.first(), move |client| get(client, &owned))
            {
                Ok(found) => {
                    values.extend(found.into_iter().map(|one| Some(one?.as_ref().to_vec())))
                }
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
}
