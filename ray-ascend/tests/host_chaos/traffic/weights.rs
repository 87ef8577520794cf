//! One publish, and one pull.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{array, thread};

use super::{POLL, Place, Traffic};
use crate::agent::{Outcome, Request};
use crate::plan::{RANKS, Role, Site};

impl Traffic<'_> {
    pub(super) fn publish(&self) {
        let version = self.next_number();
        let places = array::from_fn(|rank| (Site::Trainer(rank), Role::Trainer(rank)));
        let outcomes = self.together(places, &Request::Publish { version });
        if outcomes.iter().all(|outcome| matches!(outcome, Some(Outcome::Done))) {
            places.into_iter().for_each(|place| self.reach(place, None, version));
        }
    }

    pub(super) fn pull_as_team(&self) {
        if !self.has_published() {
            return;
        }
        let places = array::from_fn(|rank| (Site::Team(rank), Role::TeamWorker(rank)));
        if let [Some(Outcome::Version(first)), Some(Outcome::Version(second))] =
            self.together(places, &Request::Pull)
        {
            if first != second {
                self.judge.complain("a team took two versions", format!("{first} and {second}"));
            }
            places.into_iter().for_each(|place| self.reach(place, None, first));
        }
    }

    pub(super) fn pull(&self, site: Site) {
        let place = (site, Role::LoneWorker);
        if !self.has_published() {
            return;
        }
        if let Some(Outcome::Version(version)) = self.call(place, &Request::Pull) {
            self.reach(place, None, version);
        }
    }

    /// Until then a pull would wait, and seem delayed.
    fn has_published(&self) -> bool {
        self.reached.lock().unwrap().contains_key(&((Site::Trainer(0), Role::Trainer(0)), None))
    }

    /// Has both ranks make the call. A lost rank's replacement joins it if the other still waits.
    fn together(&self, places: [Place; RANKS], request: &Request) -> [Option<Outcome>; RANKS] {
        let has_ended = AtomicBool::new(false);
        let call = |place| loop {
            match self.call(place, request) {
                None | Some(Outcome::NoReply(_)) => thread::sleep(POLL),
                outcome => {
                    has_ended.store(true, SeqCst);
                    return outcome;
                }
            }
            if has_ended.load(SeqCst) || self.is_over.load(SeqCst) {
                return None;
            }
        };
        thread::scope(|scope| {
            places.map(|place| scope.spawn(move || call(place))).map(|rank| rank.join().unwrap())
        })
    }
}
