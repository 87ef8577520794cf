//! The calls that go on all the time, and whether they get anywhere.

mod objects;
mod weights;

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use self::objects::Offer;
use crate::agent::{Outcome, Request};
use crate::judge::{GIVE_UP, Judge};
use crate::member::Member;
use crate::plan::{Role, Site};

/// Between two calls of a member. Faults should often come during one, even on a small machine.
const PAUSE: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(50);
/// The keys by which ranks meet are small, and stay for minutes.
const NEARLY_EMPTY: u64 = 1 << 20;

type Place = (Site, Role);

pub(crate) struct Traffic<'a> {
    judge: &'a Judge,
    members: Mutex<BTreeMap<Place, Arc<Member>>>,
    /// Numbers both versions and objects, so a higher number means that it was made later.
    counter: AtomicU64,
    /// The highest number that each member has dealt with. A getter has one for each putter.
    reached: Mutex<BTreeMap<(Place, Option<Site>), u64>>,
    /// For the message when there is no progress.
    last_failures: Mutex<BTreeMap<Place, String>>,
    /// Each putter's newest object.
    offers: Mutex<BTreeMap<Site, Arc<Offer>>>,
    is_over: AtomicBool,
}

impl<'a> Traffic<'a> {
    pub(crate) fn new(judge: &'a Judge) -> Self {
        let (members, reached, last_failures, offers, is_over) = Default::default();
        Self { judge, members, counter: 1.into(), reached, last_failures, offers, is_over }
    }

    /// Takes a new host's members in, once they have their store.
    pub(crate) fn enter(&self, site: Site, members: [Member; 2]) {
        for member in members {
            let outcome = member.call(&Request::Connect).outcome;
            assert!(matches!(outcome, Outcome::Done), "{site:?} did not connect: {outcome:?}");
            self.members.lock().unwrap().insert((site, member.role), Arc::new(member));
        }
    }

    pub(crate) fn remove(&self, site: Site) {
        for role in site.roles() {
            let member = self.members.lock().unwrap().remove(&(site, role));
            member.unwrap().dismiss();
        }
    }

    /// Keeps the calls going while `work` runs.
    pub(crate) fn during(&self, work: impl FnOnce()) {
        thread::scope(|scope| {
            scope.spawn(|| self.repeat(|| self.publish()));
            scope.spawn(|| self.repeat(|| self.pull_as_team()));
            for site in Site::AT_FIRST.into_iter().chain([Site::Extra]) {
                for role in site.roles() {
                    match role {
                        Role::LoneWorker => scope.spawn(move || self.repeat(|| self.pull(site))),
                        Role::Putter => scope.spawn(move || self.repeat(|| self.put(site))),
                        Role::Getter => scope.spawn(move || self.repeat(|| self.get(site))),
                        Role::Trainer(_) | Role::TeamWorker(_) => continue,
                    };
                }
            }
            let outcome = panic::catch_unwind(AssertUnwindSafe(work));
            self.is_over.store(true, SeqCst);
            if let Err(cause) = outcome {
                // A call may hang, and its thread must end.
                self.members.lock().unwrap().values().for_each(|member| member.abort());
                panic::resume_unwind(cause);
            }
        });
    }

    /// Waits until all the members of these sites have dealt with a version or with objects that
    /// were made from now on. Gives how long that took.
    pub(crate) fn wait_for_progress(&self, sites: &[Site], when: &str) -> Duration {
        let (start, first) = (Instant::now(), self.counter.load(SeqCst));
        let mut awaited = Vec::new();
        for place @ (site, role) in sites.iter().flat_map(|&at| at.roles().map(|role| (at, role))) {
            match role {
                Role::Getter => awaited.extend(objects::sources(site).map(|at| (place, Some(at)))),
                _ => awaited.push((place, None)),
            }
        }
        loop {
            let reached = self.reached.lock().unwrap().clone();
            awaited.retain(|one| reached.get(one) < Some(&first));
            if awaited.is_empty() {
                return start.elapsed();
            }
            if start.elapsed() > GIVE_UP {
                let failures = self.last_failures.lock().unwrap().clone();
                let describe = |one: &(Place, Option<Site>)| {
                    let (at, failure) = (reached.get(one), failures.get(&one.0));
                    format!("\n  {one:?} is at {at:?}, and last failed with {failure:?}")
                };
                let stuck: String = awaited.iter().map(describe).collect();
                panic!("these did not get to {first} within {GIVE_UP:?} {when}:{stuck}");
            }
            thread::sleep(POLL);
        }
    }

    /// Withdraws the weights and releases the objects, which must leave nothing.
    pub(crate) fn empty_the_stores(&self) {
        self.call((Site::Head, Role::Putter), &Request::Withdraw);
        for site in Site::PUTTERS {
            self.call((site, Role::Putter), &Request::Release { below: u64::MAX });
        }
        let start = Instant::now();
        let mut left = self.members.lock().unwrap().clone();
        left.retain(|(site, role), _| *role == site.roles()[0]);
        loop {
            // A worker reports every two seconds.
            thread::sleep(Duration::from_millis(2500));
            let used = left.iter().map(|((site, _), one)| (site, one.call(&Request::UsedBytes)));
            let mut used: Vec<_> = used.map(|(site, reply)| (site, reply.outcome)).collect();
            used.retain(|(_, used)| !matches!(used, Outcome::UsedBytes(Some(..NEARLY_EMPTY))));
            if used.is_empty() {
                return;
            }
            if start.elapsed() > GIVE_UP {
                return self.judge.complain("the stores did not end empty", format!("{used:?}"));
            }
        }
    }

    fn repeat(&self, step: impl Fn()) {
        while !self.is_over.load(SeqCst) {
            step();
            thread::sleep(PAUSE);
        }
    }

    fn member(&self, place: Place) -> Option<Arc<Member>> {
        self.members.lock().unwrap().get(&place).cloned()
    }

    /// Gives nothing while the place has no host.
    fn call(&self, place: Place, request: &Request) -> Option<Outcome> {
        self.call_unless(place, request, |_| false)
    }

    /// The judge does not see an outcome that `is_expected`.
    fn call_unless(
        &self,
        place: Place,
        request: &Request,
        is_expected: impl Fn(&Outcome) -> bool,
    ) -> Option<Outcome> {
        let member = self.member(place)?;
        let reply = member.call(request);
        if !member.is_aborted() && !is_expected(&reply.outcome) {
            self.judge.call(place.0, &member, request, &reply);
        }
        if let Outcome::Failed { message, .. } | Outcome::NoReply(message) = &reply.outcome {
            self.last_failures.lock().unwrap().insert(place, message.clone());
        }
        Some(reply.outcome)
    }

    fn next_number(&self) -> u64 {
        self.counter.fetch_add(1, SeqCst)
    }

    fn reach(&self, place: Place, source: Option<Site>, number: u64) {
        self.reached.lock().unwrap().insert((place, source), number);
    }
}
