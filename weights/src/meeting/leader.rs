//! Rank 0's side of a round.

use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use uuid::Uuid;
use yr_transport::LeasedValue;

use super::refusal::Refusal;
use super::{
    Answer, Attendee, Call, Decision, Meeting, VERDICT_TTL, Verdict, WATCH_PERIOD, answer_key,
    call_key, pace, seat, verdict_key,
};
use crate::{ErrorKind, Result, invalid, json};

/// Looking whether the ranks are still there takes a request to each of their hosts.
const PRESENCE_PERIOD: Duration = Duration::from_millis(500);
/// When two jobs start under one name, each may win some of the seats. So a call with newcomers
/// does not end this soon after its roll call, in case the losers have yet to show themselves.
const TIME_TO_CONTEST: Duration = Duration::from_millis(500);

impl Meeting<'_> {
    pub(super) fn lead<A, V>(
        &mut self,
        answer: A,
        mut decide: impl FnMut(&[A]) -> Result<Option<V>>,
    ) -> Result<V>
    where
        A: Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        let own = Answer { from: self.me.clone(), body: answer };
        let answers = if self.group.size > 1 { self.gather(own)? } else { vec![own] };
        let (attendees, bodies): (Vec<_>, Vec<_>) =
            answers.into_iter().map(|answer| (answer.from, answer.body)).unzip();
        if self.round == 0 {
            if attendees.iter().any(|attendee| attendee.refusals > 0) {
                Refusal::erase(self.group)?;
            }
            self.hosts.0 = attendees.iter().map(|attendee| Some(attendee.worker)).collect();
            (self.roll, self.roll_ended) = (attendees, Instant::now());
        } else if self.round == 1 {
            self.check_uncontested()?;
        }
        let mut checked = Instant::now();
        loop {
            let start = Instant::now();
            if let Some(verdict) = decide(&bodies)? {
                return self.announce(verdict);
            }
            self.check_for_failure()?;
            self.check_presence(self.roll.iter().map(Some), &mut checked)?;
            pace(start);
        }
    }

    /// Gives every rank's answer.
    fn gather<A: DeserializeOwned>(&mut self, own: Answer<A>) -> Result<Vec<Answer<A>>> {
        let (group, call) = (self.group, self.post()?);
        let mut answers = Vec::from_iter((0..group.size).map(|_| None));
        answers[0] = Some(own);
        let (mut checked, lacking) = (Instant::now(), |answers: &[Option<_>]| {
            Vec::from_iter((0..group.size).filter(|&rank| answers[rank].is_none()))
        });
        loop {
            let (start, ranks) = (Instant::now(), lacking(&answers));
            let keys = Vec::from_iter(ranks.iter().map(|&rank| answer_key(call, self.round, rank)));
            let _wait = deadline::waits::begin(format!("ranks {ranks:?} of {}", group.size));
            for (rank, value) in
                ranks.into_iter().zip(group.client.values().wait_for(&keys, WATCH_PERIOD)?)
            {
                answers[rank] = value.as_deref().map(json::decode).transpose()?;
            }
            let may_end = match self.round {
                0 => self.screen(&mut answers)?,
                _ => self.check_same_attendees(&answers).map(|()| true)?,
            };
            let ranks = lacking(&answers);
            if may_end && ranks.is_empty() {
                return Ok(answers.into_iter().flatten().collect());
            }
            self.check_for_failure()?;
            self.check_post(call)?;
            match self.round {
                0 => {
                    let attendees = answers.iter().map(|one| one.as_ref().map(|one| &one.from));
                    self.check_presence(attendees, &mut checked)?;
                }
                _ => self.check_presence(self.roll.iter().map(Some), &mut checked)?,
            }
            if self.is_late() && !ranks.is_empty() {
                return Err(self.missing(&ranks));
            }
            pace(start);
        }
    }

    fn post(&mut self) -> Result<Uuid> {
        if let Some(id) = self.call {
            return Ok(id);
        }
        let call = Call { id: Uuid::new_v4(), size: self.group.size, version: self.group.version };
        let key = call_key(&self.group.prefix);
        self.kept.push(self.group.client.values().lease(&key, json::encode(&call)?)?);
        Ok(*self.call.insert(call.id))
    }

    /// Fails if the post has run out, because this process was frozen.
    fn check_post(&mut self, id: Uuid) -> Result<()> {
        let posted: Option<Call> = json::read(self.group.client, &call_key(&self.group.prefix))?;
        if posted.is_some_and(|posted| posted.id == id) {
            return Ok(());
        }
        // Its key may be a successor's by now.
        self.kept.drain(..).for_each(LeasedValue::abandon);
        Err(self.has_left(0))
    }

    /// Drops the answers to the roll call whose ranks have yet to heed a refusal, and checks the
    /// others. It says whether this rank itself is free to go on.
    fn screen<A>(&mut self, answers: &mut [Option<Answer<A>>]) -> Result<bool> {
        let group = self.group;
        // A rank that has refused either does not answer, or has counted that refusal.
        let is_level = |one: &Option<Answer<A>>| {
            one.as_ref().is_some_and(|one| one.from.refusals == self.me.refusals)
        };
        let refusal = match answers.iter().all(is_level) {
            true => None,
            false => Refusal::read(group)?,
        };
        self.heed(refusal.as_ref())?;
        let is_behind = |one: &Attendee| refusal.as_ref().is_some_and(|note| note.concerns(one));
        for answer in &mut answers[1..] {
            answer.take_if(|answer| is_behind(&answer.from));
        }
        if is_behind(&self.me) {
            return Ok(false);
        }
        let mut others = answers.iter().enumerate();
        let Some(problem) =
            others.find_map(|(rank, one)| self.disagreement(rank, &one.as_ref()?.from))
        else {
            return Ok(true);
        };
        let (error, number) = (invalid(problem), self.me.refusals + 1);
        self.refused = Some(number);
        Refusal::new(group, number, &error).for_all().post(group.client, &group.prefix)?;
        Err(error)
    }

    fn disagreement(&self, rank: usize, other: &Attendee) -> Option<String> {
        let me = &self.me;
        let name = |version: Option<u64>| {
            version.map_or("the newest version".to_owned(), |number| format!("version {number}"))
        };
        if me.job.as_ref().zip(other.job.as_ref()).is_some_and(|(mine, theirs)| mine != theirs) {
            let advice = self.group.advice.if_taken;
            Some(format!("rank 0 and rank {rank} belong to two jobs. {advice}"))
        } else if other.size != me.size {
            Some(format!(
                "rank 0 counts {} ranks, but rank {rank} counts {}. Give all the same world size",
                me.size, other.size
            ))
        } else {
            (other.version != me.version).then(|| {
                let [mine, theirs] = [me.version, other.version].map(name);
                format!("rank 0 names {mine}, but rank {rank} names {theirs}. Give all the same")
            })
        }
    }

    fn check_same_attendees<A>(&self, answers: &[Option<Answer<A>>]) -> Result<()> {
        let is_other = |(answer, known): (&Option<Answer<A>>, &Attendee)| {
            answer.as_ref().is_some_and(|answer| answer.from.id != known.id)
        };
        answers
            .iter()
            .zip(&self.roll)
            .position(is_other)
            .map_or(Ok(()), |rank| Err(self.has_left(rank)))
    }

    /// Fails if another rank has ended the round with its failure.
    fn check_for_failure(&self) -> Result<()> {
        let Some(call) = self.call else { return Ok(()) };
        let key = verdict_key(call, self.round);
        match json::read::<Verdict<IgnoredAny>>(self.group.client, &key)? {
            Some(Err(failure)) => Err(failure.to_error(self.group)),
            _ => Ok(()),
        }
    }

    /// Now and then, fails if the answer that one of these gave to the roll call is gone.
    fn check_presence<'a>(
        &self,
        attendees: impl Iterator<Item = Option<&'a Attendee>>,
        checked: &mut Instant,
    ) -> Result<()> {
        let Some(call) = self.call.filter(|_| checked.elapsed() >= PRESENCE_PERIOD) else {
            return Ok(());
        };
        *checked = Instant::now();
        let known = attendees.enumerate().skip(1).filter_map(|(rank, one)| Some((rank, one?.id)));
        let known = Vec::from_iter(known);
        let keys = Vec::from_iter(known.iter().map(|&(rank, _)| answer_key(call, 0, rank)));
        for ((rank, id), value) in known.into_iter().zip(self.group.client.values().get(&keys)?) {
            let answer = value.as_deref().map(json::decode::<Answer<IgnoredAny>>).transpose()?;
            if answer.is_none_or(|answer| answer.from.id != id) {
                // It may have said why, just before it left.
                return self.check_for_failure().and(Err(self.has_left(rank)));
            }
        }
        Ok(())
    }

    /// Unless they all know their job, newcomers may be of two.
    fn check_uncontested(&self) -> Result<()> {
        let (group, roll) = (self.group, &self.roll);
        if group.size == 1
            || roll.iter().all(|one| one.job.is_some())
            || !roll.iter().any(|one| one.is_new)
        {
            return Ok(());
        }
        thread::sleep(TIME_TO_CONTEST.saturating_sub(self.roll_ended.elapsed()));
        match seat::contested(group)? {
            Some((rank, holder)) if roll.get(rank).is_some_and(|one| one.process == holder) => {
                Err(seat::taken(group, rank))
            }
            _ => Ok(()),
        }
    }

    /// Gives the verdict that stands, which is not this one if a rank has failed first.
    fn announce<V: Serialize>(&self, verdict: V) -> Result<V> {
        let Some(call) = self.call else { return Ok(verdict) };
        let hosts = (self.round == 0).then(|| self.hosts.clone());
        let text = json::encode(&Verdict::Ok(Decision { body: &verdict, hosts }))?;
        let key = verdict_key(call, self.round);
        if self.group.client.values().claim(&key, text, VERDICT_TTL)? {
            return Ok(verdict);
        }
        self.check_for_failure()?;
        Err(ErrorKind::Other.because("another rank failed. Look at its error"))
    }
}
