//! The limits on the JSON of a header or an index, which hold while it is being parsed.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::excerpt;

/// The format's own limit for a header. An index has the same.
pub(super) const MOST_BYTES: u64 = 100_000_000;
/// For tensors, and for keys of metadata. An index of 100 MB names about this many.
pub(super) const MOST_ENTRIES: usize = 1_000_000;
/// As many as NumPy allows.
pub(super) const MOST_DIMENSIONS: usize = 64;

const OVER_A_LIMIT: &str = "it is over the limit of";

/// Says that there are more than `most` of `what`.
pub(super) fn over_limit(most: impl fmt::Display, what: &str) -> String {
    format!("{OVER_A_LIMIT} {most} {what}")
}

/// Describes a parser's error briefly. `malformed` words one that is not about our limits.
pub(super) fn explain(error: &serde_json::Error, malformed: impl Fn(&str) -> String) -> String {
    let problem = excerpt(error);
    if problem.starts_with(OVER_A_LIMIT) { problem } else { malformed(&problem) }
}

/// A map of at most [`MOST_ENTRIES`] strings. Reading stops at the first one too many.
#[derive(Default)]
pub(super) struct Strings(pub(super) BTreeMap<String, String>);

impl<'de> Deserialize<'de> for Strings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// A list of at most [`MOST_DIMENSIONS`] sizes. Reading stops at the first one too many.
#[derive(Default)]
pub(super) struct Shape(pub(super) Vec<usize>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Strings {
    type Value = Strings;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Strings, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
            if self.0.len() > MOST_ENTRIES {
                return Err(Error::custom(over_limit(MOST_ENTRIES, "names in one map")));
            }
        }
        Ok(self)
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Shape;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of sizes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut sizes: A) -> Result<Shape, A::Error> {
        while let Some(size) = sizes.next_element()? {
            self.0.push(size);
            if self.0.len() > MOST_DIMENSIONS {
                return Err(Error::custom(over_limit(MOST_DIMENSIONS, "dimensions in a shape")));
            }
        }
        Ok(self)
    }
}
