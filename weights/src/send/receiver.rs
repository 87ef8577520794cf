//! A worker's side of a call.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ascend_tensor::Tensor;
use parking_lot::{Condvar, Mutex};

use super::arrivals::Arrivals;
use super::link::{Address, Link};
use super::message::{Offer, Reply, Request, Ticket};
use super::peers::{CALLS_REMEMBERED, Peers};
use super::plan::{self, Plan};
use super::routes::{Kept, Route, Routes, SMALLEST_BUCKET};
use super::slots::Parcel;
use super::watch::Watch;
use super::{Means, TIME_TO_TELL};
use crate::description::{Binding, hash};
use crate::{Error, ErrorKind, Result, Stats, copy, invalid};

/// A route that fails can take minutes to do so. So it is left alone for this long.
const REST: Duration = Duration::from_secs(600);
/// It takes seconds to learn that the store is full, so buckets shrink in large steps.
const SHRINK_BY: usize = 8;
const BUSY_PERIOD: Duration = Duration::from_secs(1);

/// Listens for trainers, and keeps what makes the next call quick.
#[derive(Debug)]
pub struct Receiver {
    arrivals: Arrivals,
    /// Each after the hash of all that it was made from, with the most recently used last.
    plans: VecDeque<(u64, Plan)>,
    peers: Peers<Peer>,
}

/// One worker's part in a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receiving {
    /// The call, if a driver has named it. Otherwise it is whichever comes.
    pub call: Option<Ticket>,
    /// How many workers the trainers must count.
    pub workers: usize,
    /// Refuses the call if a trainer has a tensor that this worker lacks.
    pub wants_all: bool,
    /// Writes nothing, and only finds out whether the call would be refused.
    pub is_trial: bool,
}

/// What a worker keeps of a trainer.
#[derive(Debug, Default)]
struct Peer {
    routes: Kept,
    /// The routes that have failed, and when.
    resting: Vec<(Route, Instant)>,
    /// Set once the store has had no room for a larger bucket.
    most_bytes: Option<usize>,
}

/// What the lanes of a call share.
struct Call<'a, 't> {
    routes: Routes<'a>,
    watch: &'a Watch,
    written: Mutex<Written<'a, 't>>,
    /// How many lanes are still taking bytes.
    busy: (Mutex<usize>, Condvar),
}

struct Written<'a, 't> {
    tensors: &'a mut [&'t mut Tensor],
    stats: &'a mut Stats,
    has_begun: bool,
}

/// A link, with the count of its requests that await their replies.
struct Lane<'a> {
    link: &'a mut Link,
    watch: &'a Watch,
    unanswered: usize,
}

impl Receiver {
    /// Listens on this address of its host.
    pub fn new(host: &str) -> Result<Self> {
        Ok(Self { arrivals: Arrivals::new(host)?, plans: VecDeque::new(), peers: Peers::default() })
    }

    /// What the trainers need to reach it.
    pub fn address(&self) -> Address {
        self.arrivals.address()
    }

    /// Overwrites the tensors of `binding`, and gives their new version. If it fails, they are as they
    /// were unless `stats.writes` has risen. `meanwhile` runs now and then until the trainers have come.
    pub fn receive(
        &mut self,
        receiving: Receiving,
        means: Means,
        binding: &Binding,
        tensors: &mut [&mut Tensor],
        stats: &mut Stats,
        meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<u64> {
        let (watch, give_up) =
            (Watch::new(means.wait, means.deadline), deadline::after(means.wait));
        let mut trainers = self.arrivals.gather(receiving.call, give_up, &watch, meanwhile)?;
        let (version, count) = (trainers[0].0.version, trainers.len());
        let outcome =
            self.order(receiving, &mut trainers, binding, stats, &watch).and_then(|mut plan| {
                let device = means.device(tensors.iter().map(|tensor| &**tensor));
                let call = Call {
                    routes: Routes::new(means, device, count.max(receiving.workers), watch.silence),
                    watch: &watch,
                    written: Mutex::new(Written { tensors, stats, has_begun: false }),
                    busy: (Mutex::new(count), Condvar::new()),
                };
                let run = |_, ((offer, link), share): (&mut (Offer, Link), &mut plan::Share)| {
                    let parcel = Some(&mut share.parcel)
                        .filter(|one| !one.is_empty() && !receiving.is_trial);
                    watch.vital(call.lane(
                        offer,
                        link,
                        parcel,
                        &mut self.peers.get(offer.sender).lock(),
                    ))
                };
                let outcomes =
                    watch.in_lanes(trainers.iter_mut().zip(&mut plan.1.shares), run, || ());
                self.plans.push_back(plan);
                let failure = outcomes.into_iter().find_map(Result::err);
                failure.map_or(Ok(version), |error| Err(watch.failure().unwrap_or(error)))
            });
        let last = outcome
            .as_ref()
            .map_or_else(|error| Request::Failed(error.into()), |_| Request::Received);
        for (offer, link) in trainers {
            link.say_in_parting(&last);
            self.peers.get(offer.sender).lock().routes.end_call(outcome.is_ok());
        }
        self.peers.end_call();
        self.plans.drain(..self.plans.len().saturating_sub(CALLS_REMEMBERED));
        outcome
    }

    /// Fails the trainers' side of a call that this worker can't make. Unless a driver has named that,
    /// it waits a moment for them, since its process may be about to end.
    pub fn refuse(
        &mut self,
        call: Option<Ticket>,
        error: &Error,
        meanwhile: impl FnMut() -> Result<()>,
    ) {
        let (give_up, watch) = (deadline::after(TIME_TO_TELL), Watch::new(TIME_TO_TELL, None));
        match call.is_none().then(|| self.arrivals.gather(None, give_up, &watch, meanwhile)) {
            Some(Ok(trainers)) => {
                trainers
                    .iter()
                    .for_each(|(_, link)| link.say_in_parting(&Request::Failed(error.into())));
            }
            // The trainers' call has failed by itself.
            Some(Err(other)) if other.kind() != ErrorKind::TimedOut => (),
            _ => self.arrivals.refuse(call, error),
        }
    }

    /// Finds or makes the plan, gives each trainer its order, and checks all that can be checked.
    fn order(
        &mut self,
        Receiving { workers, wants_all, .. }: Receiving,
        trainers: &mut [(Offer, Link)],
        binding: &Binding,
        stats: &mut Stats,
        watch: &Watch,
    ) -> Result<(u64, Plan)> {
        if let Some((offer, _)) = trainers.iter().find(|(offer, _)| offer.workers != workers) {
            return Err(invalid(format!(
                "trainer {} sends to {} workers, but this one counts {workers}. Give all the same",
                offer.rank, offer.workers
            )));
        }
        let forms =
            Vec::from_iter(trainers.iter().map(|(offer, _)| (offer.fingerprint, offer.cast)));
        let key = hash(&(&forms, binding.fingerprint, wants_all));
        let known = self.plans.iter().position(|(known, _)| *known == key);
        let plan = match known.and_then(|place| self.plans.remove(place)) {
            Some((_, plan)) => plan,
            None => {
                let described =
                    ask_all(trainers, &Request::Describe, watch, |reply| match reply {
                        Reply::Description(description) => Some(description),
                        _ => None,
                    })?;
                let mut wanted = described.iter().filter(|_| wants_all);
                wanted.try_for_each(|one| plan::check_wants_all(one, &binding.description))?;
                stats.plans += 1;
                let casts = forms.iter().map(|(_, cast)| *cast);
                Plan::new(&Vec::from_iter(described.into_iter().zip(casts)), binding)?
            }
        };
        for ((offer, link), share) in trainers.iter().zip(&plan.shares) {
            if offer.order != Some(share.hash) {
                link.say(&Request::Order(share.hash, share.order.clone()), None, watch)?;
            }
        }
        if !plan.ties.is_empty() {
            let shares = ask_all(trainers, &Request::CompareTies, watch, |reply| match reply {
                Reply::Differences(own) if own.len() == plan.ties.len() => Some(own),
                _ => None,
            })?;
            for (place, tie) in plan.ties.iter().enumerate() {
                tie.check(shares.iter().map(|own| own[place]).fold(0, u64::wrapping_add))?;
            }
        }
        trainers
            .iter()
            .try_for_each(|(_, link)| link.say(&Request::Accept(watch.silence), None, watch))?;
        Ok((key, plan))
    }
}

/// Gives what `expect` makes of each trainer's reply.
fn ask_all<T>(
    trainers: &mut [(Offer, Link)],
    request: &Request,
    watch: &Watch,
    expect: impl Fn(Reply) -> Option<T>,
) -> Result<Vec<T>> {
    let mut lanes = Vec::from_iter(trainers.iter_mut().map(|(_, link)| Lane::new(link, watch)));
    lanes.iter_mut().try_for_each(|lane| lane.ask(request))?;
    lanes.iter_mut().map(|lane| lane.hear(&expect)).collect()
}

impl Call<'_, '_> {
    fn lane(
        &self,
        offer: &Offer,
        link: &mut Link,
        parcel: Option<&mut Parcel>,
        peer: &mut Peer,
    ) -> Result<()> {
        let mut lane = Lane::new(link, self.watch);
        let taken = parcel.map_or(Ok(()), |parcel| self.take(offer, &mut lane, parcel, peer));
        let outcome = self.watch.vital(taken).and_then(|()| {
            lane.ask(&Request::Confirm)?;
            lane.hear(|reply| matches!(reply, Reply::Confirmed).then_some(()))
        });
        let mut busy = self.busy.0.lock();
        *busy -= 1;
        self.busy.1.notify_all();
        outcome?;
        while *busy > 0 {
            self.watch.check()?;
            if self.busy.1.wait_for(&mut busy, BUSY_PERIOD).timed_out() {
                lane.link.say_in_parting(&Request::Busy);
            }
        }
        Ok(())
    }

    /// Takes the parcel by the best route that works.
    fn take(
        &self,
        offer: &Offer,
        lane: &mut Lane,
        parcel: &mut Parcel,
        peer: &mut Peer,
    ) -> Result<()> {
        let npus = [offer.npu, self.routes.device.map(|device| device.physical_id().0)];
        let mut routes = offer.routes.clone();
        routes.retain(|route| route.can_join(npus, lane.link.is_local));
        peer.resting.retain(|(_, failed)| failed.elapsed() < REST);
        routes.sort_by_key(|route| peer.resting.iter().any(|(resting, _)| resting == route));
        let (mut routes, mut failure) = (VecDeque::from(routes), None::<Error>);
        while let Some(route) = routes.pop_front() {
            let (has_npu_side, mut slot_bytes) = (npus != [None; 2], 0);
            let Err(error) = self.take_by(route, lane, parcel, peer, has_npu_side, &mut slot_bytes)
            else {
                return Ok(());
            };
            lane.drain()?;
            tracing::warn!(%error, ?route, trainer = offer.rank, "a route of the weights has failed");
            if error.kind() == ErrorKind::StoreFull && slot_bytes > SMALLEST_BUCKET {
                peer.most_bytes = Some((slot_bytes / SHRINK_BY).max(SMALLEST_BUCKET));
                routes.push_front(route);
                continue;
            }
            peer.resting.push((route, Instant::now()));
            let before =
                failure.map(|before| format!(" Before that, {before}")).unwrap_or_default();
            let by = format!("the route {route:?} from trainer {}", offer.rank);
            failure = Some(error.reworded(|error| format!("{by} failed: {error}.{before}")));
        }
        Err(failure.unwrap_or_else(|| {
            invalid(format!("trainer {} avoids every route that leads here. Allow one", offer.rank))
        }))
    }

    fn take_by(
        &self,
        route: Route,
        lane: &mut Lane,
        parcel: &mut Parcel,
        peer: &mut Peer,
        has_npu_side: bool,
        slot_bytes: &mut usize,
    ) -> Result<()> {
        let (mut opening, turn) = self.routes.opening(route, &peer.routes, has_npu_side)?;
        let fitted = peer.most_bytes.filter(|_| route == Route::Store);
        opening.most_bytes = opening.most_bytes.min(fitted.unwrap_or(usize::MAX));
        lane.ask(&Request::Open(opening))?;
        let opened = lane.hear(|reply| match reply {
            Reply::Opened(opened) => Some(opened),
            _ => None,
        })?;
        *slot_bytes = opened.slot_bytes;
        let mut inlet = self.routes.inlet(opened, lane.link.file.take(), &mut peer.routes)?;
        drop(turn);
        let slots = parcel.slots(*slot_bytes);
        let mut requests = (0..slots.len()).map(Request::Fill);
        requests.by_ref().take(route.depth()).try_for_each(|request| lane.ask(&request))?;
        for (number, slot) in slots.iter().enumerate() {
            let handle = lane.hear(|reply| match reply {
                Reply::Filled(handle) => Some(handle),
                _ => None,
            })?;
            inlet.take(number, slot.bytes, handle, &|memory| {
                self.watch.check()?;
                let Written { tensors, stats, has_begun } = &mut *self.written.lock();
                stats.writes += u64::from(!std::mem::replace(has_begun, true));
                let copied = copy::copy(&[memory], &mut tensors[slot.tensors.clone()], &slot.jobs);
                stats.bytes_by_device += self.watch.vital(copied)?;
                stats.bytes_read += slot.bytes as u64;
                stats.bytes_by_route.add(route, slot.bytes);
                Ok(())
            })?;
            requests.next().map_or(Ok(()), |request| lane.ask(&request))?;
        }
        Ok(())
    }
}

impl<'a> Lane<'a> {
    fn new(link: &'a mut Link, watch: &'a Watch) -> Self {
        Self { link, watch, unanswered: 0 }
    }

    fn ask(&mut self, request: &Request) -> Result<()> {
        self.unanswered += 1;
        self.watch.vital(self.link.say(request, None, self.watch))
    }

    /// Any error but a broken route's also fails the whole call.
    fn hear<T>(&mut self, expect: impl FnOnce(Reply) -> Option<T>) -> Result<T> {
        self.unanswered -= 1;
        let outcome = match self.link.hear(self.watch) {
            Ok(Reply::Broken(failure)) => return Err(failure.of(&self.link.peer)),
            Ok(Reply::Failed(failure)) => Err(failure.of(&self.link.peer)),
            reply => reply.and_then(|reply| expect(reply).ok_or_else(|| self.link.is_confused())),
        };
        self.watch.vital(outcome)
    }

    /// Passes over the replies that are left from a broken route.
    fn drain(&mut self) -> Result<()> {
        while self.watch.check().map(|()| self.unanswered > 0)? {
            let _ = self.hear(|_| Some(()));
        }
        Ok(())
    }
}
