//! The ranks' records, and what follows from them.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::{Client, Handle};

use crate::part::Part;
use crate::{ErrorKind, Result, invalid, malformed};

pub(super) const FORMAT: u32 = 1;
pub(super) const MOST_RANKS: usize = 1 << 16;
/// In hexadecimal, it must fit in a key of 255 bytes.
const LONGEST_NAME: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) attempt: u64,
    pub(super) version: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) format: u32,
    /// The publisher that wrote it.
    pub(super) publisher: Uuid,
    pub(super) world_size: usize,
    /// The highest stamp that the rank has begun to publish.
    pub(super) begun: Stamp,
    /// In the order of their stamps.
    pub(super) parts: Vec<Listed>,
    /// Objects without a lease that belong to no listed part.
    pub(super) unfinished: Vec<Handle>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) stamp: Stamp,
    pub(super) world_size: usize,
    pub(super) part: Part,
}

/// What each rank has recorded under one name.
#[derive(Debug)]
pub(super) struct Records<'a> {
    name: &'a str,
    ranks: Vec<Option<Record>>,
}

fn key(name: &str, rank: usize) -> String {
    let hexadecimal = name.bytes().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    });
    format!("ra-weights-{hexadecimal}-{rank}")
}

impl Record {
    fn decode(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Start {
            format: u32,
        }
        let Start { format } = serde_json::from_slice(json).map_err(malformed)?;
        if format != FORMAT {
            return Err(ErrorKind::Malformed.because(format!(
                "they are stored in format {format}, but this version reads {FORMAT}. Upgrade it"
            )));
        }
        let record: Self = serde_json::from_slice(json).map_err(malformed)?;
        if record.world_sizes().any(|size| !(1..=MOST_RANKS).contains(&size)) {
            return Err(malformed("a record has an impossible number of ranks"));
        }
        Ok(record)
    }

    pub(super) fn write(&self, client: &Client, name: &str, rank: usize) -> Result<()> {
        client.set_value(&key(name, rank), serde_json::to_vec(self).map_err(malformed)?)
    }

    pub(super) fn read(client: &Client, name: &str, rank: usize) -> Result<Option<Self>> {
        let value = client.values(&[key(name, rank)])?.pop().flatten();
        value.as_deref().map(Self::decode).transpose()
    }

    pub(super) fn world_sizes(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|listed| listed.world_size).chain([self.world_size])
    }

    fn part_like(&self, other: &Listed) -> Option<&Part> {
        let is_like =
            |own: &&Listed| (own.stamp, own.world_size) == (other.stamp, other.world_size);
        self.parts.iter().find(is_like).map(|own| &own.part)
    }
}

impl<'a> Records<'a> {
    /// Reads the records of this many ranks, and of any more that those speak of.
    pub(super) fn read(client: &Client, name: &'a str, mut count: usize) -> Result<Self> {
        if name.len() > LONGEST_NAME {
            return Err(invalid(format!("the name has over {LONGEST_NAME} bytes. Shorten it")));
        }
        let mut records = Self { name, ranks: Vec::new() };
        while records.ranks.len() < count {
            let keys: Vec<_> = (records.ranks.len()..count).map(|rank| key(name, rank)).collect();
            for value in client.values(&keys)? {
                records.ranks.push(value.as_deref().map(Record::decode).transpose()?);
            }
            count = records.iter().flat_map(Record::world_sizes).max().unwrap_or(0);
        }
        Ok(records)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Record> + Clone {
        self.ranks.iter().flatten()
    }

    pub(super) fn of(&self, rank: usize) -> Option<&Record> {
        self.ranks.get(rank)?.as_ref()
    }

    /// The record of a rank that has begun the highest stamp.
    pub(super) fn furthest(&self) -> Option<&Record> {
        self.iter().max_by_key(|record| record.begun)
    }

    /// The whole stamps from the highest down, each with its parts by rank.
    pub(super) fn whole(&self) -> impl Iterator<Item = (Stamp, Vec<Part>)> {
        let first = self.of(0).into_iter().flat_map(|record| record.parts.iter().rev());
        first.filter_map(|listed| {
            let parts =
                (0..listed.world_size).map(|rank| self.of(rank)?.part_like(listed).cloned());
            Some((listed.stamp, parts.collect::<Option<_>>()?))
        })
    }

    /// Whether some rank has gone past this part's stamp without listing one of its own.
    pub(super) fn is_passed_over(&self, listed: &Listed) -> bool {
        let mut records = (0..listed.world_size).filter_map(|rank| self.of(rank));
        records.any(|record| record.begun > listed.stamp && record.part_like(listed).is_none())
    }

    /// The ranks below `world_size` that list no part under `stamp`.
    pub(super) fn lacking(&self, stamp: Stamp, world_size: usize) -> Vec<usize> {
        let lists = |record: &Record| {
            record.parts.iter().any(|own| (own.stamp, own.world_size) == (stamp, world_size))
        };
        (0..world_size).filter(|&rank| !self.of(rank).is_some_and(lists)).collect()
    }

    /// Deletes the records and objects of the ranks from `first` on.
    pub(super) fn erase_from(&self, client: &Client, first: usize) -> Result<()> {
        // Backwards, so that what a failure leaves can still be found from the first rank.
        for rank in (first..self.ranks.len()).rev() {
            let Some(record) = self.of(rank) else { continue };
            let listed = record.parts.iter().flat_map(|listed| listed.part.objects());
            listed.chain(&record.unfinished).try_for_each(|object| client.delete(object))?;
            client.delete_value(&key(self.name, rank))?;
        }
        Ok(())
    }
}
