//! A short-lived actor at which a group's members exchange their first messages.
//!
//! Each rank posts its message of a round, and asks again until every rank has. The meeting
//! *begins* when every rank has come. Before that, a rank that dies can be replaced. After that, its
//! death fails the meeting. The driver starts the actor, or else the first member to get its name.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use hccl::RendezvousError;
use ray_actor::{ErrorKind, Ray, actor};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::watch::Peer;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const LIFE_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// How long a call may take once the meeting's time is up. The rank that started the meeting point
/// also waits this long for the others to leave, before it kills it.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// No method blocks, so one thread serves any number of ranks.
pub(super) struct MeetingPoint {
    world_size: usize,
    participants: BTreeMap<usize, Peer>,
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
    /// This point belongs to a meeting that has begun without the caller.
    Closed,
}

#[actor]
impl MeetingPoint {
    pub(super) fn new(world_size: usize) -> Self {
        Self {
            world_size,
            participants: BTreeMap::new(),
            departed: BTreeSet::new(),
            rounds: Vec::new(),
            checked_at: Instant::now(),
        }
    }

    /// Posts a message, or with the same one asks again.
    fn post(
        &mut self,
        participant: Participant,
        round: usize,
        message: ByteBuf,
    ) -> Result<Reply, String> {
        let Participant { rank, world_size, peer } = participant;
        if self.participants.get(&rank) != Some(&peer) || self.departed.contains(&rank) {
            if self.has_begun() {
                return Ok(Reply::Closed);
            }
            self.admit(participant)?;
        }
        self.rounds.resize_with(self.rounds.len().max(round + 1), BTreeMap::new);
        self.rounds[round].insert(rank, message);
        let posted = &self.rounds[round];
        let missing: Vec<_> = (0..world_size).filter(|rank| !posted.contains_key(rank)).collect();
        if self.has_begun() && self.checked_at.elapsed() > LIFE_CHECK_PERIOD {
            self.departed.extend(missing.iter().filter(|rank| !is_alive(&self.participants[rank])));
            self.checked_at = Instant::now();
        }
        if let Some(rank) = missing.iter().find(|rank| self.departed.contains(rank)) {
            return Err(format!("rank {rank} died or gave up during the meeting. Join again"));
        } else if !missing.is_empty() {
            return Ok(Reply::Missing(missing));
        }
        Ok(Reply::Complete {
            messages: posted.values().cloned().collect(),
            peers: self.participants.values().copied().collect(),
        })
    }

    fn leave(&mut self, participant: Participant) {
        if self.participants.get(&participant.rank) != Some(&participant.peer) {
            return;
        }
        if self.has_begun() {
            self.departed.insert(participant.rank);
        } else {
            self.remove(participant.rank);
        }
    }

    /// The ranks that have yet to read their last answer.
    fn remaining(&self) -> usize {
        self.participants.len() - self.departed.len()
    }
}

impl MeetingPoint {
    fn has_begun(&self) -> bool {
        self.participants.len() == self.world_size
    }

    fn admit(&mut self, Participant { rank, world_size, peer }: Participant) -> Result<(), String> {
        if world_size != self.world_size {
            let first = self.world_size;
            return Err(format!(
                "rank {rank} gives a world size of {world_size}, but another gave {first}"
            ));
        }
        if self
            .participants
            .get(&rank)
            .is_some_and(|other| other.actor != peer.actor && is_alive(other))
        {
            return Err(format!("two actors claim rank {rank}. Give each its own"));
        }
        self.participants.insert(rank, peer);
        if self.has_begun() {
            let dead = self.participants.iter().filter(|(_, peer)| !is_alive(peer));
            let dead: Vec<_> = dead.map(|(rank, _)| *rank).collect();
            dead.into_iter().for_each(|rank| self.remove(rank));
        }
        Ok(())
    }

    /// Its messages go too, or a later rank would take them for those of its replacement.
    fn remove(&mut self, rank: usize) {
        self.participants.remove(&rank);
        self.rounds.iter_mut().for_each(|round| drop(round.remove(&rank)));
    }
}

fn is_alive(peer: &Peer) -> bool {
    Ray::current().is_some_and(|ray| peer.is_alive(&ray))
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Participant {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) peer: Peer,
}

/// One rank's part in a meeting.
pub(super) struct Meeting {
    ray: Ray,
    participant: Participant,
    /// The point's name, where the members find or make it themselves.
    name: Option<String>,
    point: Option<MeetingPointHandle>,
    /// The point that this rank started, and must end.
    started: Option<MeetingPointHandle>,
    round: usize,
    /// Every rank's actor, after the first round.
    pub(super) peers: Vec<Peer>,
}

impl Meeting {
    pub(super) fn new(
        ray: Ray,
        participant: Participant,
        group: &str,
        point: Option<MeetingPointHandle>,
    ) -> Self {
        let name = point.is_none().then(|| format!("ray-ascend/rendezvous/{group}"));
        Self { ray, participant, name, point, started: None, round: 0, peers: Vec::new() }
    }

    fn post(&mut self, message: &[u8], timeout: Duration) -> ray_actor::Result<Reply> {
        if let (None, Some(name)) = (&self.point, &self.name) {
            let spawned =
                MeetingPoint::remote(self.participant.world_size).name(name).spawn(&self.ray);
            self.started = spawned.as_ref().ok().cloned().or(self.started.take());
            self.point = match spawned {
                Err(error) if error.kind() == ErrorKind::NameTaken => self.ray.named_actor(name)?,
                spawned => Some(spawned?),
            };
        }
        let Some(point) = &self.point else { return Ok(Reply::Closed) };
        point.post(self.participant, self.round, ByteBuf::from(message)).get_timeout(timeout)
    }
}

impl hccl::Rendezvous for Meeting {
    fn rank(&self) -> usize {
        self.participant.rank
    }

    fn world_size(&self) -> usize {
        self.participant.world_size
    }

    fn all_gather(
        &mut self,
        message: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, RendezvousError> {
        let start = Instant::now();
        let mut missing: Vec<_> = (0..self.participant.world_size)
            .filter(|&rank| rank != self.participant.rank)
            .collect();
        // A named meeting point may be an earlier run's, or its starter may give up and kill it. So
        // in the first round, a rank that finds it closed or dead looks for a new one.
        let may_move = self.round == 0 && self.name.is_some();
        loop {
            match self
                .post(message, timeout.saturating_sub(start.elapsed()).saturating_add(CALL_TIMEOUT))
            {
                Ok(Reply::Complete { messages, peers }) => {
                    if self.round == 0 {
                        self.peers = peers;
                    }
                    self.round += 1;
                    return Ok(messages.into_iter().map(ByteBuf::into_vec).collect());
                }
                // Blame the ranks that were missing all along, not those that came and gave up.
                Ok(Reply::Missing(ranks)) => {
                    missing.retain(|rank| ranks.binary_search(rank).is_ok());
                    if missing.is_empty() {
                        missing = ranks;
                    }
                }
                Ok(Reply::Closed) if may_move => self.point = None,
                Ok(Reply::Closed) => {
                    return Err(RendezvousError::Failed("another actor took this rank".into()));
                }
                Err(error) if error.kind() == ErrorKind::ActorDied && may_move => self.point = None,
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
        if let Some(point) = &self.point {
            let _ = point.leave(self.participant).get_timeout(CALL_TIMEOUT);
        }
        if let Some(point) = &self.started {
            let start = Instant::now();
            let has_remaining =
                || point.remaining().get_timeout(CALL_TIMEOUT).is_ok_and(|remaining| remaining > 0);
            while has_remaining() && start.elapsed() < CALL_TIMEOUT {
                thread::sleep(LONGEST_PAUSE / 10);
            }
            let _ = point.kill();
        }
    }
}
