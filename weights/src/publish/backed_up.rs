//! Values that outlast a failed overwrite.
//!
//! The datasystem drops a key's old value before it has room for the new one, or its head's answer.
//! A full store or a frozen head would so lose the catalog, or a record and with it the way to free
//! its objects. So each is followed by a *backup*, which is read where the value is missing.

use yr_transport::Client;

use crate::Result;

pub(super) fn write(client: &Client, key: &str, json: String) -> Result<()> {
    client.values().set(key, json.clone(), None)?;
    // The value is in force by now, whatever becomes of this.
    let _ = client.values().set(&backup(key), json, None);
    Ok(())
}

pub(super) fn read(client: &Client, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
    let mut values = client.values().current(keys)?;
    let missing = keys.iter().zip(&mut values).filter(|(_, value)| value.is_none());
    let (backups, gaps): (Vec<_>, Vec<_>) = missing.map(|(key, gap)| (backup(key), gap)).unzip();
    for (gap, found) in gaps.into_iter().zip(client.values().current(&backups)?) {
        *gap = found;
    }
    Ok(values)
}

pub(super) fn erase(client: &Client, key: &str) -> Result<()> {
    client.values().delete(&backup(key))?;
    client.values().delete(key)
}

fn backup(key: &str) -> String {
    format!("{key}-backup")
}
