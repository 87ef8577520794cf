//! The rank table file.

use std::fs;

use serde_json::Value;

use super::ports::digest;
use crate::error::{Result, hccl};

pub(super) struct RankTable {
    /// By rank.
    pub(super) physical_ids: Vec<u64>,
    /// The same for all who read this very file, so that unrelated jobs don't meet.
    pub(super) token: u64,
}

impl RankTable {
    pub(super) fn read(path: &str) -> Result<Self> {
        let unreadable = |error| failure!(hccl::OPEN_FILE, "EI0004: cannot read {path:?}: {error}");
        let path = fs::canonicalize(path).map_err(unreadable)?;
        let text = fs::read(&path).map_err(unreadable)?;
        let physical_ids = parse(&text).map_err(|problem| {
            failure!(hccl::PARA, "EI0004: the rank table {} {problem}", path.display())
        })?;
        Ok(Self { physical_ids, token: digest((path, text)) })
    }
}

fn parse(text: &[u8]) -> std::result::Result<Vec<u64>, &'static str> {
    let table: Value = serde_json::from_slice(text).map_err(|_| "is not JSON")?;
    if table.get("status").is_some_and(|status| status != "completed") {
        return Err("has a status other than \"completed\"");
    }
    let mut ranks = Vec::new();
    for server in table["server_list"].as_array().ok_or("has no server_list")? {
        for device in server["device"].as_array().ok_or("has a server without devices")? {
            // CANN wants these numbers as strings.
            let number = |key| device[key].as_str().and_then(|text| text.parse::<u64>().ok());
            let ids = number("rank_id").zip(number("device_id"));
            ranks.push(ids.ok_or("has a device without rank_id and device_id as strings")?);
        }
    }
    ranks.sort_unstable();
    if ranks.iter().zip(0..).any(|(&(rank, _), expected)| rank != expected) {
        return Err("does not number its ranks 0, 1, 2 and so on");
    }
    Ok(ranks.into_iter().map(|(_, physical_id)| physical_id).collect())
}
