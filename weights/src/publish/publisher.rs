//! A trainer's side, and the steps that do not depend on how the ranks agree.

use std::sync::Arc;
use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use reshard::Layout;
use uuid::Uuid;
use yr_transport::{Client, Owner};

use super::PublishOptions;
use super::record::{Listed, Record, Stamp};
use super::room::{self, Need};
use crate::binder::Binder;
use crate::description::Binding;
use crate::equality::Samples;
use crate::hosts::Hosts;
use crate::json::FORMAT;
use crate::meeting::seat::Seat;
use crate::meeting::{Advice, Group};
use crate::part::{Deltas, Mailbox, Writer, Written};
use crate::send::SendingSide;
use crate::{Error, ErrorKind, Result, RouteBytes, SendOptions, if_full, invalid, prefix};

const ADVICE: Advice = Advice {
    if_missing: "Every rank must publish the version at the same time, each from its own process or \
                 thread. To publish in turn, with no rank waiting, give them all one `attempt`",
    if_taken: "Give each trainer its own rank, and each job its own name for the weights. If the \
               other process is done with them, end it, or drop its weights",
};

/// One trainer's side of some weights. Keep it from one version to the next: no other process can
/// publish as its rank while it lives.
///
/// ```
/// use ascend_tensor::{DType, Tensor};
/// use ray_ascend_weights::{Layout, PublishOptions, Publisher};
///
/// let store = yr_transport::Worker::start()?;
/// let client = store.connect()?;
///
/// // Rank 0 of 1. With more ranks, each makes these calls for its own rows, at the same time.
/// let mut publisher = Publisher::new("policy", Layout::fsdp2([("w", [2, 2])], 0, 1)?);
/// let options = PublishOptions::new(0, 1).cast(DType::BF16);
/// for step in 1..=3 {
///     let rows = Tensor::from_slice(&[step as f32; 4], &[2, 2])?;
///     publisher.publish(&client, step, [("w", &rows)], &options)?;
/// }
/// ray_ascend_weights::withdraw(&client, "policy")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Publisher {
    name: String,
    binder: Binder,
    /// Tells this publisher's record from that of an earlier or later one of its rank.
    pub(super) id: Uuid,
    /// The rank whose record it has written.
    recorded_as: Option<usize>,
    pub(super) seat: Option<Seat>,
    /// Where the trainers were at the last publish.
    pub(super) hosts: Hosts,
    writer: Writer,
    sending: SendingSide,
}

/// A rank's tensors, checked and ready to be stored.
pub(super) struct Share<'a> {
    binding: Arc<Binding>,
    /// In the description's order, as is `stored`.
    tensors: Vec<&'a Tensor>,
    stored: Vec<DType>,
    deltas: bool,
    pub(super) keep: Option<usize>,
    pub(super) samples: Samples,
}

impl Publisher {
    /// For the weights that workers know by `name`. A tensor that `layout` lacks is the whole of
    /// the checkpoint's tensor of its own name.
    pub fn new(name: impl Into<String>, layout: Layout) -> Self {
        let (recorded_as, seat, hosts, writer, sending) = Default::default();
        let (name, id) = (name.into(), Uuid::new_v4());
        Self { name, binder: Binder::new(layout), id, recorded_as, seat, hosts, writer, sending }
    }

    /// For when the tensors have been sharded anew.
    pub fn set_layout(&mut self, layout: Layout) {
        self.binder = Binder::new(layout);
    }

    /// Stores a snapshot of this rank's tensors, on any devices, as its share of `version`.
    ///
    /// Every rank makes this call at the same time, and it returns once the version is whole. If it
    /// fails in one rank, it fails in all. With an [attempt](PublishOptions::attempt), no rank waits.
    /// Nobody ever waits for a worker.
    ///
    /// The store must have room for two versions, or one more than are [kept](PublishOptions::keep). The newest whole one stays there, even if its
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
        let _wait = deadline::waits::begin(format!("a publish of the weights {name:?}")).logged();
        let published = deadline::timed!(span, self.try_publish(client, version, &named, options));
        published.map_err(|error| {
            let action = format!("publish rank {rank}'s share of version {version} of");
            super::during(&action, &self.name, self.hosts.explain("the trainer", error))
        })
    }

    /// Stands in for a [`publish`](Self::publish) that this rank can't make, so that the other ranks'
    /// calls fail at once with this `reason`, instead of waiting. Without a `version`, it concerns
    /// whichever they publish next.
    pub fn refuse(
        &mut self,
        client: &Client,
        version: Option<u64>,
        reason: &str,
        options: &PublishOptions,
    ) {
        if let Ok(group) = self.group(client, version, options) {
            self.tell(&group, options, &invalid(reason));
        }
    }

    /// Sends this rank's tensors, on any devices, straight to the workers as its share of `version`.
    ///
    /// Every trainer makes this call while every worker [receives](crate::Puller::receive). Nothing
    /// is kept afterwards. If a trainer or a worker refuses the call, it fails in all of them before
    /// anything is written. A worker that is lost or never comes is named in the error, and the others
    /// still get the version.
    pub fn send<'a>(
        &mut self,
        client: &Client,
        version: u64,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
        options: &SendOptions,
    ) -> Result<()> {
        let tensors = Vec::from_iter(tensors);
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_ref(), *tensor)).collect();
        let Self { name, binder, sending, .. } = self;
        let (rank, workers) = (options.rank, options.workers);
        let span = tracing::debug_span!("send", name, version, rank, workers);
        let _wait = deadline::waits::begin(format!("a send of the weights {name:?}")).logged();
        let sent = deadline::timed!(
            span,
            sending.send(client, (name, binder), Some(version), Ok(&named), options)
        );
        sent.map_err(|error| {
            super::during(&format!("send rank {rank}'s share of version {version} of"), name, error)
        })
    }

    /// Like [`refuse`](Self::refuse), for a [`send`](Self::send). It fails the workers' calls too.
    pub fn refuse_send(
        &mut self,
        client: &Client,
        version: Option<u64>,
        reason: &str,
        options: &SendOptions,
    ) {
        let Self { name, binder, sending, .. } = self;
        // The error is the reason.
        let _ = sending.send(client, (name, binder), version, Err(invalid(reason)), options);
    }

    /// What its sends have moved so far.
    pub fn bytes_sent(&self) -> RouteBytes {
        self.sending.sender.bytes
    }

    fn try_publish(
        &mut self,
        client: &Client,
        version: u64,
        named: &[(&str, &Tensor)],
        options: &PublishOptions,
    ) -> Result<()> {
        let group = self.group(client, Some(version), options)?;
        let share = Share::new(&self.binder, named, options)
            .inspect_err(|error| self.tell(&group, options, error))?;
        match options.attempt {
            None => self.publish_together(&group, version, share),
            Some(attempt) => {
                self.publish_vouched(&group, Stamp { attempt, version, call: None }, share)
            }
        }
    }

    fn group<'a>(
        &self,
        client: &'a Client,
        version: Option<u64>,
        options: &'a PublishOptions,
    ) -> Result<Group<'a>> {
        let PublishOptions { rank, world_size, wait, .. } = *options;
        let group = Group::new(client, prefix(&self.name)?, (rank, world_size), wait, &ADVICE)?;
        Ok(Group { job: options.job.as_deref(), version, ..group })
    }

    /// Passes a refusal on to the ranks that would wait for this one.
    fn tell(&mut self, group: &Group, options: &PublishOptions, error: &Error) {
        if options.attempt.is_none() {
            group.refuse(&mut self.seat, error);
        }
    }

    /// Puts the name in the store's list, unless this publisher's `record` shows that it has.
    pub(super) fn list_name(&self, client: &Client, record: Option<&Record>) {
        if record.is_none_or(|record| record.publisher != self.id) {
            super::register::add(client, &self.name);
        }
    }

    /// A process that was only frozen must not undo the work of the one that took its place.
    pub(super) fn check_not_replaced(&self, record: Option<&Record>, rank: usize) -> Result<()> {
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

    /// The rank's record for a publish under `begun`, with the objects of its `last` one.
    pub(super) fn new_record(&self, group: &Group, begun: Stamp, last: Option<&Record>) -> Record {
        let (parts, unfinished) =
            last.map(|last| (last.parts.clone(), last.unfinished.clone())).unwrap_or_default();
        Record {
            format: FORMAT,
            publisher: self.id,
            world_size: group.size,
            begun,
            parts,
            unfinished,
        }
    }

    pub(super) fn write_record(&mut self, group: &Group, record: &Record) -> Result<()> {
        record.write(group.client, &group.prefix, group.rank)?;
        self.recorded_as = Some(group.rank);
        Ok(())
    }

    /// Writes the part that `record` has begun. Record it, and then [`make_lasting`] its owners.
    pub(super) fn write_part(
        &mut self,
        group: &Group,
        record: &Record,
        share: Share,
    ) -> Result<(Listed, Vec<Owner>)> {
        let base = record.parts.last().map(|listed| &listed.part);
        let deltas = if share.deltas { Deltas::Since(base) } else { Deltas::Off };
        self.writer.listen(group.client, Mailbox { prefix: &group.prefix, rank: group.rank });
        let versions = room::versions(share.keep);
        let Written { part, owners } = self
            .writer
            .write(group.client, &share.binding, &share.tensors, share.stored, deltas)
            .map_err(|error| {
                if_full(error, &format!("{versions} versions of the shares of all its ranks"))
            })?;
        let (stamp, world_size, job) = (record.begun, group.size, group.job.map(str::to_owned));
        let samples = Some(share.samples);
        Ok((Listed { stamp, world_size, part, samples, job, is_in_doubt: false }, owners))
    }

    pub(super) fn check_still_ours(&self, group: &Group) -> Result<()> {
        let stored = Record::read(group.client, &group.prefix, group.rank)?;
        self.check_not_replaced(stored.as_ref(), group.rank)
    }
}

pub(super) fn make_lasting(owners: Vec<Owner>) -> Result<()> {
    owners.into_iter().try_for_each(|owner| owner.detach(Duration::MAX).map(drop))
}

impl<'a> Share<'a> {
    fn new(
        binder: &Binder,
        named: &[(&str, &'a Tensor)],
        options: &PublishOptions,
    ) -> Result<Self> {
        let binding = binder.bind(named)?;
        let stored = options.stored(&binding, named)?;
        let tensors = binding.sources(named.iter().map(|(_, tensor)| *tensor));
        let samples = Samples::of_rank(options.world_size, &binding.description, &tensors)?;
        Ok(Self { binding, tensors, stored, deltas: options.deltas, keep: options.keep, samples })
    }

    /// The room that it will take in this client's store.
    pub(super) fn need(&self, client: &Client) -> Need {
        let described = self.binding.description.tensors.iter().zip(&self.stored);
        let bytes = described.map(|(tensor, dtype)| {
            // Tied pieces are stored once, and padding not at all.
            let in_pieces =
                tensor.pieces().iter().map(|piece| piece.extent().iter().product::<usize>());
            in_pieces.sum::<usize>().min(tensor.shape().iter().product()) * dtype.size()
        });
        let (worker, bytes) = (client.worker(), bytes.sum::<usize>() as u64);
        Need { worker: worker.address(), capacity: worker.capacity_bytes(), bytes }
    }
}
