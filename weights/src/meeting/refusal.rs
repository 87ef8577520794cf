//! How a rank that refuses a call fails it for the others, without waiting for them.
//!
//! It leaves a note, and may at once make its next call. Refusals are numbered from the group's
//! last good call, and each rank counts those that it has made or heeded. So a refusal fails each
//! other rank once, and nobody's next call meets a rank that has yet to heed it.

use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use yr_transport::Client;

use super::{Attendee, Failure, Group};
use crate::{Error, Result, json};

const TTL: Duration = Duration::from_secs(600);
/// A new process may find the note of a job that has since been restarted. So it heeds only a note
/// that is this young.
const YOUNG: Duration = Duration::from_secs(30);
/// It also gives the successor of that note's rank this long to erase it.
const TIME_TO_ERASE: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Refusal {
    number: u64,
    made: SystemTime,
    pub(super) failure: Failure,
    /// These limit whom it concerns.
    job: Option<String>,
    version: Option<u64>,
}

impl Refusal {
    pub(super) fn new(group: &Group, number: u64, error: &Error) -> Self {
        let (failure, job) = (Failure::new(group, error), group.job.map(str::to_owned));
        Self { number, made: SystemTime::now(), failure, job, version: group.version }
    }

    /// For ranks that disagree about their job or version.
    pub(super) fn for_all(self) -> Self {
        Self { job: None, version: None, ..self }
    }

    pub(super) fn post(&self, client: &Client, prefix: &str) -> Result<()> {
        client.values().set(&key(prefix), json::encode(self)?, Some(TTL))
    }

    pub(super) fn read(group: &Group) -> Result<Option<Self>> {
        json::read(group.client, &key(&group.prefix))
    }

    pub(super) fn erase(group: &Group) -> Result<()> {
        group.client.values().delete(&key(&group.prefix))
    }

    /// For a process that is new to its rank.
    pub(super) fn erase_predecessors(group: &Group) -> Result<()> {
        match Self::read(group)? {
            Some(old) if old.failure.rank == group.rank => Self::erase(group),
            _ => Ok(()),
        }
    }

    pub(super) fn concerns(&self, rank: &Attendee) -> bool {
        fn agree<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_none() || other.is_none() || one == other
        }
        // It may have taken the place of an earlier note, about another version.
        let stands_for_more = self.number > rank.refusals + 1;
        self.number > rank.refusals
            && agree(&self.job, &rank.job)
            && (agree(&self.version, &rank.version) || stands_for_more)
            && !(is_stranger(rank) && self.made.elapsed().is_ok_and(|age| age > YOUNG))
    }

    /// Whether a rank that `entered` its call then must fail now.
    pub(super) fn is_due(&self, rank: &Attendee, entered: Instant) -> bool {
        self.concerns(rank) && (!is_stranger(rank) || entered.elapsed() >= TIME_TO_ERASE)
    }
}

fn is_stranger(rank: &Attendee) -> bool {
    rank.is_new && rank.refusals == 0
}

fn key(prefix: &str) -> String {
    format!("{prefix}-refusal")
}
