//! Keeps the environment's secrets out of a report, which people paste into bug trackers.

use std::cmp::Reverse;
use std::env;

const SECRET_NAMES: [&str; 4] = ["TOKEN", "SECRET", "PASSWORD", "_KEY"];
const ADDRESS_NAMES: [&str; 2] = ["_ADDRESS", "_HOST"];
/// Hiding anything shorter would garble the report, and show where the text occurs.
const SHORTEST: usize = 4;

/// The text, with stars in their places.
pub fn hide(text: &str) -> String {
    let mut secrets = Vec::new();
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if SECRET_NAMES.iter().any(|ending| name.ends_with(ending)) {
            secrets.push(value.trim().to_owned());
        } else if ADDRESS_NAMES.iter().any(|ending| name.ends_with(ending)) {
            secrets.extend(value.split(',').flat_map(in_address).map(str::to_owned));
        }
    }
    secrets.retain(|secret| secret.len() >= SHORTEST);
    secrets.sort_by_key(|secret| Reverse(secret.len()));
    secrets.iter().fold(text.to_owned(), |text, secret| {
        let escaped = format!("{secret:?}");
        text.replace(&escaped[1..escaped.len() - 1], "***").replace(secret, "***")
    })
}

/// The credentials and the query of `scheme://user:password@host?query`.
fn in_address(address: &str) -> impl Iterator<Item = &str> {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest).trim();
    let credentials = address.rsplit_once('@').map(|(credentials, _)| credentials);
    credentials.into_iter().chain(address.split_once('?').map(|(_, query)| query))
}
