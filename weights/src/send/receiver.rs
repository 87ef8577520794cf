//! A worker's side of a call.

use ascend_tensor::{DType, Tensor};
use uuid::Uuid;

use super::arrivals::Arrivals;
use super::lanes::{Call, Peer};
use super::link::{Address, Link};
use super::message::{Offer, Request, Ticket};
use super::plan::{self, Plan};
use super::routes::{Routes, Sides};
use super::watch::Watch;
use super::{Means, Visit};
use crate::description::{Binding, hash};
use crate::recent::Recent;
use crate::{Error, ErrorKind, Result, Stats, invalid};

/// Listens for trainers, and keeps what makes the next call quick.
#[derive(Debug)]
pub struct Receiver {
    arrivals: Arrivals,
    /// Each by the hash of all that it was made from.
    plans: Recent<u64, Option<Plan>>,
    peers: Recent<Uuid, Peer>,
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

/// Some tensors that a worker fills in a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portion<'a> {
    pub(crate) binding: &'a Binding,
    /// What float32 may be cast to, in place of what the trainers allow.
    pub(crate) cast: Option<DType>,
}

impl Receiver {
    /// Listens on this address of its host.
    pub fn new(host: &str) -> Result<Self> {
        let (plans, peers) = Default::default();
        Ok(Self { arrivals: Arrivals::new(host)?, plans, peers })
    }

    /// What the trainers need to reach it.
    pub fn address(&self) -> Address {
        self.arrivals.address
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
        let mut visit = self.meet(receiving, means, meanwhile)?;
        let portion = Portion { binding, cast: None };
        let outcome =
            self.take(&mut visit, means, portion, tensors, stats).map(|()| visit.version());
        self.end(visit, outcome.as_ref().err());
        outcome
    }

    /// Waits for the trainers. The visit is for any number of takes, and then for [`Self::end`].
    pub(crate) fn meet(
        &mut self,
        receiving: Receiving,
        means: Means,
        meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Visit> {
        self.arrivals.gather(receiving, &Watch::of(means), meanwhile)
    }

    /// Fails if a take would be refused. The other workers stay at the gate meanwhile.
    pub(crate) fn check(
        &self,
        visit: &mut Visit,
        means: Means,
        portion: Portion,
        stats: &mut Stats,
    ) -> Result<()> {
        self.with_plan(visit, means, portion, stats, |visit, plan, _, watch| {
            if plan.ties.is_empty() { Ok(()) } else { visit.order(plan, watch) }
        })
    }

    pub(crate) fn take(
        &self,
        visit: &mut Visit,
        means: Means,
        portion: Portion,
        tensors: &mut [&mut Tensor],
        stats: &mut Stats,
    ) -> Result<()> {
        self.with_plan(visit, means, portion, stats, |visit, plan, stats, watch| {
            visit.order(plan, watch)?;
            let Visit { receiving, trainers, .. } = visit;
            let accept = Request::Accept(watch.silence);
            trainers.iter().try_for_each(|(_, link)| link.say(&accept, None, watch))?;

            let device = means.device(tensors.iter().map(|tensor| &**tensor));
            let sides = Sides { own: receiving.workers, other: trainers.len() };
            let routes = Routes::new(means, device, sides, watch.silence);
            let call = Call::new(routes, watch, trainers.len(), tensors, stats);
            let run = |_, ((offer, link), share): (&mut (Offer, Link), &mut plan::Share)| {
                let parcel =
                    Some(&mut share.parcel).filter(|one| !one.is_empty() && !receiving.is_trial);
                let peer = self.peers.get(offer.sender);
                watch.vital(call.lane(offer, link, parcel, &mut peer.lock()))
            };
            let outcomes = watch.in_lanes(trainers.iter_mut().zip(&mut plan.shares), run, || ());
            let failure = outcomes.into_iter().find_map(Result::err);
            failure.map_or(Ok(()), |error| Err(watch.failure().unwrap_or(error)))
        })
    }

    /// Tells the trainers that this worker has the version, or why not.
    pub(crate) fn end(&mut self, visit: Visit, failure: Option<&Error>) {
        let last = failure.map_or(Request::Received, |error| Request::Failed(error.into()));
        for (offer, link) in visit.trainers {
            link.say_in_parting(&last);
            self.peers.get(offer.sender).lock().routes.end_call(failure.is_none());
        }
        self.peers.end_call();
        self.plans.end_call();
    }

    /// Fails the trainers' side of a call that this worker can't make. Unless a driver has named that,
    /// it waits a moment for them, since its process may be about to end.
    pub fn refuse(
        &mut self,
        call: Option<Ticket>,
        error: &Error,
        meanwhile: impl FnMut() -> Result<()>,
    ) {
        let gather =
            || self.arrivals.gather(Receiving::default(), &Watch::for_telling(), meanwhile);
        match call.is_none().then(gather) {
            Some(Ok(visit)) => {
                let refusal = Request::Failed(error.into());
                visit.trainers.iter().for_each(|(_, link)| link.say_in_parting(&refusal));
            }
            // The trainers' call has failed by itself.
            Some(Err(other)) if other.kind() != ErrorKind::TimedOut => (),
            _ => self.arrivals.refuse(call, error),
        }
    }

    /// Finds or makes the portion's plan, for `work`.
    fn with_plan(
        &self,
        visit: &mut Visit,
        means: Means,
        Portion { binding, cast }: Portion,
        stats: &mut Stats,
        work: impl FnOnce(&mut Visit, &mut Plan, &mut Stats, &Watch) -> Result<()>,
    ) -> Result<()> {
        let Receiving { workers, wants_all, .. } = visit.receiving;
        let offers = || visit.trainers.iter().map(|(offer, _)| offer);
        if let Some(offer) = offers().find(|offer| offer.workers != workers) {
            return Err(invalid(format!(
                "trainer {} sends to {} workers, but this one counts {workers}. Give all the same",
                offer.rank, offer.workers
            )));
        }
        let casts = Vec::from_iter(offers().map(|offer| cast.or(offer.cast)));
        let kept =
            self.plans.get(hash(&(visit.fingerprint(), &casts, binding.fingerprint, wants_all)));
        let mut kept = kept.lock();
        let plan = match &mut *kept {
            Some(plan) => plan,
            none => {
                let described = visit.descriptions(means)?;
                let trainers = Vec::from_iter(described.iter().zip(casts));
                stats.plans += 1;
                none.insert(Plan::new(&trainers, binding, wants_all)?)
            }
        };
        work(visit, plan, stats, &Watch::of(means))
    }
}
