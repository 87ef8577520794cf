//! How the ranks of a group make one call together, with only the store between them.
//!
//! What lies in the store can't prove that two ranks are in the same call, since an old value looks
//! like a new one. So rank 0 posts each call under a fresh id, and the call goes in *rounds*: every
//! rank stores an *answer* under that id, and rank 0 stores one *verdict* on them all.
//!
//! | Key | Holds | Ends |
//! |---|---|---|
//! | `<group>-call` | The id and size of the call that rank 0 is in | When rank 0 leaves, or with its lease |
//! | `ra-call-<id>-<round>-<rank>` | An answer | When that rank leaves, or with its lease |
//! | `ra-call-<id>-<round>` | The verdict, or the failure of any rank. The first to be stored stands | After a time |
//!
//! The first round is the *roll call*. Before it, each rank takes its [`seat`]. A rank that can't
//! make the call at all leaves a [`refusal`] instead, and does not wait.
//!
//! These hold wherever a process dies or is frozen:
//!
//! - An answer counts only in the call that it names, so only while rank 0 is in that call.
//! - A round after the roll call takes only answers from those who were in the roll call. So if it
//!   ends well, there was a moment at which all the ranks were inside the call.
//! - All ranks get the same verdict on a round.

mod leader;
mod member;
mod refusal;
pub(crate) mod seat;

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::{Client, LeasedValue};

use self::refusal::Refusal;
use self::seat::{History, Seat};
use crate::hosts::Hosts;
use crate::{Error, ErrorKind, Result, invalid, json};

pub(crate) const MOST_RANKS: usize = 1 << 16;
/// A rank that waits for a value wakes as soon as it is there. This often it also looks around.
const WATCH_PERIOD: Duration = Duration::from_millis(50);
/// Between two looks at what is there already, but is of no use.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
/// The others may need a moment longer for their copies, however short the caller's wait is.
const SHORTEST_LATER_WAIT: Duration = Duration::from_secs(5);
const VERDICT_TTL: Duration = Duration::from_secs(30);
/// Another rank may be copying for long before it looks.
const FAILURE_TTL: Duration = Duration::from_secs(600);
/// For telling the others of a failure, whatever is left of the caller's time.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

/// One rank's view of its group, for one call.
#[derive(Debug)]
pub(crate) struct Group<'a> {
    pub(crate) client: &'a Client,
    /// The start of the group's keys.
    pub(crate) prefix: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Ranks that know their jobs, and differ in that, never meet.
    pub(crate) job: Option<&'a str>,
    /// The version that the call is about, which all ranks must agree on.
    pub(crate) version: Option<u64>,
    /// When the roll call stops waiting, and how long each later round waits.
    pub(crate) give_up: Instant,
    pub(crate) wait: Duration,
    /// What to do if a rank never comes, and if two processes claim one.
    pub(crate) advice: &'static Advice,
}

#[derive(Debug)]
pub(crate) struct Advice {
    pub(crate) if_missing: &'static str,
    pub(crate) if_taken: &'static str,
}

/// A call that is under way.
#[derive(Debug)]
pub(crate) struct Meeting<'a> {
    group: &'a Group<'a>,
    me: Attendee,
    entered: Instant,
    /// The call that this rank has posted or answered.
    call: Option<Uuid>,
    /// A call that is over for this rank, though it may still be posted.
    past_call: Option<Uuid>,
    round: usize,
    /// When this round stops waiting.
    give_up: Instant,
    /// This rank's post or answers, in order. The first shows that it is still there.
    kept: Vec<LeasedValue>,
    /// In rank 0, the answers to the roll call, and when that ended.
    roll: Vec<Attendee>,
    roll_ended: Instant,
    /// From this roll call, or until then from the last.
    hosts: Hosts,
    /// Set when a refusal ends the call, to this rank's new count of those.
    refused: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Call {
    id: Uuid,
    size: usize,
    version: Option<u64>,
}

/// Who gives an answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Attendee {
    /// New for each call that the process makes.
    id: Uuid,
    process: Uuid,
    worker: SocketAddr,
    size: usize,
    job: Option<String>,
    version: Option<u64>,
    /// Whether the process has yet to finish a call in this group.
    is_new: bool,
    /// How many refusals it has made or heeded since its last good call.
    refusals: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Answer<T> {
    from: Attendee,
    body: T,
}

type Verdict<T> = std::result::Result<Decision<T>, Failure>;

#[derive(Debug, Serialize, Deserialize)]
struct Decision<T> {
    body: T,
    /// Only that on the roll call has them.
    hosts: Option<Hosts>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Failure {
    rank: usize,
    kind: ErrorKind,
    message: String,
}

impl<'a> Group<'a> {
    /// For a call that begins now, and names no job or version.
    pub(crate) fn new(
        client: &'a Client,
        prefix: String,
        (rank, size): (usize, usize),
        wait: Duration,
        advice: &'static Advice,
    ) -> Result<Self> {
        if rank >= size || size > MOST_RANKS {
            return Err(invalid(format!(
                "there is no rank {rank} among {size}. Ranks count from 0, up to {MOST_RANKS}"
            )));
        }
        let give_up = deadline::after(wait);
        Ok(Self { client, prefix, rank, size, job: None, version: None, give_up, wait, advice })
    }

    /// Runs `work`, which has at least two rounds, as every rank's does. If it fails, so do theirs.
    pub(crate) fn meet<T>(
        &self,
        seat: &Seat,
        work: impl FnOnce(&mut Meeting) -> Result<T>,
    ) -> Result<T> {
        let turn = seat.turn(self)?;
        let mut meeting = Meeting::new(self, &turn.history());
        let outcome = work(&mut meeting);
        let mut history = turn.history();
        match (&outcome, meeting.refused) {
            (Ok(_), _) => (history.has_succeeded, history.refusals) = (true, 0),
            (Err(_), Some(number)) => history.refusals = number,
            (Err(_), None) => (),
        }
        // After a refusal, the same call may be waiting for this rank's next.
        history.last_call = meeting.call.filter(|_| meeting.refused.is_none());
        history.hosts = meeting.hosts.clone();
        drop(history);
        meeting.leave(outcome.as_ref().err());
        outcome
    }

    /// Fails the other ranks' call too, whether they are in it or have yet to come.
    pub(crate) fn refuse(&self, seat: &mut Option<Seat>, error: &Error) {
        // Without the seat this rank may be of another job, whose call is none of its business.
        let Some(Ok(taken)) = (self.size > 1).then(|| Seat::take(self)) else { return };
        if let Ok(turn) = seat.insert(taken).turn(self) {
            turn.history().refusals += 1;
            let refusal = Refusal::new(self, turn.history().refusals, error);
            self.in_farewell(|client| refusal.post(client, &self.prefix));
        }
    }

    /// The version that the group is in a call about, and the ranks that have yet to join that.
    pub(crate) fn waiting_for(client: &Client, prefix: &str) -> Result<Option<(u64, Vec<usize>)>> {
        let call: Option<Call> = json::read(client, &call_key(prefix))?;
        let Some(Call { id, size, version: Some(version) }) = call else { return Ok(None) };
        Ok(Some((version, lacking(client, id, 0, size.min(MOST_RANKS))?)))
    }

    /// Runs `work` even after an interrupt or the caller's deadline, but briefly. If it fails, the
    /// other ranks notice this one's absence instead.
    fn in_farewell(&self, work: impl FnOnce(&Client) -> Result<()>) {
        let client = self.client.with_deadline(deadline::after(FAREWELL_TIME));
        if let Err(error) = deadline::interrupt::allow(|| false, || work(&client)) {
            tracing::debug!(%error, "the other ranks were not told");
        }
    }
}

impl<'a> Meeting<'a> {
    fn new(group: &'a Group<'a>, history: &History) -> Self {
        let me = Attendee {
            id: Uuid::new_v4(),
            process: seat::this_process(),
            worker: group.client.worker().address(),
            size: group.size,
            job: group.job.map(str::to_owned),
            version: group.version,
            is_new: !history.has_succeeded,
            refusals: history.refusals,
        };
        Self {
            group,
            me,
            entered: Instant::now(),
            call: None,
            past_call: history.last_call,
            round: 0,
            give_up: group.give_up,
            kept: Vec::new(),
            roll: Vec::new(),
            roll_ended: Instant::now(),
            hosts: history.hosts.clone(),
            refused: None,
        }
    }

    /// Gives this rank's answer, and returns the verdict. Only rank 0 runs `decide`, on all the
    /// answers in the order of their ranks. It is asked again for as long as it gives `None`, and
    /// must then wait a moment, and give up by itself at the deadline.
    pub(crate) fn round<A, V>(
        &mut self,
        answer: A,
        decide: impl FnMut(&[A]) -> Result<Option<V>>,
    ) -> Result<V>
    where
        A: Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        if self.round > 0 {
            self.give_up = deadline::after(self.group.wait.max(SHORTEST_LATER_WAIT));
        }
        let verdict = match self.group.rank {
            0 => self.lead(answer, decide),
            _ => self.follow(answer),
        }?;
        self.round += 1;
        Ok(verdict)
    }

    /// In rank 0 after the roll call, the process of each rank.
    pub(crate) fn processes(&self) -> Vec<Uuid> {
        self.roll.iter().map(|attendee| attendee.process).collect()
    }

    /// Fails if a refusal concerns this rank and is due.
    fn heed(&mut self, refusal: Option<&Refusal>) -> Result<()> {
        match refusal.filter(|refusal| refusal.is_due(&self.me, self.entered)) {
            Some(refusal) => {
                self.refused = Some(self.me.refusals + 1);
                Err(refusal.failure.to_error(self.group))
            }
            None => Ok(()),
        }
    }

    fn leave(mut self, error: Option<&Error>) {
        let Some(call) = self.call else { return };
        // After a refusal, the ranks that have already heeded it go on waiting for the others.
        let failure = error.filter(|_| self.refused.is_none());
        // The key of a post, or of an answer to a call that goes on, may soon be used again.
        let is_reused = self.group.rank == 0 || self.refused.is_some();
        let first = (is_reused && !self.kept.is_empty()).then(|| self.kept.remove(0));
        self.group.in_farewell(|client| {
            if let Some(error) = failure {
                self.fail_round(client, call, error)?;
            }
            first.map_or(Ok(()), |first| first.release(client.values()))
        });
    }

    /// Makes `error` the round's verdict, and says whether that had none before.
    fn fail_round(&self, client: &Client, call: Uuid, error: &Error) -> Result<bool> {
        let verdict = json::encode(&Verdict::<()>::Err(Failure::new(self.group, error)))?;
        client.values().claim(&verdict_key(call, self.round), verdict, FAILURE_TTL)
    }

    /// The error for a round that these ranks have not answered.
    fn missing(&self, ranks: &[usize]) -> Error {
        let (what, advice) = match self.round {
            0 => ("come", self.group.advice.if_missing),
            _ => ("finish", "Check that they run, or raise the timeout"),
        };
        let (size, hosts) = (self.group.size, self.hosts.last_seen(ranks));
        let message = format!("ranks {ranks:?} of {size} did not {what} in time{hosts}. {advice}");
        ErrorKind::TimedOut.because(message)
    }

    fn has_left(&self, rank: usize) -> Error {
        ErrorKind::WorkerUnavailable.because(format!(
            "rank {rank} died, was frozen or was restarted during the call{}. Make the call again \
             in every rank, once all of them run",
            self.hosts.last_seen(&[rank])
        ))
    }

    fn is_late(&self) -> bool {
        Instant::now() >= self.give_up
    }
}

impl Failure {
    fn new(group: &Group, error: &Error) -> Self {
        Self { rank: group.rank, kind: error.kind(), message: error.to_string() }
    }

    fn to_error(&self, group: &Group) -> Error {
        let Self { rank, kind, message } = self;
        kind.because(format!("rank {rank} of {} failed: {message}", group.size))
    }
}

fn call_key(prefix: &str) -> String {
    format!("{prefix}-call")
}

fn verdict_key(call: Uuid, round: usize) -> String {
    format!("ra-call-{}-{round}", call.simple())
}

fn answer_key(call: Uuid, round: usize, rank: usize) -> String {
    format!("{}-{rank}", verdict_key(call, round))
}

/// The ranks after the first that have not answered a round.
fn lacking(client: &Client, call: Uuid, round: usize, size: usize) -> Result<Vec<usize>> {
    let keys = Vec::from_iter((1..size).map(|rank| answer_key(call, round, rank)));
    let answers = (1..).zip(client.values().get(&keys)?);
    Ok(answers.filter(|(_, answer)| answer.is_none()).map(|(rank, _)| rank).collect())
}

/// Keeps a loop that began its turn at `start` from spinning.
fn pace(start: Instant) {
    thread::sleep(SHORTEST_PAUSE.saturating_sub(start.elapsed()));
}
