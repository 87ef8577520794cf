//! Finds the version that a pull asks for, or says why there is none.

use std::slice;
use std::time::{Duration, Instant};

use uuid::Uuid;
use yr_transport::Client;

use super::catalog::{Catalog, Version, news_key};
use super::record::{Records, Stamp};
use crate::meeting::Group;
use crate::meeting::seat::Pulse;
use crate::{Error, ErrorKind, Result};

/// A catalog that is written through this host seems hidden until its witness has followed.
const TIME_TO_WITNESS: Duration = Duration::from_secs(5);

/// Between two looks, unless there is news.
const NEWS_WAIT: Duration = Duration::from_millis(100);

/// One pull's looks at the catalog.
#[derive(Debug)]
pub(super) struct Search<'a> {
    client: &'a Client,
    prefix: &'a str,
    /// `None` for the newest.
    wanted: Option<u64>,
    /// The last version whose objects were not all there, and the error of that.
    missed: Option<(Stamp, Error)>,
    /// What the last look saw of a run that had passed the wanted number.
    seen: Option<Sighting>,
    hidden_since: Option<Instant>,
    /// The key that will tell of the version after the last look's newest.
    news: String,
    /// The [line](Catalog::line) and the newest number that the last look found.
    pub(super) last_seen: Option<(Option<Uuid>, u64)>,
    /// A version that this worker has on its host, after its line. It need not be in the store.
    pub(super) prefetched: Option<(Option<Uuid>, Version)>,
}

#[derive(Debug)]
struct Sighting {
    run: String,
    newest: u64,
    pulse: Option<Pulse>,
}

impl<'a> Search<'a> {
    pub(super) fn new(client: &'a Client, prefix: &'a str, wanted: Option<u64>) -> Self {
        let (missed, seen, hidden_since, news, last_seen, prefetched) = Default::default();
        Self { client, prefix, wanted, missed, seen, hidden_since, news, last_seen, prefetched }
    }

    /// Like [`wait`](Self::wait), but it fails if there is none by `give_up`.
    pub(super) fn wait_or_give_up(&mut self, give_up: Instant) -> Result<Option<Version>> {
        match self.wait(give_up)? {
            None if Instant::now() >= give_up => Err(self.give_up()?),
            found => Ok(found),
        }
    }

    /// Like [`look`](Self::look), but it waits a moment for one, though not beyond `give_up`.
    fn wait(&mut self, give_up: Instant) -> Result<Option<Version>> {
        let found = self.look()?;
        let wait = give_up.saturating_duration_since(Instant::now()).min(NEWS_WAIT);
        if found.is_some() || wait.is_zero() {
            return Ok(found);
        }
        let _wait = deadline::waits::begin(match (self.wanted, &self.last_seen) {
            (Some(wanted), Some((_, newest))) => {
                format!("version {wanted}, where the newest is {newest}")
            }
            (Some(wanted), None) => format!("version {wanted}, where none has been published"),
            (None, _) => "a first version to be published".to_owned(),
        });
        // If the store has failed, the look says so.
        match self.client.values().wait_for(slice::from_ref(&self.news), wait).as_deref() {
            Ok([None]) => Ok(None),
            _ => self.look(),
        }
    }

    /// The whole version to pull, or `None` if it may be yet to come.
    pub(super) fn look(&mut self) -> Result<Option<Version>> {
        let catalog = Catalog::read(self.client, self.prefix)?;
        self.news = news_key(self.prefix, catalog.as_ref());
        self.last_seen = catalog.as_ref().map(|one| (one.line, one.newest.stamp.version));
        let Some(catalog) = catalog else {
            if Catalog::is_hidden(self.client, self.prefix)?
                && self.hidden_since.get_or_insert_with(Instant::now).elapsed() > TIME_TO_WITNESS
            {
                return Err(self.hidden());
            }
            return Ok(None);
        };
        let wanted = self.wanted.unwrap_or(catalog.newest.stamp.version);
        if self.wanted.is_some() && catalog.replaced_from.is_some_and(|from| from <= wanted) {
            return Ok(None);
        }
        let missed =
            |version: &Version| self.missed.as_ref().filter(|(stamp, _)| *stamp == version.stamp);
        if wanted == catalog.newest.stamp.version {
            // The newest is never freed, so it was lost.
            return missed(&catalog.newest)
                .map_or(Ok(Some(catalog.newest)), |(_, error)| Err(error.clone()));
        }
        let is_wanted =
            |version: &&Version| version.stamp.version == wanted && missed(version).is_none();
        let on_this_line = self.prefetched.as_ref().filter(|(line, _)| *line == catalog.line);
        let at_hand = on_this_line.map(|(_, version)| version);
        if let Some(earlier) = catalog.versions().chain(at_hand).find(is_wanted) {
            return Ok(Some(earlier.clone()));
        }
        if has_passed(&catalog, wanted) && self.goes_on(&catalog, wanted)? {
            return Err(freed(&catalog, wanted));
        }
        Ok(None)
    }

    /// Says that a version's objects were gone when the pull came for them.
    pub(super) fn miss(&mut self, version: &Version, error: Error) {
        self.missed = Some((version.stamp, error));
    }

    /// Whether a run that has passed the wanted number is seen to be still going. If it has ended,
    /// the next run may publish that number.
    fn goes_on(&mut self, catalog: &Catalog, wanted: u64) -> Result<bool> {
        let (run, newest) = (catalog.run.clone(), catalog.newest.stamp.version);
        // A live run says nothing of a number below its first: a new job may be about to start.
        let pulse = match wanted >= catalog.first {
            true => Pulse::of_leader(self.client, self.prefix)?,
            false => None,
        };
        Ok(match self.seen.replace(Sighting { run, newest, pulse }) {
            None => pulse.is_some_and(Pulse::is_ours),
            Some(last) => {
                let has_pulse = pulse.zip(last.pulse).is_some_and(|(now, then)| now.follows(then));
                last.run == catalog.run && (newest > last.newest || has_pulse)
            }
        })
    }

    fn hidden(&self) -> Error {
        ErrorKind::WorkerUnavailable.because(format!(
            "the datasystem worker at {} has outlived a restart of the store's head, and keeps an \
             old version in the place of the newest. Restart that worker",
            self.client.worker().address()
        ))
    }

    /// The error for a wait that has ended.
    pub(super) fn give_up(&self) -> Result<Error> {
        if Catalog::is_hidden(self.client, self.prefix)? {
            return Ok(self.hidden());
        }
        let catalog = Catalog::read(self.client, self.prefix)?;
        match catalog.as_ref().zip(self.wanted) {
            Some((catalog, wanted)) if wanted >= catalog.first && has_passed(catalog, wanted) => {
                return Ok(freed(catalog, wanted));
            }
            Some((Catalog { first, newest, replaced_from: None, .. }, wanted))
                if wanted < *first =>
            {
                return Ok(ErrorKind::TimedOut.because(format!(
                    "the wait has ended, and the trainers have not published version {wanted} \
                     since they began at {first}. Pull the newest, which is {}",
                    newest.stamp.version
                )));
            }
            _ => (),
        }
        let records = Records::read(self.client, self.prefix, 1)?;
        let waiting = Group::waiting_for(self.client, self.prefix)?;
        let state = match (waiting, records.furthest(), catalog) {
            (Some((version, ranks)), ..) if !ranks.is_empty() => format!(
                "the trainers are waiting for ranks {ranks:?} to publish version {version}. Check \
                 that those run"
            ),
            (Some((version, _)), ..) => {
                format!(
                    "the trainers are publishing version {version}, or have just died. Wait longer"
                )
            }
            (None, Some(furthest), _) => {
                let version = self.wanted.unwrap_or(furthest.begun.version);
                let (stamp, ranks) = (Stamp { version, ..furthest.begun }, furthest.world_size);
                format!(
                    "ranks {:?} of {ranks} have not published version {version} in attempt {}. \
                     Check that they run, and agree on their number",
                    records.lacking(stamp, ranks),
                    stamp.attempt
                )
            }
            (None, None, Some(Catalog { newest, replaced_from, .. })) => format!(
                "the trainers have not published version {}{}, and the newest is {}. Check that \
                 they run",
                self.wanted.unwrap_or_default(),
                if replaced_from.is_some() { " since they went back" } else { "" },
                newest.stamp.version
            ),
            (None, None, None) => {
                "rank 0 has published nothing, or its store was lost since. Check the name, and that \
                 both sides use one store"
                    .into()
            }
        };
        Ok(ErrorKind::TimedOut.because(format!("the wait has ended, and {state}")))
    }
}

fn has_passed(catalog: &Catalog, wanted: u64) -> bool {
    wanted < catalog.newest.stamp.version && catalog.replaced_from.is_none()
}

fn freed(catalog: &Catalog, wanted: u64) -> Error {
    ErrorKind::Expired.because(format!(
        "version {wanted} has been freed or was skipped, and the newest is {}. Pull that, or \
         have the trainers `keep` more",
        catalog.newest.stamp.version
    ))
}
