//! A publish whose caller vouches for the run, so that no rank waits.
//!
//! A rank's stamps only rise, and it lists at most one part under each. So a stamp that some rank
//! has passed without listing never becomes whole. After it has listed its part, a rank reads all
//! the records, and the one that finds the version whole adds it to the catalog. No later version
//! can be whole before that rank has gone on, so the catalog only moves forward.

use super::Publisher;
use super::catalog::{Catalog, lasting_ranks, lasting_stamps, run_of_attempt};
use super::publisher::{Share, make_lasting};
use super::record::{Listed, Record, Records, Stamp};
use super::room::{self, Need};
use crate::equality::Samples;
use crate::meeting::Group;
use crate::meeting::seat::Seat;
use crate::{Result, invalid};

/// The most versions that a rank keeps for the others to complete, with the one that it writes.
const MOST_PENDING: usize = 3;

impl Publisher {
    pub(super) fn publish_vouched(
        &mut self,
        group: &Group,
        stamp: Stamp,
        share: Share,
    ) -> Result<()> {
        let Group { client, ref prefix, rank, size, .. } = *group;
        let records = Records::read(client, prefix, size)?;
        let host = |rank| records.of(rank)?.parts.last()?.part.worker();
        self.hosts.0 = (0..size).map(host).collect();
        let (last, mut catalog) = (records.of(rank), Catalog::read(client, prefix)?);
        self.check_not_replaced(last, rank)?;
        let newest = catalog.as_ref().map(|catalog| catalog.newest.stamp);
        // An earlier try may have ended just before it could list the version that it made whole.
        if let Some(own) = last.and_then(|last| last.parts.last()).filter(|own| own.stamp == stamp)
            && newest != Some(stamp)
            && list_if_whole(group, own, share.keep)?
        {
            return Ok(());
        }
        check_rises(&records, rank, stamp)?;
        // The ranks of this host that are ahead have taken their room already.
        let (need, keep) = (share.need(client), share.keep);
        let ahead = records.iter().flat_map(|record| &record.parts);
        let ahead =
            ahead.filter(|one| one.stamp == stamp && one.part.worker() == Some(need.worker));
        let needs = ahead.map(|one| Need { bytes: one.part.bytes, ..need }).chain([need]);
        room::check(client, needs, catalog.as_ref(), keep)?;
        self.seat = Some(Seat::seize(group)?);
        self.list_name(client, last);
        if let Some(catalog) = &mut catalog {
            catalog.expect(client, prefix, stamp.version)?;
        }
        if rank == 0 {
            // If the job has shrunk, nobody else is left to free what its last ranks published.
            let furthest = records.furthest().map_or(0, |other| other.world_size);
            records.erase_from(client, size.max(furthest).max(lasting_ranks(catalog.as_ref())))?;
        }

        let mut record = self.new_record(group, stamp, last);
        let is_pending = |listed: &Listed| {
            last.is_some_and(|last| last.begun.call.is_none())
                && listed.stamp.call.is_none()
                && listed.stamp.follows(newest)
                && !is_passed_over(&records, listed)
        };
        let lasting = lasting_stamps(catalog.as_ref(), keep);
        record.free(client, |listed| lasting.contains(&listed.stamp) || is_pending(listed))?;
        self.begin(group, &mut record, &lasting)?;

        let (listed, owners) = self.write_part(group, &record, share)?;
        self.check_still_ours(group)?;
        record.unfinished = listed.part.objects().cloned().collect();
        self.write_record(group, &record)?;
        make_lasting(owners)?;
        record.unfinished.clear();
        record.parts.push(listed.clone());
        self.write_record(group, &record)?;
        list_if_whole(group, &listed, keep).map(drop)
    }

    /// Writes the record, and gives up a pending version if there would be too many. The oldest
    /// stays, so that even a rank that lags far behind completes some.
    fn begin(&mut self, group: &Group, record: &mut Record, lasting: &[Stamp]) -> Result<()> {
        let pending =
            (0..record.parts.len()).filter(|&at| !lasting.contains(&record.parts[at].stamp));
        let pending = Vec::from_iter(pending);
        if pending.len() < MOST_PENDING {
            return self.write_record(group, record);
        }
        // A rank that completes it has by then listed its own part. So either that rank finds this
        // one's in doubt, or this one finds all the others'.
        record.parts[pending[1]].is_in_doubt = true;
        self.write_record(group, record)?;
        let Listed { stamp, world_size, .. } = record.parts[pending[1]];
        let records = Records::read(group.client, &group.prefix, group.size)?;
        let may_be_whole = records.lacking(stamp, world_size).is_empty();
        record.parts[pending[1]].is_in_doubt = false;
        record.free(group.client, |listed| may_be_whole || listed.stamp != stamp)
    }
}

fn check_rises(records: &Records, rank: usize, stamp: Stamp) -> Result<()> {
    let has_passed = |own: &&Record| {
        own.begun.call.is_none() && own.begun > stamp
            || own.parts.iter().any(|one| one.stamp == stamp)
    };
    let later_attempt = records.furthest().filter(|other| other.begun.attempt > stamp.attempt);
    let Some(ahead) = records.of(rank).filter(has_passed).or(later_attempt) else { return Ok(()) };
    Err(invalid(format!(
        "this is attempt {}, but the store has version {} of attempt {} already. Give a higher \
         version or attempt, or withdraw the weights first",
        stamp.attempt, ahead.begun.version, ahead.begun.attempt
    )))
}

/// Whether some rank has gone past this part's stamp without listing one of its own.
fn is_passed_over(records: &Records, listed: &Listed) -> bool {
    let mut others = (0..listed.world_size).filter_map(|rank| records.of(rank));
    others.any(|record| {
        record.begun.call.is_none() && record.begun > listed.stamp && record.like(listed).is_none()
    })
}

/// Adds the version to the catalog if every rank has listed its part, and says whether they have.
fn list_if_whole(group: &Group, own: &Listed, keep: Option<usize>) -> Result<bool> {
    let Group { client, ref prefix, .. } = *group;
    let records = Records::read(client, prefix, own.world_size)?;
    let (Some(shares), Some(version)) = (records.shares_like(own), records.version_like(own))
    else {
        return Ok(false);
    };
    // What a rank has kept from before it began to meet the others belongs to another run.
    if records.iter().take(own.world_size).any(|record| record.begun.call.is_some()) {
        return Ok(false);
    }
    Samples::check_agree(shares.iter().filter_map(|share| share.samples.as_ref()))?;
    let before = Catalog::read(client, prefix)?;
    if own.stamp.follows(before.as_ref().map(|before| before.newest.stamp)) {
        let after =
            Catalog::after(before.as_ref(), run_of_attempt(own.stamp.attempt), version, keep);
        after.replace(client, prefix, before.as_ref())?;
    }
    Ok(true)
}
