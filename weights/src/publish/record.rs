//! Each rank's record of the objects that it has in the store.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::{Client, Handle};

use super::backed_up;
use super::catalog::Version;
use crate::equality::Samples;
use crate::meeting::MOST_RANKS;
use crate::part::{Mailbox, Part};
use crate::{Result, json, malformed};

/// Stamps with a `call` have no order among themselves, or with the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) attempt: u64,
    pub(super) version: u64,
    /// The id that the ranks agreed on, if they met.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) call: Option<Uuid>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) format: u32,
    /// The publisher that wrote it.
    pub(super) publisher: Uuid,
    pub(super) world_size: usize,
    /// The last stamp that the rank has begun to publish.
    pub(super) begun: Stamp,
    /// From the oldest.
    pub(super) parts: Vec<Listed>,
    /// Objects without a lease that belong to no listed part.
    pub(super) unfinished: Vec<Handle>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) stamp: Stamp,
    pub(super) world_size: usize,
    pub(super) part: Part,
    /// Only a part of format 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) samples: Option<Samples>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) job: Option<String>,
    /// Set while its rank decides whether to give it up. It completes no version meanwhile.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_in_doubt: bool,
}

/// What each rank has recorded under one name.
#[derive(Debug)]
pub(super) struct Records<'a> {
    prefix: &'a str,
    ranks: Vec<Option<Record>>,
}

fn key(prefix: &str, rank: usize) -> String {
    format!("{prefix}-{rank}")
}

impl Stamp {
    /// Whether this one, which has no `call`, would come after a catalog's `newest`.
    pub(super) fn follows(self, newest: Option<Self>) -> bool {
        newest.is_none_or(|newest| newest.call.is_some() || newest < self)
    }
}

impl Record {
    fn decode(json: &[u8]) -> Result<Self> {
        let record: Self = json::decode_lasting(json)?;
        if record.world_sizes().any(|size| !(1..=MOST_RANKS).contains(&size)) {
            return Err(malformed("a record has an impossible number of ranks"));
        }
        Ok(record)
    }

    pub(super) fn write(&self, client: &Client, prefix: &str, rank: usize) -> Result<()> {
        backed_up::write(client, &key(prefix, rank), json::encode(self)?)
    }

    pub(super) fn read(client: &Client, prefix: &str, rank: usize) -> Result<Option<Self>> {
        let value = backed_up::read(client, &[key(prefix, rank)])?.pop().flatten();
        value.as_deref().map(Self::decode).transpose()
    }

    pub(super) fn world_sizes(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|listed| listed.world_size).chain([self.world_size])
    }

    /// Its share of the same version as another rank's.
    pub(super) fn like(&self, other: &Listed) -> Option<&Listed> {
        self.parts.iter().find(|own| {
            (own.stamp, own.world_size) == (other.stamp, other.world_size)
                && (own.job.is_none() || other.job.is_none() || own.job == other.job)
        })
    }

    /// Deletes the unfinished objects, and the parts that are not wanted.
    pub(super) fn free(
        &mut self,
        client: &Client,
        is_wanted: impl Fn(&Listed) -> bool,
    ) -> Result<()> {
        let old = self.parts.iter().filter(|listed| !is_wanted(listed));
        for object in old.flat_map(|listed| listed.part.objects()).chain(&self.unfinished) {
            client.delete(object)?;
        }
        self.parts.retain(is_wanted);
        self.unfinished.clear();
        Ok(())
    }
}

impl<'a> Records<'a> {
    /// Reads the records of this many ranks, and of any more that those speak of.
    pub(super) fn read(client: &Client, prefix: &'a str, mut count: usize) -> Result<Self> {
        let mut records = Self { prefix, ranks: Vec::new() };
        while records.ranks.len() < count {
            let keys: Vec<_> = (records.ranks.len()..count).map(|rank| key(prefix, rank)).collect();
            for value in backed_up::read(client, &keys)? {
                records.ranks.push(value.as_deref().map(Record::decode).transpose()?);
            }
            count = records.iter().flat_map(Record::world_sizes).max().unwrap_or(0);
        }
        Ok(records)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Record> + Clone {
        self.ranks.iter().flatten()
    }

    /// The datasystem workers that hold the listed parts.
    pub(super) fn workers(&self) -> BTreeSet<SocketAddr> {
        let parts = self.iter().flat_map(|record| &record.parts);
        parts.filter_map(|listed| listed.part.worker()).collect()
    }

    pub(super) fn of(&self, rank: usize) -> Option<&Record> {
        self.ranks.get(rank)?.as_ref()
    }

    /// Of the ranks that give an attempt, the record of one that has begun the highest stamp.
    pub(super) fn furthest(&self) -> Option<&Record> {
        self.iter().filter(|record| record.begun.call.is_none()).max_by_key(|record| record.begun)
    }

    /// Every rank's share of the same version as this one, if all have listed theirs.
    pub(super) fn shares_like(&self, listed: &Listed) -> Option<Vec<&Listed>> {
        let share = |rank| self.of(rank)?.like(listed).filter(|share| !share.is_in_doubt);
        (0..listed.world_size).map(share).collect()
    }

    pub(super) fn version_like(&self, listed: &Listed) -> Option<Version> {
        let parts = self.shares_like(listed)?.into_iter().map(|share| share.part.clone());
        Some(Version { stamp: listed.stamp, parts: parts.collect(), made: None })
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
            record.clone().free(client, |_| false)?;
            Mailbox { prefix: self.prefix, rank }.empty(client);
            backed_up::erase(client, &key(self.prefix, rank))?;
        }
        Ok(())
    }
}
