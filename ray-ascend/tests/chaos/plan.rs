//! The rounds that a seed stands for.

use std::time::Duration;

use fastrand::Rng;

use crate::job::{Route, Setup};
use crate::round::{Fault, Round, SHORT_TIMEOUT, Victim};

/// The [`MAIN_FAULTS`] in the actors by the two transports, and in the store for a send through it.
/// Then one round by each of the other two routes.
pub(crate) const SHORT_RUN: u64 = 3 * 2 * 2 + 3 + 2;

const MAIN_FAULTS: [Fault; 3] = [Fault::Kill, Fault::ShortFreeze, Fault::LongFreeze];

type Kind = (Route, Victim, Fault);

/// Deals kinds of round from a shuffled deck, so that none is left out by chance.
pub(crate) struct Plan {
    random: Rng,
    deck: Vec<Kind>,
    is_long_run: bool,
}

impl Plan {
    pub(crate) fn new(seed: u64) -> Self {
        let mut plan = Self { random: Rng::with_seed(seed), deck: Vec::new(), is_long_run: false };
        for route in [Route::Deltas, Route::Pull] {
            let kind = plan.shuffled(&[route])[0];
            plan.deck.push(kind);
        }
        let main = plan.shuffled(&[Route::Best, Route::Hccl, Route::Store]).into_iter();
        plan.deck.extend(main.filter(|kind| kind.0 != Route::Store || kind.1 == Victim::Store));
        assert_eq!(plan.deck.len() as u64, SHORT_RUN);
        plan
    }

    pub(crate) fn next_round(&mut self) -> Round {
        if self.deck.is_empty() {
            self.is_long_run = true;
            self.deck = self.shuffled(&[
                Route::Best,
                Route::Hccl,
                Route::Store,
                Route::Deltas,
                Route::Pull,
            ]);
        }
        let kind = self.deck.pop().unwrap();
        self.round(kind)
    }

    /// The kind of round that most often leaves the workers half written.
    pub(crate) fn trainers_death(&mut self) -> Round {
        self.round((Route::Best, Victim::Trainer, Fault::Kill))
    }

    fn shuffled(&mut self, routes: &[Route]) -> Vec<Kind> {
        let (mut kinds, rare) = (Vec::new(), self.is_long_run.then_some(Fault::CloseFreeze));
        for &route in routes {
            for victim in [Victim::Worker, Victim::Trainer, Victim::Store] {
                for fault in MAIN_FAULTS.into_iter().chain(rare) {
                    kinds.push((route, victim, fault));
                }
            }
        }
        kinds.retain(|&(route, victim, _)| {
            victim != Victim::Store || !matches!(route, Route::Best | Route::Hccl)
        });
        self.random.shuffle(&mut kinds);
        kinds
    }

    fn round(&mut self, (route, victim, fault): Kind) -> Round {
        // A reader notices a pause of 2 s, a request to the store has 10 s, and a lease 30 s.
        let doublings = match (self.is_long_run, fault) {
            (false, _) => 5,
            (true, Fault::LongFreeze) => 11,
            (true, _) => 7,
        };
        let random = &mut self.random;
        let setup = Setup {
            route,
            trainers: random.usize(1..=2),
            are_workers_sharded: random.u8(..3) > 0,
            on_npu: random.bool(),
        };
        Round {
            fault,
            victim,
            rank: random.usize(..if victim == Victim::Trainer { setup.trainers } else { 2 }),
            percent: random.u32(..100),
            pause: match fault {
                Fault::CloseFreeze => SHORT_TIMEOUT * random.u32(40..160) / 100,
                _ => Duration::from_millis(20 << random.u32(..=doublings)),
            },
            setup,
        }
    }
}
