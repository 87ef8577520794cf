//! Calls that no driver arranges. The trainers [meet](crate::meeting) for the call's id, and find the
//! workers in a [`directory`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use ascend_tensor::Tensor;
use parking_lot::Mutex;
use yr_transport::Client;

use super::directory::{self, Directory};
use super::{
    Address, Means, ReceiveOptions, Receiver, Receiving, SendOptions, Sender, Sending, Stop,
    Ticket, Workers,
};
use crate::binder::{Binder, Bound};
use crate::copy::check_cast;
use crate::equality::Samples;
use crate::meeting::seat::Seat;
use crate::meeting::{Advice, Group, MOST_RANKS};
use crate::{Error, ErrorKind, Result, Stats, invalid, prefix};

/// How long the workers that have come wait for one that has not.
const GRACE: Duration = Duration::from_secs(3);

const TRAINERS: Advice = Advice {
    if_missing: "Every trainer must send at the same time, each from its own process or thread",
    if_taken: "Give each trainer its own rank, and each job its own name for the weights. If the \
               other process is done with them, end it, or drop its weights",
};

const WORKERS: Advice = Advice {
    if_taken: "Number all the workers that the trainers send to in one series, across the engines. \
               If the other process is done with the weights, end it, or drop them",
    ..TRAINERS
};

/// What a trainer keeps from one send to the next.
#[derive(Debug, Default)]
pub(crate) struct SendingSide {
    pub(crate) sender: Sender,
    pub(crate) seat: Option<Seat>,
    addresses: Mutex<Vec<Option<Address>>>,
}

/// What a worker keeps from one receive to the next.
#[derive(Debug, Default)]
pub(crate) struct ReceivingSide {
    pub(crate) receiver: Option<Receiver>,
    seat: Option<Seat>,
    /// The key under which trainers have found it.
    known_as: Option<String>,
}

impl SendingSide {
    /// `tensors` is an error if the caller must refuse the call.
    pub(crate) fn send(
        &mut self,
        client: &Client,
        (name, binder): (&str, &Binder),
        version: Option<u64>,
        tensors: Result<&[(&str, &Tensor)]>,
        options: &SendOptions,
    ) -> Result<()> {
        let SendOptions { rank, world_size: size, workers, cast, wait, .. } = *options;
        let group = Group::new(client, prefix(name)? + "-send", (rank, size), wait, &TRAINERS)?;
        let group = Group { job: options.job.as_deref(), version, ..group };
        let prepared = tensors.and_then(|named| {
            if !(1..=MOST_RANKS).contains(&workers) {
                return Err(invalid(format!(
                    "there are {workers} workers. Give 1 to {MOST_RANKS}"
                )));
            }
            cast.map_or(Ok(()), check_cast)?;
            let binding = binder.bind(named)?;
            let tensors = binding.sources(named.iter().map(|(_, tensor)| *tensor));
            Ok((Samples::of_rank(size, &binding.description, &tensors)?, binding, tensors))
        });
        let prepared = prepared.inspect_err(|error| group.refuse(&mut self.seat, error));
        let seat = match &prepared {
            Ok(_) => Ok(self.seat.insert(Seat::take(&group)?).clone()),
            // Without the seat this rank may be of another job, whose workers are not its own.
            Err(error) if size > 1 && self.seat.is_none() => return Err(error.clone()),
            Err(error) => Err(error.clone()),
        };

        let reachable = if workers > MOST_RANKS { 0 } else { workers };
        let directory = Directory::new(client, &group.prefix, reachable, &self.addresses);
        let (mut sent, workers) = (None, Workers::Posted(&directory));
        let met = prepared.and_then(|(samples, binding, tensors)| {
            group.meet(&seat?, |meeting| {
                let call = meeting.round(samples, |all| {
                    Samples::check_agree(all).map(|()| Some(Ticket::default().next()))
                })?;
                let sending = Sending {
                    call,
                    version: version.unwrap_or_default(),
                    rank,
                    trainers: size,
                    workers,
                    cast,
                    avoided: &options.avoided,
                    most_bytes: usize::MAX,
                    grace: GRACE,
                };
                let mut confirmed = Ok(());
                let confirm = || {
                    confirmed = meeting.round((), |_| Ok(Some(())));
                    confirmed.clone()
                };
                sent = Some(Means::of(client, wait, |means| {
                    let means = Means { hccl_device: options.hccl_device, ..means };
                    self.sender.send(sending, means, &binding, &tensors, confirm)
                }));
                confirmed
            })
        });
        match sent {
            Some(Ok(lost)) => met.and(check_none_is_lost(lost)),
            Some(Err(Stop { worker: None, error })) => Err(error),
            Some(Err(Stop { worker: Some(worker), error })) => {
                Err(error.reworded(|error| format!("worker {worker} refused it: {error}")))
            }
            // Rank 0 learns of every failure, and a worker must be told only once.
            None if rank == 0 => {
                met.inspect_err(|error| workers.call_off(Ticket::default().next(), error))
            }
            None => met,
        }
    }
}

fn check_none_is_lost(lost: Vec<(usize, Error)>) -> Result<()> {
    let workers = Vec::from_iter(lost.iter().map(|(worker, _)| *worker));
    let Some((_, first)) = lost.into_iter().next() else { return Ok(()) };
    Err(first.reworded(|first| {
        format!("workers {workers:?} did not get it, and any others did: {first}")
    }))
}

impl ReceivingSide {
    /// `bound` is an error if the caller must refuse the call.
    pub(crate) fn receive(
        &mut self,
        client: &Client,
        name: &str,
        bound: Result<Bound>,
        stats: &mut Stats,
        options: &ReceiveOptions,
    ) -> Result<u64> {
        let (receiver, mut post) = self.listen(client, name, options)?;
        let (binding, mut targets) =
            bound.inspect_err(|error| receiver.refuse(None, error, &mut post))?;
        Means::of(client, options.wait, |means| {
            let means = Means { hccl_device: options.hccl_device, ..means };
            receiver.receive(options.into(), means, &binding, &mut targets.tensors, stats, post)
        })
    }

    /// Takes the worker's rank. It gives the receiver, and what to call while that waits.
    pub(crate) fn listen<'c>(
        &mut self,
        client: &'c Client,
        name: &str,
        &ReceiveOptions { rank, world_size: size, wait, .. }: &ReceiveOptions,
    ) -> Result<(&mut Receiver, impl FnMut() -> Result<()> + use<'c>)> {
        let key = directory::key(&(prefix(name)? + "-send"), rank);
        let group = Group::new(client, prefix(name)? + "-receive", (rank, size), wait, &WORKERS)?;
        self.seat = Some(Seat::take(&group)?);
        let is_new = self.known_as.as_ref() != Some(&key);
        let receiver = match self.receiver.take().filter(|_| !is_new) {
            Some(receiver) => receiver,
            None => Receiver::new(&own_ip(client.worker().address())?.to_string())?,
        };
        let post = directory::poster(client, key.clone(), receiver.address(), is_new);
        self.known_as = Some(key);
        Ok((self.receiver.insert(receiver), post))
    }
}

impl From<&ReceiveOptions> for Receiving {
    fn from(options: &ReceiveOptions) -> Self {
        Self { workers: options.world_size, ..Self::default() }
    }
}

/// The address from which this process reaches its store, and so one that the cluster knows.
fn own_ip(store: SocketAddr) -> Result<IpAddr> {
    let any: IpAddr =
        if store.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // This only chooses a route. No packet is sent.
    let route =
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(store).and(socket.local_addr()));
    route.map(|own| own.ip()).map_err(|error| {
        ErrorKind::Setup
            .because(format!("this host has no route to {store}: {error}. Check its network"))
    })
}
