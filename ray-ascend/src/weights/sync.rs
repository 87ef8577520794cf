//! The driver's side of a weight sync.

use std::collections::VecDeque;
use std::time::Duration;

use ray_actor::{ActorHandle, ObjectRef, Ray, TypedHandle};
use uuid::Uuid;

use super::steps::{Bucket, Summary, broadcast, commit, get_bucket, put_bucket, summarize};
use crate::collective::check_distinct;
use crate::tensor_refs::kept::release;
use crate::{DType, Error, Result, Transport, calls};

/// One bucket is read while the next is written.
const BUCKETS_IN_FLIGHT: usize = 2;

/// Sends one actor's [`Weights`](super::Weights) into those of others.
#[derive(Clone, Debug)]
#[must_use = "nothing is sent until `send`"]
pub struct WeightSync {
    name: String,
    transport: Transport,
    bucket_bytes: usize,
    timeout: Duration,
}

/// An actor of a sync, and its weights' count of edits when that began.
type Party<'a> = (&'a ActorHandle, u64);

impl WeightSync {
    /// For the weights that every actor has registered under `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            transport: Transport::Yr,
            bucket_bytes: 64 << 20,
            timeout: Duration::from_secs(600),
        }
    }

    /// [`Transport::Yr`] by default. HCCL needs a group of just the source and the targets.
    pub fn via(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// The size of a YR bucket: 64 MiB by default. The store holds two, or three while one is
    /// being freed. A tensor is split by rows, so a bucket has at least one of those.
    pub fn bucket_bytes(self, bytes: usize) -> Self {
        Self { bucket_bytes: bytes.max(1), ..self }
    }

    /// The time allowed for each step: ten minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Overwrites each target's weights with the source's, and gives the version that they now have.
    ///
    /// Nothing is written unless all have the same names, dtypes and shapes. The source may be any
    /// actor that has a version, so a late joiner can catch up from another worker. By YR, a target
    /// that fails midway doesn't keep the others from finishing.
    pub fn send<'a, H: TypedHandle + 'a>(
        &self,
        ray: &Ray,
        source: &impl TypedHandle,
        targets: impl IntoIterator<Item = &'a H>,
    ) -> Result<u64> {
        let targets = targets.into_iter().map(|target| target.untyped().clone());
        let actors: Vec<_> = std::iter::once(source.untyped().clone()).chain(targets).collect();
        check_distinct("the sync, with its source first,", &actors)?;

        let ids: Vec<_> = actors.iter().map(ActorHandle::id).collect();
        let summaries =
            actors.iter().map(|actor| summarize::remote(&self.name, &ids).run_in(actor));
        let summaries = calls::all(ray, summaries.collect(), self.timeout)?;
        let version = self.check(&summaries)?;
        let parties: Vec<Party> =
            actors.iter().zip(summaries.iter().map(|summary| summary.edits)).collect();

        let (edits_made, received) = match self.transport {
            Transport::Yr => self.through_store(
                ray,
                &parties,
                &buckets(&summaries[0].layout, self.bucket_bytes),
            )?,
            Transport::Hccl => self.by_broadcast(ray, &parties, &summaries)?,
        };
        let commits = parties[1..].iter().zip(received).map(|((target, edits), received)| {
            commit::remote(&self.name, edits + edits_made, version, received).run_in(*target)
        });
        let outcomes =
            commits.collect::<Vec<_>>().into_iter().map(|commit| commit.get_timeout(self.timeout));
        let failures: Vec<_> = outcomes
            .enumerate()
            .filter_map(|(index, outcome)| Some((index, outcome.err()?)))
            .collect();
        let Some((_, first)) = failures.first() else { return Ok(version) };
        let failed: Vec<_> = failures.iter().map(|(index, _)| index).collect();
        let problem = format!("targets {failed:?} did not get version {version}: {first}");
        Err(self.error(Error::Other, &problem))
    }

    /// The source's version.
    fn check(&self, summaries: &[Summary]) -> Result<u64> {
        let (source, targets) = (&summaries[0], &summaries[1..]);
        let refuse = |problem: &str| Err(self.error(Error::InvalidInput, problem));
        if summaries.iter().any(|summary| !summary.is_on_one_device) {
            return refuse(
                "an actor's tensors are on more than one device. Register each device's under a \
                 name of its own",
            );
        }
        for (index, target) in targets.iter().enumerate() {
            let differs = |at: &usize| source.layout.get(*at) != target.layout.get(*at);
            if let Some(at) = (0..source.layout.len().max(target.layout.len())).find(differs) {
                let [sent, held] = [source, target].map(|side| match side.layout.get(at) {
                    Some((name, dtype, shape)) => format!("{name:?} as {dtype}{shape:?}"),
                    None => "no more tensors".to_owned(),
                });
                return refuse(&format!(
                    "the source has {sent} where target {index} has {held}. Register the same \
                     model in both"
                ));
            }
            if let Some(name) = &target.frozen {
                return refuse(&format!(
                    "target {index} can't overwrite {name:?}, which is read-only or has a clone. \
                     Drop the clone, or register a `duplicate`"
                ));
            }
        }
        let unversioned = "the source has no version. Give it one with `Weights::update`";
        source.version.map_or_else(|| refuse(unversioned), Ok)
    }

    /// The edits made to each target, and each one's last step.
    fn through_store(
        &self,
        ray: &Ray,
        parties: &[Party],
        buckets: &[Bucket],
    ) -> Result<(u64, Vec<ObjectRef<()>>)> {
        let ((source, source_edits), targets) = (parties[0], &parties[1..]);
        let mut last_reads: Vec<_> = targets.iter().map(|(target, _)| target.ready()).collect();
        let mut in_flight = VecDeque::new();
        for (number, bucket) in (0..).zip(buckets) {
            if in_flight.len() == BUCKETS_IN_FLIGHT {
                in_flight
                    .pop_front()
                    .map_or(Ok(()), |oldest: InFlight| oldest.finish(ray, self))?;
            }
            let id = Uuid::new_v4();
            let put = put_bucket::remote(&self.name, source_edits, bucket, id).run_in(source);
            for ((target, edits), last) in targets.iter().zip(&mut last_reads) {
                *last = get_bucket::remote(&self.name, edits + number, bucket, &put, &*last)
                    .run_in(*target);
            }
            in_flight.push_back(InFlight { source, id, put, reads: last_reads.clone() });
        }
        in_flight.into_iter().try_for_each(|bucket| bucket.finish(ray, self))?;
        Ok((buckets.len() as u64, last_reads))
    }

    fn by_broadcast(
        &self,
        ray: &Ray,
        parties: &[Party],
        summaries: &[Summary],
    ) -> Result<(u64, Vec<ObjectRef<()>>)> {
        let all_have = |name: &str| {
            summaries.iter().all(|one| one.groups.iter().any(|(group, _)| group == name))
        };
        let Some((group, root)) = summaries[0].groups.iter().find(|(group, _)| all_have(group))
        else {
            let problem = "HCCL needs a working group of just the source and the targets, with all \
                           the tensors on their NPUs. Create that group, or use `Transport::Yr`";
            return Err(self.error(Error::InvalidInput, problem));
        };
        let (order, id) = (crate::process::PROCESS.submission_order.lock(), Uuid::new_v4());
        let steps = parties.iter().map(|(actor, edits)| {
            broadcast::remote(&self.name, edits, group, root, id).run_in(*actor)
        });
        let steps: Vec<_> = steps.collect();
        drop(order);
        calls::all(ray, steps.clone(), self.timeout)?;
        Ok((1, steps[1..].to_vec()))
    }

    fn error(&self, kind: fn(String) -> Error, problem: &str) -> Error {
        kind(format!("cannot sync the weights {:?}: {problem}", self.name))
    }
}

/// A bucket in the store. Dropping this frees it.
struct InFlight<'a> {
    source: &'a ActorHandle,
    id: Uuid,
    put: ObjectRef<yr_transport::Handle>,
    reads: Vec<ObjectRef<()>>,
}

impl InFlight<'_> {
    /// Waits for the reads. One that failed fails its target's later steps.
    fn finish(self, ray: &Ray, sync: &WeightSync) -> Result<()> {
        self.put.get_timeout(sync.timeout)?;
        let ready = ray.wait(&self.reads, self.reads.len(), sync.timeout)?;
        let late: Vec<_> = (0..self.reads.len()).filter(|index| !ready.contains(index)).collect();
        if late.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "targets {late:?} did not read a bucket within {:?}. They may be busy with another call",
            sync.timeout
        );
        Err(sync.error(Error::TimedOut, &problem))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let _ = release::remote(self.id).run_in(self.source);
    }
}

fn buckets(layout: &[(String, DType, Vec<usize>)], limit: usize) -> Vec<Bucket> {
    let mut buckets: Vec<Bucket> = Vec::new();
    let mut room = None;
    for (name, dtype, shape) in layout {
        let bytes = dtype.size() * shape.iter().product::<usize>();
        let bucket = |rows| Bucket { first: name.clone(), count: 1, rows };
        if let (Some(last), Some(left)) =
            (buckets.last_mut(), room.and_then(|room: usize| room.checked_sub(bytes)))
        {
            last.count += 1;
            room = Some(left);
        } else if let Some(&rows) = shape.first().filter(|_| bytes > limit) {
            let step = (limit / (bytes / rows)).max(1);
            buckets
                .extend((0..rows).step_by(step).map(|row| bucket(Some(row..rows.min(row + step)))));
            room = None;
        } else {
            buckets.push(bucket(None));
            room = limit.checked_sub(bytes);
        }
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_tensors_share_buckets_and_large_ones_are_split_by_rows() {
        let shapes: [&[usize]; 6] = [&[4], &[], &[0, 9], &[5, 4], &[8], &[3]];
        let layout: Vec<_> = ('a'..)
            .zip(shapes)
            .map(|(name, shape)| (name.to_string(), DType::U8, shape.to_vec()))
            .collect();
        let found: Vec<_> = buckets(&layout, 10)
            .into_iter()
            .map(|bucket| (bucket.first, bucket.count, bucket.rows))
            .collect();
        let expected = [
            ("a", 3, None),
            ("d", 1, Some(0..2)),
            ("d", 1, Some(2..4)),
            ("d", 1, Some(4..5)),
            ("e", 1, None),
            ("f", 1, None),
        ];
        assert_eq!(found, expected.map(|(first, count, rows)| (first.to_owned(), count, rows)));
    }
}
