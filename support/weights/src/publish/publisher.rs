use std::collections::BTreeSet;
use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use uuid::Uuid;
use yr_transport::Client;

use super::record::{FORMAT, Listed, MOST_RANKS, Record, Records, Stamp};
use crate::copy::check_cast;
use crate::description::{Binding, Description};
use crate::part::{Deltas, Writer, Written};
use crate::{ErrorKind, Result, invalid};

/// One trainer's side of some weights. Keep it from one version to the next.
#[derive(Debug)]
pub struct Publisher {
    name: String,
    layout: Layout,
    /// Tells this publisher's record from that of an earlier or later one of its rank.
    id: Uuid,
    /// The rank whose record it has written.
    recorded_as: Option<usize>,
    writer: Writer,
}

/// The choices of [`Publisher::publish`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PublishOptions {
    rank: usize,
    world_size: usize,
    cast: Option<DType>,
    uncast: BTreeSet<String>,
    deltas: bool,
    attempt: Option<u64>,
}

impl PublishOptions {
    /// For this rank among the trainers. A version can be pulled once each of them has published
    /// it.
    pub fn new(rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, cast: None, uncast: BTreeSet::new(), deltas: false, attempt: None }
    }

    /// Stores float32 tensors as bfloat16 or float16, rounded as torch rounds.
    pub fn cast(self, dtype: DType) -> Self {
        Self { cast: Some(dtype), ..self }
    }

    /// Leaves the local tensors of these names out of the [cast](Self::cast).
    pub fn keep_float32(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.uncast.extend(names.into_iter().map(Into::into));
        self
    }

    /// Also stores what has changed since the last version, so that a worker which holds that one
    /// reads only the changes. Any other worker reads the full weights, as all do wherever over a
    /// third has changed.
    pub fn deltas(self, deltas: bool) -> Self {
        Self { deltas, ..self }
    }

    /// Says which run of the job this is, such as its count of restarts. Only ranks that give the
    /// same number make a version together, so one that restarts alone can rejoin the others.
    ///
    /// By default, a rank starts a new attempt if it has restarted or publishes a number again, and
    /// the other ranks follow when they next publish.
    pub fn attempt(self, attempt: u64) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// The dtype that each tensor is stored as.
    fn stored(&self, description: &Description, names: &[(&str, &Tensor)]) -> Result<Vec<DType>> {
        self.cast.map_or(Ok(()), check_cast)?;
        if let Some(name) =
            self.uncast.iter().find(|name| names.iter().all(|(given, _)| given != name))
        {
            return Err(invalid(format!(
                "there is no tensor {name:?} to keep as float32. Check the name"
            )));
        }
        let stored = description.tensors.iter().zip(&description.dtypes).map(|(tensor, &dtype)| {
            let is_cast = dtype == DType::F32 && !self.uncast.contains(tensor.name());
            self.cast.filter(|_| is_cast).unwrap_or(dtype)
        });
        Ok(stored.collect())
    }
}

impl Publisher {
    /// For the weights that workers know by `name`. A tensor that `layout` lacks is the whole of
    /// the checkpoint's tensor of its own name.
    pub fn new(name: impl Into<String>, layout: Layout) -> Self {
        let (id, writer) = (Uuid::new_v4(), Writer::default());
        Self { name: name.into(), layout, id, recorded_as: None, writer }
    }

    /// Stores a snapshot of this rank's tensors, on any devices, as its share of `version`. It
    /// waits for no other rank and no worker.
    ///
    /// The store must have room for two versions. The newest whole one stays there, even if its
    /// trainers end, until a later one replaces it or it is [withdrawn](crate::withdraw).
    pub fn publish<'a>(
        &mut self,
        client: &Client,
        version: u64,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
        options: &PublishOptions,
    ) -> Result<()> {
        let tensors = Vec::from_iter(tensors);
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_ref(), *tensor)).collect();
        let bytes: usize = named.iter().map(|(_, tensor)| tensor.byte_len()).sum();
        let (name, rank, world_size) = (&self.name, options.rank, options.world_size);
        let span = tracing::debug_span!("publish", name, version, rank, world_size, bytes);
        deadline::timed!(span, self.try_publish(client, version, &named, options)).map_err(
            |error| {
                let action =
                    format!("publish rank {}'s share of version {version} of", options.rank);
                super::during(&action, &self.name, &error)
            },
        )
    }

    fn try_publish(
        &mut self,
        client: &Client,
        version: u64,
        named: &[(&str, &Tensor)],
        options: &PublishOptions,
    ) -> Result<()> {
        let &PublishOptions { rank, world_size, .. } = options;
        if rank >= world_size || world_size > MOST_RANKS {
            return Err(invalid(format!(
                "there is no rank {rank} among {world_size}. Ranks count from 0, up to {MOST_RANKS}"
            )));
        }
        let binding = Binding::new(&self.layout, named)?;
        let stored = options.stored(&binding.description, named)?;

        let records = Records::read(client, &self.name, world_size)?;
        self.check_not_replaced(records.of(rank), rank)?;
        let stamp = self.choose_stamp(&records, version, options)?;
        let mut record = Record {
            format: FORMAT,
            publisher: self.id,
            world_size,
            begun: stamp,
            parts: free_old_parts(client, &records, rank)?,
            unfinished: Vec::new(),
        };
        if rank == 0 {
            // If the job has shrunk, nobody else is left to free what its last ranks published.
            let sizes =
                record.world_sizes().chain(records.furthest().map(|other| other.world_size));
            records.erase_from(client, sizes.fold(0, usize::max))?;
        }
        record.write(client, &self.name, rank)?;
        self.recorded_as = Some(rank);

        let base = record.parts.last().map(|listed| &listed.part);
        let deltas = if options.deltas { Deltas::Since(base) } else { Deltas::Off };
        let tensors = binding.sources(named.iter().map(|(_, tensor)| *tensor));
        let Written { part, owners } =
            self.writer.write(client, &binding, &tensors, stored, deltas)?;

        self.check_not_replaced(Record::read(client, &self.name, rank)?.as_ref(), rank)?;
        record.unfinished = part.objects().cloned().collect();
        record.write(client, &self.name, rank)?;
        owners.into_iter().try_for_each(|owner| owner.detach(Duration::MAX).map(drop))?;
        record.unfinished.clear();
        record.parts.push(Listed { stamp, world_size, part });
        record.write(client, &self.name, rank)
    }

    /// A process that was only frozen must not undo the work of the one that took its place.
    fn check_not_replaced(&self, record: Option<&Record>, rank: usize) -> Result<()> {
        if self.recorded_as == Some(rank)
            && record.is_some_and(|record| record.publisher != self.id)
        {
            return Err(ErrorKind::Other.because(
                "another publisher has taken this rank over. Give each trainer its own rank, and \
                 each job its own name for the weights",
            ));
        }
        Ok(())
    }

    fn choose_stamp(
        &self,
        records: &Records,
        version: u64,
        options: &PublishOptions,
    ) -> Result<Stamp> {
        let own = records.of(options.rank);
        let latest = records.furthest().map_or(0, |record| record.begun.attempt);
        let Some(attempt) = options.attempt else {
            let is_latest = |record: &&Record| record.begun.attempt == latest;
            let repeats = own
                .filter(is_latest)
                .is_some_and(|own| own.publisher != self.id || version <= own.begun.version);
            let is_resized =
                records.iter().filter(is_latest).any(|one| one.world_size != options.world_size);
            return Ok(Stamp {
                attempt: latest.saturating_add((repeats || is_resized).into()),
                version,
            });
        };
        let stamp = Stamp { attempt, version };
        let has_passed =
            |own: &&Record| own.begun > stamp || own.parts.iter().any(|one| one.stamp == stamp);
        let Some(ahead) =
            own.filter(has_passed).or(records.furthest().filter(|_| attempt < latest))
        else {
            return Ok(stamp);
        };
        Err(invalid(format!(
            "this is attempt {attempt}, but the store has version {} of attempt {} already. Give \
             a higher version or attempt, or withdraw the weights first",
            ahead.begun.version, ahead.begun.attempt
        )))
    }
}

/// Deletes what no worker will want of this rank's objects, and gives the parts that are left.
fn free_old_parts(client: &Client, records: &Records, rank: usize) -> Result<Vec<Listed>> {
    let Some(own) = records.of(rank) else { return Ok(Vec::new()) };
    let newest = records.whole().next().map(|(stamp, _)| stamp);
    let is_wanted =
        |listed: &Listed| Some(listed.stamp) >= newest && !records.is_passed_over(listed);
    let (wanted, old): (Vec<_>, Vec<_>) = own.parts.iter().cloned().partition(is_wanted);
    let mut objects = old.iter().flat_map(|listed| listed.part.objects()).chain(&own.unfinished);
    objects.try_for_each(|object| client.delete(object))?;
    Ok(wanted)
}
