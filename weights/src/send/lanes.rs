//! How a worker takes the bytes that it has ordered, on a thread for each trainer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ascend_tensor::Tensor;
use parking_lot::{Condvar, Mutex};

use super::link::Link;
use super::message::{Offer, Reply, Request};
use super::routes::{Kept, Route, Routes, SMALLEST_BUCKET};
use super::slots::Parcel;
use super::watch::Watch;
use crate::{Error, ErrorKind, Result, Stats, copy, invalid};

/// A route that fails can take minutes to do so. So it is left alone for this long.
const REST: Duration = Duration::from_secs(600);
/// It takes seconds to learn that the store is full, so buckets shrink in large steps.
const SHRINK_BY: usize = 8;
const BUSY_PERIOD: Duration = Duration::from_secs(1);

/// What a worker keeps of a trainer.
#[derive(Debug, Default)]
pub(super) struct Peer {
    pub(super) routes: Kept,
    /// The routes that have failed, and when.
    resting: Vec<(Route, Instant)>,
    /// Set once the store has had no room for a larger bucket.
    most_bytes: Option<usize>,
}

/// What the lanes of a call share.
pub(super) struct Call<'a, 't> {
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

/// Gives what `expect` makes of each trainer's reply.
pub(super) fn ask_all<T>(
    trainers: &mut [(Offer, Link)],
    request: &Request,
    watch: &Watch,
    expect: impl Fn(Reply) -> Option<T>,
) -> Result<Vec<T>> {
    let mut lanes = Vec::from_iter(trainers.iter_mut().map(|(_, link)| Lane::new(link, watch)));
    lanes.iter_mut().try_for_each(|lane| lane.ask(request))?;
    lanes.iter_mut().map(|lane| lane.hear(&expect)).collect()
}

impl<'a, 't> Call<'a, 't> {
    pub(super) fn new(
        routes: Routes<'a>,
        watch: &'a Watch,
        lanes: usize,
        tensors: &'a mut [&'t mut Tensor],
        stats: &'a mut Stats,
    ) -> Self {
        let written = Mutex::new(Written { tensors, stats, has_begun: false });
        Self { routes, watch, written, busy: (Mutex::new(lanes), Condvar::new()) }
    }

    pub(super) fn lane(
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
            tracing::debug!(%error, ?route, trainer = offer.rank, "a route of the weights has failed");
            if error.kind() == ErrorKind::StoreFull && slot_bytes > SMALLEST_BUCKET {
                peer.most_bytes = Some((slot_bytes / SHRINK_BY).max(SMALLEST_BUCKET));
                routes.push_front(route);
                continue;
            }
            peer.resting.push((route, Instant::now()));
            if let Some(next) = routes.front() {
                let subject = format!("weights take the route {next}, since {route} has failed");
                deadline::log::warn_once(&subject, format!("from trainer {}, {error}", offer.rank));
            }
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
