//! Small values in the store, as JSON.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use yr_transport::Client;

use crate::{ErrorKind, Result, malformed};

/// Of the records and the catalog. Every earlier one is read too.
pub(crate) const FORMAT: u32 = 2;

pub(crate) fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(malformed)
}

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(malformed)
}

/// For a value that states its format.
pub(crate) fn decode_lasting<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Start {
        format: u32,
    }
    let Start { format } = decode(json)?;
    if !(1..=FORMAT).contains(&format) {
        return Err(ErrorKind::Malformed.because(format!(
            "they are stored in format {format}, but this version reads up to {FORMAT}. Upgrade it"
        )));
    }
    decode(json)
}

pub(crate) fn read<T: DeserializeOwned>(client: &Client, key: &str) -> Result<Option<T>> {
    wait_for(client, key, Duration::ZERO)
}

pub(crate) fn wait_for<T: DeserializeOwned>(
    client: &Client,
    key: &str,
    wait: Duration,
) -> Result<Option<T>> {
    let value = client.values().wait_for(&[key.to_owned()], wait)?.pop().flatten();
    value.as_deref().map(decode).transpose()
}
