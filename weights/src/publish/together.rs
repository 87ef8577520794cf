//! A publish whose ranks [meet](crate::meeting). In the roll call they get their stamp, and learn
//! which versions to keep. In the second round rank 0 gets their parts, and lists the version.

use std::mem;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Client;

use super::catalog::{Catalog, Version, lasting_ranks, lasting_stamps};
use super::publisher::{Share, make_lasting};
use super::record::{Record, Records, Stamp};
use super::{Publisher, room};
use crate::Result;
use crate::description::hash;
use crate::equality::Samples;
use crate::meeting::seat::Seat;
use crate::meeting::{Group, Meeting};

/// No successor can have got the seat this soon, so the record need not be read again.
const SOON: Duration = Duration::from_secs(1);

/// What a rank finds in the store before it meets the others.
struct Past {
    read: Instant,
    record: Option<Record>,
    /// Only in rank 0.
    catalog: Option<Catalog>,
}

/// The verdict of the roll call.
#[derive(Serialize, Deserialize)]
struct Agreed {
    stamp: Stamp,
    lasting: Vec<Stamp>,
}

impl Publisher {
    pub(super) fn publish_together(
        &mut self,
        group: &Group,
        version: u64,
        mut share: Share,
    ) -> Result<()> {
        let seat = self.seat.insert(Seat::take(group)?).clone();
        let mut past =
            self.look_back(group).inspect_err(|error| group.refuse(&mut self.seat, error))?;
        let (before, mut has_begun) = (past.catalog.clone(), false);
        let outcome = group.meet(&seat, |meeting| {
            if let Some(catalog) = &mut past.catalog {
                catalog.expect(group.client, &group.prefix, version)?;
            }
            let agreed = call_roll(meeting, group.client, version, &mut share, &past)?;
            has_begun = true;
            self.attend(meeting, group, agreed, share, &past)
        });
        self.hosts = seat.hosts();
        // No new run has begun after all, so the old one's numbers are served again.
        if let Some(before) =
            before.filter(|before| !has_begun && Some(before) != past.catalog.as_ref())
            && Catalog::read(group.client, &group.prefix).is_ok_and(|now| now == past.catalog)
        {
            let _ = before.write(group.client, &group.prefix);
        }
        outcome
    }

    fn look_back(&self, group: &Group) -> Result<Past> {
        let Group { client, ref prefix, rank, size, .. } = *group;
        let (read, last) = (Instant::now(), Record::read(client, prefix, rank)?);
        self.check_not_replaced(last.as_ref(), rank)?;
        if rank > 0 {
            return Ok(Past { read, record: last, catalog: None });
        }
        self.list_name(client, last.as_ref());
        let catalog = Catalog::read(client, prefix)?;
        // If the job has shrunk, nobody else is left to free what its last ranks published.
        let needed = size.max(lasting_ranks(catalog.as_ref()));
        if last.iter().flat_map(Record::world_sizes).any(|size| size > needed) {
            Records::read(client, prefix, 1)?.erase_from(client, needed)?;
        }
        Ok(Past { read, record: last, catalog })
    }

    fn attend(
        &mut self,
        meeting: &mut Meeting,
        group: &Group,
        Agreed { stamp, lasting }: Agreed,
        share: Share,
        past: &Past,
    ) -> Result<()> {
        let mut record = self.new_record(group, stamp, past.record.as_ref());
        record.free(group.client, |listed| lasting.contains(&listed.stamp))?;
        // Others read the record only to learn who has the rank, and how it publishes.
        let is_news = |last: &Record| {
            (last.publisher, last.world_size) != (self.id, group.size) || last.begun.call.is_none()
        };
        if past.record.as_ref().is_none_or(is_news) {
            self.write_record(group, &record)?;
        }
        let keep = share.keep;
        let (listed, owners) = self.write_part(group, &record, share)?;
        let checked = self.check_unless_soon(group, past.read)?;
        let part = listed.part.clone();
        record.parts.push(listed);
        self.write_record(group, &record)?;
        make_lasting(owners)?;

        let run = format!("{:016x}", hash(&meeting.processes()));
        meeting.round(part, |parts| {
            self.check_unless_soon(group, checked)?;
            let version = Version { stamp, parts: parts.to_vec(), made: None };
            let catalog = Catalog::after(past.catalog.as_ref(), run.clone(), version, keep);
            catalog.replace(group.client, &group.prefix, past.catalog.as_ref()).map(Some)
        })
    }

    /// Gives the time at which the rank was last seen to be this publisher's.
    fn check_unless_soon(&self, group: &Group, checked: Instant) -> Result<Instant> {
        let now = Instant::now();
        if now - checked < SOON { Ok(checked) } else { self.check_still_ours(group).map(|()| now) }
    }
}

fn call_roll(
    meeting: &mut Meeting,
    client: &Client,
    version: u64,
    share: &mut Share,
    past: &Past,
) -> Result<Agreed> {
    meeting.round((mem::take(&mut share.samples), share.need(client)), |all| {
        Samples::check_agree(all.iter().map(|(samples, _)| samples))?;
        room::check(client, all.iter().map(|(_, need)| *need), past.catalog.as_ref(), share.keep)?;
        let stamp = Stamp { attempt: 0, version, call: Some(Uuid::new_v4()) };
        Ok(Some(Agreed { stamp, lasting: lasting_stamps(past.catalog.as_ref(), share.keep) }))
    })
}
