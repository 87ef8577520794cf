//! The one value that names the whole versions of some weights.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Client;

use super::record::{Records, Stamp};
use super::{backed_up, witness};
use crate::Result;
use crate::description::hash;
use crate::json::{self, FORMAT};
use crate::part::Part;

const NEWS_TTL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Catalog {
    format: u32,
    /// Tells a run from the next. Numbers only rise within one.
    pub(super) run: String,
    /// It changes whenever the numbers go back. Until then, each names only one version.
    pub(super) line: Option<Uuid>,
    /// The number that the run began with, or an earlier one whose versions it has kept.
    pub(super) first: u64,
    pub(super) newest: Version,
    /// The run's version before that. Its parts are freed when the next publish begins.
    pub(super) previous: Option<Version>,
    /// In its place if the trainers keep several: those before the newest, from the latest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) kept: Vec<Version>,
    /// Set once a new run has begun to publish a number that this one had reached.
    pub(super) replaced_from: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Version {
    pub(super) stamp: Stamp,
    /// In the order of their ranks.
    pub(super) parts: Vec<Part>,
    /// When it became whole, in seconds since 1970 by one trainer's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) made: Option<u64>,
}

impl Catalog {
    pub(super) fn read(client: &Client, prefix: &str) -> Result<Option<Self>> {
        if witness::is_outdated(client, prefix)? {
            return Ok(None);
        }
        match backed_up::read(client, &[key(prefix)])?.pop().flatten() {
            Some(stored) => json::decode_lasting(&stored).map(Some),
            None => Ok(Self::of_format_1(&Records::read(client, prefix, 1)?)),
        }
    }

    /// Whether there is a catalog, but this host's worker has an old one in its place.
    pub(super) fn is_hidden(client: &Client, prefix: &str) -> Result<bool> {
        Ok(witness::is_outdated(client, prefix)? && client.values().head_knows(&key(prefix))?)
    }

    /// Format 1 has no catalog. A version is whole there when every rank's record lists it.
    fn of_format_1(records: &Records) -> Option<Self> {
        let listed = records.of(0)?.parts.iter().rev().filter(|listed| listed.samples.is_none());
        let mut whole = listed.filter_map(|listed| records.version_like(listed));
        let newest = whole.next()?;
        let attempt = newest.stamp.attempt;
        let later =
            records.iter().map(|record| record.begun).filter(|begun| begun.attempt > attempt);
        Some(Self {
            format: FORMAT,
            run: run_of_attempt(attempt),
            line: None,
            first: 0,
            previous: whole.next().filter(|previous| previous.stamp.attempt == attempt),
            kept: Vec::new(),
            replaced_from: later.map(|begun| begun.version).min(),
            newest,
        })
    }

    /// Takes the place of the catalog `before` in the store, and wakes the workers that wait.
    pub(super) fn replace(
        &self,
        client: &Client,
        prefix: &str,
        before: Option<&Self>,
    ) -> Result<()> {
        self.write(client, prefix)?;
        // Without it, workers only look a little later.
        let news = news_key(prefix, before);
        let _ = client.within(NEWS_TTL).values().set(&news, "{}".into(), Some(NEWS_TTL));
        Ok(())
    }

    /// The catalog in which `newest` follows the versions of `before`.
    pub(super) fn after(
        before: Option<&Self>,
        run: String,
        mut newest: Version,
        keep: Option<usize>,
    ) -> Self {
        newest.made = SystemTime::UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs());
        let number = newest.stamp.version;
        // Those below a new run's first number are its past, so workers that lag still find them.
        let end = before.and_then(|before| before.replaced_from).unwrap_or(number).min(number);
        let earlier = lasting(before, keep).filter(|version| version.stamp.version < end);
        let kept: Vec<_> = earlier.take(keep.unwrap_or(1).saturating_sub(1)).cloned().collect();
        let goes_on_from = before.filter(|_| !kept.is_empty());
        let before =
            before.filter(|one| one.replaced_from.is_none() && one.newest.stamp.version < number);
        let line = before.map_or_else(|| Some(Uuid::new_v4()), |before| before.line);
        let before = before.filter(|before| before.run == run);
        let first = before.or(goes_on_from).map_or(number, |before| before.first);
        let previous = before.filter(|_| keep.is_none()).map(|before| before.newest.clone());
        Self { format: FORMAT, run, line, first, newest, previous, kept, replaced_from: None }
    }

    /// From the newest. The objects of any other may be gone.
    pub(super) fn versions(&self) -> impl Iterator<Item = &Version> {
        [&self.newest].into_iter().chain(&self.kept).chain(&self.previous)
    }

    /// Call it before a publish of `number`. If the run had got that far, a new one is beginning,
    /// and workers that ask for such a number must wait for that one's.
    pub(super) fn expect(&mut self, client: &Client, prefix: &str, number: u64) -> Result<()> {
        if number > self.newest.stamp.version
            || self.replaced_from.is_some_and(|from| from <= number)
        {
            return Ok(());
        }
        self.replaced_from = Some(number);
        self.write(client, prefix)
    }

    pub(super) fn erase(client: &Client, prefix: &str) -> Result<()> {
        backed_up::erase(client, &key(prefix))
    }

    pub(super) fn write(&self, client: &Client, prefix: &str) -> Result<()> {
        backed_up::write(client, &key(prefix), json::encode(self)?)?;
        witness::write(client, prefix)
    }
}

/// The versions whose parts a publish with this `keep` leaves alone, from the newest.
pub(super) fn lasting(
    catalog: Option<&Catalog>,
    keep: Option<usize>,
) -> impl Iterator<Item = &Version> {
    let all = catalog.into_iter().flat_map(|one| [&one.newest].into_iter().chain(&one.kept));
    all.take(keep.unwrap_or(1))
}

pub(super) fn lasting_stamps(catalog: Option<&Catalog>, keep: Option<usize>) -> Vec<Stamp> {
    lasting(catalog, keep).map(|version| version.stamp).collect()
}

/// The most ranks that any version which may last has.
pub(super) fn lasting_ranks(catalog: Option<&Catalog>) -> usize {
    lasting(catalog, Some(usize::MAX)).map(|version| version.parts.len()).max().unwrap_or(0)
}

pub(super) fn run_of_attempt(attempt: u64) -> String {
    format!("attempt {attempt}")
}

/// The key that is set for a moment once a version follows this catalog's newest. A worker can wait
/// for a key to appear, but not for one to change.
pub(super) fn news_key(prefix: &str, catalog: Option<&Catalog>) -> String {
    format!("{prefix}-news-{:016x}", hash(&catalog.map(|catalog| catalog.newest.stamp)))
}

fn key(prefix: &str) -> String {
    format!("{prefix}-catalog")
}
