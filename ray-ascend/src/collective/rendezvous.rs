//! A short-lived actor at which a group's members meet.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use hccl::RendezvousError;
use ray_actor::{ErrorKind, Ray, actor};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::watch::Peer;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const LIFE_CHECK: Duration = Duration::from_secs(1);
/// How long a call may take once the time is up, and how long the host waits for its guests.
const GRACE: Duration = Duration::from_secs(5);

/// No method blocks, so one thread serves any number of ranks.
pub(super) struct Board {
    world_size: usize,
    seats: BTreeMap<usize, Peer>,
    /// The ranks that have left since the meeting began.
    departed: BTreeSet<usize>,
    rounds: Vec<BTreeMap<usize, ByteBuf>>,
    checked_at: Instant,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Complete {
        messages: Vec<ByteBuf>,
        peers: Vec<Peer>,
    },
    Missing(Vec<usize>),
    /// This board belongs to a meeting that has begun without the caller.
    Spent,
}

#[actor]
impl Board {
    pub(super) fn new(world_size: usize) -> Self {
        Self {
            world_size,
            seats: BTreeMap::new(),
            departed: BTreeSet::new(),
            rounds: Vec::new(),
            checked_at: Instant::now(),
        }
    }

    /// Posts a message, or with the same one asks again.
    fn post(&mut self, seat: Seat, round: usize, message: ByteBuf) -> Result<Reply, String> {
        let Seat { rank, world_size, peer } = seat;
        if self.seats.get(&rank) != Some(&peer) || self.departed.contains(&rank) {
            if self.has_begun() {
                return Ok(Reply::Spent);
            }
            self.admit(seat)?;
        }
        self.rounds.resize_with(self.rounds.len().max(round + 1), BTreeMap::new);
        self.rounds[round].insert(rank, message);
        let posted = &self.rounds[round];
        let missing: Vec<_> = (0..world_size).filter(|rank| !posted.contains_key(rank)).collect();
        if self.has_begun() && self.checked_at.elapsed() > LIFE_CHECK {
            self.departed.extend(missing.iter().filter(|rank| !is_alive(&self.seats[rank])));
            self.checked_at = Instant::now();
        }
        if let Some(rank) = missing.iter().find(|rank| self.departed.contains(rank)) {
            return Err(format!("rank {rank} died or gave up during the meeting. Join again"));
        } else if !missing.is_empty() {
            return Ok(Reply::Missing(missing));
        }
        Ok(Reply::Complete {
            messages: posted.values().cloned().collect(),
            peers: self.seats.values().copied().collect(),
        })
    }

    fn leave(&mut self, seat: Seat) {
        if self.seats.get(&seat.rank) != Some(&seat.peer) {
            return;
        }
        if self.has_begun() {
            self.departed.insert(seat.rank);
        } else {
            self.unseat(seat.rank);
        }
    }

    /// The ranks that have yet to read their last answer.
    fn guests(&self) -> usize {
        self.seats.len() - self.departed.len()
    }
}

impl Board {
    fn has_begun(&self) -> bool {
        self.seats.len() == self.world_size
    }

    fn admit(&mut self, Seat { rank, world_size, peer }: Seat) -> Result<(), String> {
        if world_size != self.world_size {
            let first = self.world_size;
            return Err(format!(
                "rank {rank} gives a world size of {world_size}, but another gave {first}"
            ));
        }
        if self.seats.get(&rank).is_some_and(|other| other.actor != peer.actor && is_alive(other)) {
            return Err(format!("two actors claim rank {rank}. Give each its own"));
        }
        self.seats.insert(rank, peer);
        if self.has_begun() {
            let dead = self.seats.iter().filter(|(_, peer)| !is_alive(peer));
            let dead: Vec<_> = dead.map(|(rank, _)| *rank).collect();
            dead.into_iter().for_each(|rank| self.unseat(rank));
        }
        Ok(())
    }

    /// Nobody may later meet a rank that is gone.
    fn unseat(&mut self, rank: usize) {
        self.seats.remove(&rank);
        self.rounds.iter_mut().for_each(|round| drop(round.remove(&rank)));
    }
}

fn is_alive(peer: &Peer) -> bool {
    Ray::current().is_some_and(|ray| peer.is_alive(&ray))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Seat {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) peer: Peer,
}

/// One rank's part in a meeting.
pub(super) struct Meeting {
    ray: Ray,
    seat: Seat,
    /// The board's name, where the members find or make it themselves.
    name: Option<String>,
    board: Option<BoardHandle>,
    /// The board that this rank started, and must end.
    hosted: Option<BoardHandle>,
    round: usize,
    /// Every rank's actor, after the first round.
    pub(super) peers: Vec<Peer>,
}

impl Meeting {
    pub(super) fn new(ray: Ray, seat: Seat, group: &str, board: Option<BoardHandle>) -> Self {
        let name = board.is_none().then(|| format!("ray-ascend/rendezvous/{group}"));
        Self { ray, seat, name, board, hosted: None, round: 0, peers: Vec::new() }
    }

    fn post(&mut self, message: &[u8], timeout: Duration) -> ray_actor::Result<Reply> {
        if let (None, Some(name)) = (&self.board, &self.name) {
            let spawned = Board::remote(self.seat.world_size).name(name).spawn(&self.ray);
            self.hosted = spawned.as_ref().ok().cloned().or(self.hosted.take());
            self.board = match spawned {
                Err(error) if error.kind() == ErrorKind::NameTaken => self.ray.named_actor(name)?,
                spawned => Some(spawned?),
            };
        }
        let Some(board) = &self.board else { return Ok(Reply::Spent) };
        board.post(self.seat, self.round, ByteBuf::from(message)).get_timeout(timeout)
    }
}

impl hccl::Rendezvous for Meeting {
    fn rank(&self) -> usize {
        self.seat.rank
    }

    fn world_size(&self) -> usize {
        self.seat.world_size
    }

    fn all_gather(
        &mut self,
        message: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, RendezvousError> {
        let start = Instant::now();
        let mut missing: Vec<_> =
            (0..self.seat.world_size).filter(|&rank| rank != self.seat.rank).collect();
        // An earlier run's board goes with its host, and so does that of a host that gave up.
        let may_move = self.round == 0 && self.name.is_some();
        loop {
            match self.post(message, timeout.saturating_sub(start.elapsed()).saturating_add(GRACE))
            {
                Ok(Reply::Complete { messages, peers }) => {
                    if self.round == 0 {
                        self.peers = peers;
                    }
                    self.round += 1;
                    return Ok(messages.into_iter().map(ByteBuf::into_vec).collect());
                }
                // Those that never came are the cause, rather than those that gave up on them.
                Ok(Reply::Missing(ranks)) => {
                    missing.retain(|rank| ranks.binary_search(rank).is_ok());
                    if missing.is_empty() {
                        missing = ranks;
                    }
                }
                Ok(Reply::Spent) if may_move => self.board = None,
                Ok(Reply::Spent) => {
                    return Err(RendezvousError::Failed("another actor took this rank".into()));
                }
                Err(error) if error.kind() == ErrorKind::ActorDied && may_move => self.board = None,
                Err(error) if error.kind() == ErrorKind::TimedOut => (),
                Err(error) => return Err(RendezvousError::Failed(error.to_string())),
            }
            if start.elapsed() >= timeout {
                return Err(RendezvousError::Missing(missing));
            }
            thread::sleep((start.elapsed() / 4).min(LONGEST_PAUSE));
        }
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        if let Some(board) = &self.board {
            let _ = board.leave(self.seat).get_timeout(GRACE);
        }
        if let Some(board) = &self.hosted {
            let start = Instant::now();
            let has_guests = || board.guests().get_timeout(GRACE).is_ok_and(|guests| guests > 0);
            while has_guests() && start.elapsed() < GRACE {
                thread::sleep(LONGEST_PAUSE / 10);
            }
            let _ = board.kill();
        }
    }
}
