//! A trainer's side of a call.

use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Tensor};
use parking_lot::Mutex;
use rustix::event::PollFlags;
use uuid::Uuid;

use super::directory::Directory;
use super::gate::{Gate, Stage};
use super::link::{self, Address, Link};
use super::message::{Failure, Hello, Offer, Reply, Request, Ticket};
use super::routes::{Kept, Opening, Route, RouteBytes, Routes, Sides};
use super::slots::{Direction, Parcel};
use super::watch::{TICK, Watch};
use super::{Means, TIME_TO_TELL};
use crate::copy::{self, Job};
use crate::description::Binding;
use crate::equality::digest;
use crate::recent::Recent;
use crate::{Error, ErrorKind, Result};

/// A worker that is gone holds up the others only for this long, in case it has a successor.
const TIME_TO_FIND: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);

/// Sends one process's tensors, and keeps what makes the next call quick.
#[derive(Debug)]
pub struct Sender {
    id: Uuid,
    peers: Recent<Uuid, Peer>,
    /// What it has sent.
    pub bytes: RouteBytes,
}

/// One trainer's part in a call.
#[derive(Clone, Copy, Debug)]
pub struct Sending<'a> {
    /// Which call.
    pub call: Ticket,
    /// What the tensors hold.
    pub version: u64,
    /// This trainer's number.
    pub rank: usize,
    /// How many there are.
    pub trainers: usize,
    /// Who gets the version.
    pub workers: Workers<'a>,
    /// What float32 may be cast to, for a worker that holds that.
    pub cast: Option<DType>,
    /// The routes that are not to be taken.
    pub avoided: &'a [Route],
    /// The most that a worker gets at a time.
    pub most_bytes: usize,
    /// How long the workers that have come wait for the others.
    pub grace: Duration,
}

/// How a trainer finds the workers.
#[derive(Clone, Copy, Debug)]
#[allow(private_interfaces, reason = "only this crate has a directory")]
pub enum Workers<'a> {
    /// Each is at this address, or is lost.
    At(&'a [Address]),
    /// Each posts its address, and may be replaced.
    Posted(&'a Directory<'a>),
}

/// Why a call has failed for every worker.
#[derive(Debug)]
pub struct Stop {
    /// The worker that refused it, if one did.
    pub worker: Option<usize>,
    /// The cause.
    pub error: Error,
}

/// What a trainer keeps of a worker.
#[derive(Debug, Default)]
struct Peer {
    order: Option<u64>,
    parcel: Parcel,
    ties: Vec<[Vec<Job>; 2]>,
    routes: Kept,
}

/// What the lanes of a call share.
struct Call<'a> {
    sending: Sending<'a>,
    binding: &'a Binding,
    tensors: &'a [&'a Tensor],
    offer: Offer,
    peers: &'a Recent<Uuid, Peer>,
    routes: Routes<'a>,
    watch: Watch,
    gate: Gate,
    refusal: OnceLock<(usize, Error)>,
    bytes: Mutex<RouteBytes>,
}

impl Default for Sender {
    fn default() -> Self {
        Self { id: Uuid::new_v4(), peers: Recent::default(), bytes: RouteBytes::default() }
    }
}

impl Sender {
    /// Serves every worker from the tensors of `binding`, and gives those that lack the version, each
    /// with the cause. No worker takes the version before `confirm`, which runs meanwhile, has succeeded.
    pub fn send(
        &mut self,
        sending: Sending,
        means: Means,
        binding: &Binding,
        tensors: &[&Tensor],
        confirm: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<(usize, Error)>, Stop> {
        let Sending { version, rank, trainers, cast, .. } = sending;
        let (workers, watch) = (sending.workers.len(), Watch::of(means));
        let device = means.device(tensors.iter().copied());
        let routes =
            Routes::new(means, device, Sides { own: trainers, other: workers }, watch.silence);
        let offer = Offer {
            sender: self.id,
            version,
            rank,
            trainers,
            workers,
            fingerprint: binding.fingerprint,
            cast,
            npu: device.map(|device| device.physical_id().0),
            routes: routes.offered(sending.avoided),
            order: None,
        };
        let (gate, peers) = (Gate::new(workers, sending.grace), &self.peers);
        let (refusal, bytes) = Default::default();
        let call =
            Call { sending, binding, tensors, offer, peers, routes, watch, gate, refusal, bytes };
        let confirm = || call.gate.confirm(call.watch.vital(confirm()).is_ok());
        let outcomes = call.watch.in_lanes(0..workers, |_, worker| call.lane(worker), confirm);
        let lost = outcomes.into_iter().enumerate();
        let lost = Vec::from_iter(lost.filter_map(|(worker, one)| Some((worker, one.err()?))));
        let Call { refusal, watch, bytes, .. } = call;
        self.bytes += bytes.into_inner();
        self.peers.end_call();
        match (refusal.into_inner(), watch.failure()) {
            (Some((worker, error)), _) => Err(Stop { worker: Some(worker), error }),
            (None, Some(error)) if !lost.is_empty() => Err(Stop { worker: None, error }),
            (None, _) => Ok(lost),
        }
    }
}

impl Workers<'_> {
    /// Fails the workers' side of a call that will not be made, if they make theirs in a moment.
    pub fn call_off(self, call: Ticket, error: &Error) {
        let watch = Watch::for_telling();
        let hello =
            |address: &Address| Hello { token: address.token, call, offer: Err(error.into()) };
        let tell = |_, worker| self.reach(worker, hello, &watch, || ()).map(drop);
        watch.in_lanes(0..self.len(), tell, || ());
    }

    fn len(self) -> usize {
        match self {
            Self::At(addresses) => addresses.len(),
            Self::Posted(directory) => directory.workers,
        }
    }

    /// Says hello until the worker answers. `is_gone` is told while nobody listens at its address.
    fn reach(
        self,
        worker: usize,
        hello: impl Fn(&Address) -> Hello,
        watch: &Watch,
        is_gone: impl Fn(),
    ) -> Result<(Address, Link, Request)> {
        let (began, mut calling) = (Instant::now(), None::<(Address, Link)>);
        let call = |address: Address| {
            let mut link = Link::connect(&address).map_err(|error| {
                let advice = "Check that it runs, and that this host can reach that port";
                let problem = format!("worker {worker} can't be reached at {}", address.tcp);
                ErrorKind::WorkerUnavailable.because(format!("{problem}: {error}. {advice}"))
            })?;
            link.peer = format!("worker {worker} on {}", address.tcp.ip());
            link.say(&hello(&address), None, watch).map(|()| (address, link))
        };
        loop {
            let pause = (began.elapsed() / 4).clamp(SHORTEST_PAUSE, TICK);
            let address = match self {
                Self::At(addresses) => Some(addresses[worker]),
                Self::Posted(directory) => directory.find(worker, began.elapsed() >= TICK),
            };
            let mut listen = || -> Result<_> {
                let Some(address) = address else { return Ok(None) };
                let known = calling.take().filter(|(called, _)| *called == address);
                let (address, mut link) = known.map_or_else(|| call(address), Ok)?;
                link::wait_for([link.as_fd()], PollFlags::IN, pause);
                if let Some(request) = link.try_hear(usize::MAX)? {
                    return Ok(Some((address, link, request)));
                }
                calling = Some((address, link));
                Ok(None)
            };
            let trouble = match listen() {
                Ok(Some(answered)) => return Ok(answered),
                Err(error) if matches!(self, Self::At(_)) => return Err(error),
                outcome => outcome.err(),
            };
            if trouble.is_some() && began.elapsed() >= TIME_TO_FIND {
                is_gone();
            }
            if let Err(error) = watch.check() {
                // Without this, a worker that comes a moment later would wait out its timeout.
                if let Some((_, link)) = &calling {
                    link.say_in_parting(&Reply::Failed((&error).into()));
                    link::wait_for([link.as_fd()], PollFlags::IN, TIME_TO_TELL);
                }
                return Err(error);
            } else if Instant::now() >= watch.give_up {
                return Err(trouble.unwrap_or_else(|| {
                    let advice = "Every worker must receive at the same time, under the same name";
                    ErrorKind::TimedOut
                        .because(format!("worker {worker} did not come in time. {advice}"))
                }));
            } else if calling.is_none() {
                thread::sleep(pause);
            }
        }
    }
}

impl Call<'_> {
    fn lane(&self, worker: usize) -> Result<()> {
        let hello = |address: &Address| {
            let offer =
                Offer { order: self.peers.get(address.id).lock().order, ..self.offer.clone() };
            Hello { token: address.token, call: self.sending.call, offer: Ok(offer) }
        };
        let settle = || self.gate.note(worker, Stage::Settled);
        let reached = self.sending.workers.reach(worker, hello, &self.watch, settle);
        let (address, mut link, first) = reached.inspect_err(|_| settle())?;
        self.gate.note(worker, Stage::Planning);
        let peer = self.peers.get(address.id);
        let mut peer = peer.lock();
        let outcome = self.serve(worker, &mut link, &mut peer, first);
        settle();
        if let Err(error) = &outcome {
            link.say_in_parting(&Reply::Failed(error.into()));
        }
        peer.routes.end_call(outcome.is_ok());
        outcome
    }

    fn serve(&self, worker: usize, link: &mut Link, peer: &mut Peer, first: Request) -> Result<()> {
        let mut next = Some(first);
        loop {
            let reply = match next.take().map_or_else(|| link.hear(&self.watch), Ok)? {
                Request::Describe => Reply::Description(self.binding.description.clone()),
                Request::Order(hash, order) => {
                    peer.parcel = Parcel::new(order.wishes, Direction::IntoSlots);
                    (peer.order, peer.ties) = (Some(hash), order.ties);
                    continue;
                }
                Request::CompareTies => {
                    let side = |jobs| digest(self.tensors, jobs);
                    let differences =
                        peer.ties.iter().map(|[a, b]| Ok(side(a)?.wrapping_sub(side(b)?)));
                    Reply::Differences(differences.collect::<Result<_>>()?)
                }
                Request::Accept(silence) => {
                    self.gate.pass(worker, silence.min(self.watch.silence), &self.watch)?;
                    continue;
                }
                Request::Open(opening) => {
                    next = Some(self.pour(link, peer, opening)?);
                    continue;
                }
                Request::Fill(_) => return Err(link.is_confused()),
                Request::Confirm => {
                    self.gate.wait_until_confirmed(&self.watch).map(|()| Reply::Confirmed)?
                }
                Request::Busy => continue,
                Request::Received => return Ok(()),
                Request::Failed(failure) => return Err(self.heed(worker, link, failure)),
            };
            link.say(&reply, None, &self.watch)?;
        }
    }

    /// Opens a route and fills its slots. It gives the first request that is for something else.
    fn pour(&self, link: &mut Link, peer: &mut Peer, mut opening: Opening) -> Result<Request> {
        opening.most_bytes = opening.most_bytes.min(self.sending.most_bytes);
        let (route, order) = (opening.route, peer.order.ok_or_else(|| link.is_confused())?);
        let copy = if route == Route::Ring { copy::copy_into_cache } else { copy::copy };
        let is_wanted = || !link.has_ended() && self.watch.check().is_ok();
        let mut open = match self.routes.outlet(opening, &mut peer.routes, order, is_wanted) {
            Ok((opened, mut outlet)) => {
                let slots = peer.parcel.slots(opened.slot_bytes);
                link.say(&Reply::Opened(opened), outlet.file(), &self.watch)?;
                outlet.after_answer().map(|()| (outlet, slots))
            }
            Err(error) => {
                link.say(&Reply::Broken((&error).into()), None, &self.watch)?;
                Err(error)
            }
        };
        loop {
            let number = match link.hear(&self.watch)? {
                Request::Fill(number) => number,
                other => return Ok(other),
            };
            self.watch.check()?;
            let filled = open.and_then(|(mut outlet, slots)| {
                let slot = slots.get(number).ok_or_else(|| link.is_confused())?;
                let tensors = self.tensors.get(slot.tensors.clone()).unwrap_or_default();
                let pack = |memory: &mut Tensor| copy(tensors, &mut [memory], &slot.jobs).map(drop);
                let handle = outlet.fill(number, slot.bytes, &pack)?;
                self.bytes.lock().add(route, slot.bytes);
                Ok((outlet, slots, handle))
            });
            let reply = match &filled {
                Ok((.., handle)) => Reply::Filled(handle.clone()),
                Err(error) => Reply::Broken(error.into()),
            };
            link.say(&reply, None, &self.watch)?;
            open = filled
                .and_then(|(mut outlet, slots, _)| outlet.after_answer().map(|()| (outlet, slots)));
        }
    }

    /// A worker's refusal fails the whole call, unless others have begun to write.
    fn heed(&self, worker: usize, link: &Link, failure: Failure) -> Error {
        let error = failure.clone().of(&link.peer);
        if error.kind() == ErrorKind::InvalidInput
            && !self.gate.is_open()
            && self.watch.fail(&error)
        {
            self.refusal.get_or_init(|| (worker, failure.into()));
        }
        error
    }
}
