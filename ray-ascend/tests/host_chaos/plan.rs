//! What runs where, and the episodes that a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::cluster::Mode;
use crate::episode::{Episode, Fault};

/// Both of the trainers and of the team.
pub(crate) const RANKS: usize = 2;

/// A host's place in the job, which its replacement takes over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Site {
    /// Has the metastore or etcd, and Ray's head.
    Head,
    Trainer(usize),
    Team(usize),
    Lone,
    /// Another lone worker, which is added later.
    Extra,
}

/// What one process does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Role {
    Trainer(usize),
    TeamWorker(usize),
    LoneWorker,
    Putter,
    Getter,
}

impl Site {
    pub(crate) const AT_FIRST: [Self; 6] =
        [Self::Head, Self::Trainer(0), Self::Trainer(1), Self::Team(0), Self::Team(1), Self::Lone];
    pub(crate) const PUTTERS: [Self; 3] = [Self::Head, Self::Trainer(0), Self::Trainer(1)];

    pub(crate) fn roles(self) -> [Role; 2] {
        match self {
            Self::Head => [Role::Putter, Role::Getter],
            Self::Trainer(rank) => [Role::Trainer(rank), Role::Putter],
            Self::Team(rank) => [Role::TeamWorker(rank), Role::Getter],
            Self::Lone | Self::Extra => [Role::LoneWorker, Role::Getter],
        }
    }

    pub(crate) fn only_reads(self) -> bool {
        matches!(self, Self::Team(_) | Self::Lone | Self::Extra)
    }
}

/// Deals faults and victims from shuffled decks, so that none is left out by chance.
pub(crate) struct Plan {
    random: Rng,
    mode: Mode,
    kinds: Vec<Fault>,
    faults: Vec<Fault>,
    victims: Vec<Site>,
}

impl Plan {
    pub(crate) fn new(seed: u64, mode: Mode, kinds: Vec<Fault>) -> Self {
        // The modes differ, so that short runs cover more between them.
        let random = Rng::with_seed(seed.wrapping_mul(3).wrapping_add(mode as u64));
        Self { random, mode, kinds, faults: Vec::new(), victims: Vec::new() }
    }

    fn victim(&mut self, fault: Fault) -> Site {
        let spares_head = match fault {
            Fault::Add => return Site::Extra,
            Fault::RestartHead => return Site::Head,
            Fault::Kill | Fault::Leave => true,
            // Ray's driver is there, and makes every call.
            Fault::Freeze | Fault::Cut => self.mode == Mode::Ray,
            Fault::Slow => false,
        };
        loop {
            let site = deal(&mut self.random, &mut self.victims, &Site::AT_FIRST);
            if site != Site::Head || !spares_head {
                return site;
            }
        }
    }
}

impl Iterator for Plan {
    type Item = Episode;

    fn next(&mut self) -> Option<Episode> {
        let fault = deal(&mut self.random, &mut self.faults, &self.kinds);
        let (victim, random) = (self.victim(fault), &mut self.random);
        // A few outlast a request's timeout of 10 s.
        let lasts = if random.u8(..10) == 0 { 11_000..14_000 } else { 500..4000 };
        Some(Episode {
            fault,
            victim,
            after: Duration::from_millis(random.u64(..500)),
            lasts: Duration::from_millis(random.u64(lasts)),
            megabits: random.u32(50..=200),
        })
    }
}

fn deal<T: Copy>(random: &mut Rng, deck: &mut Vec<T>, all: &[T]) -> T {
    if deck.is_empty() {
        deck.extend(all);
        random.shuffle(deck);
    }
    deck.pop().unwrap()
}
