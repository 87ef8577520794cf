//! A round, as the ranks after the first see it.

use std::thread;
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::refusal::Refusal;
use super::{
    Answer, Call, Decision, Failure, Meeting, Verdict, WATCH_PERIOD, answer_key, call_key, lacking,
    pace, verdict_key,
};
use crate::{Error, ErrorKind, Result, json};

impl Meeting<'_> {
    pub(super) fn follow<V: DeserializeOwned>(&mut self, answer: impl Serialize) -> Result<V> {
        let group = self.group;
        let answer = json::encode(&Answer { from: self.me.clone(), body: answer })?;
        if let Some(call) = self.call {
            self.answer(call, &answer)?;
        }
        // Whether rank 0 has been seen alive. What is posted at the first look may be left over.
        let mut is_fresh = !self.me.is_new;
        let _wait = deadline::waits::begin("rank 0, or what that is waiting for".to_owned());
        let verdict = loop {
            let (start, mut posted) = (Instant::now(), None);
            if self.call.is_none() {
                posted = json::wait_for(group.client, &call_key(&group.prefix), WATCH_PERIOD)?;
                self.join(posted, &answer)?;
                is_fresh |= self.call.is_none();
            }
            if let Some(call) = self.call {
                let key = verdict_key(call, self.round);
                if let Some(verdict) = json::wait_for(group.client, &key, WATCH_PERIOD)? {
                    break verdict;
                }
                posted = json::read(group.client, &call_key(&group.prefix))?;
                if posted.is_none_or(|posted: Call| posted.id != call) {
                    // Rank 0 may have given its verdict just before it left.
                    match json::read(group.client, &key)? {
                        Some(verdict) => break verdict,
                        None if self.round > 0 => return Err(self.has_left(0)),
                        // Unless it has left over a refusal, its successor may be of another run.
                        None if is_fresh && Refusal::read(group)?.is_none() => {
                            return Err(self.has_left(0));
                        }
                        None => (self.call, self.kept, is_fresh) = (None, Vec::new(), true),
                    }
                }
            }
            if self.round == 0 {
                self.heed(Refusal::read(group)?.as_ref())?;
            }
            if self.is_late() {
                break self.give_up(posted)?;
            }
            pace(start);
        };
        let Decision { body, hosts } =
            verdict.map_err(|failure: Failure| failure.to_error(group))?;
        if let Some(hosts) = hosts {
            self.hosts = hosts;
        }
        Ok(body)
    }

    /// Answers the roll call, unless that is over, as when rank 0 has died and left its post behind.
    fn join(&mut self, posted: Option<Call>, answer: &str) -> Result<()> {
        let (client, rank) = (self.group.client, self.group.rank);
        let Some(Call { id, size, .. }) = posted else { return Ok(()) };
        if self.past_call == Some(id) || rank >= size {
            thread::sleep(self.entered.elapsed().min(WATCH_PERIOD));
            return Ok(());
        }
        if !self.me.is_new || client.values().get(&[verdict_key(id, 0)])?[0].is_none() {
            return self.answer(id, answer);
        }
        self.past_call = Some(id);
        // The others need not wait for a predecessor's lease to end.
        client.values().delete(&answer_key(id, 0, rank))
    }

    fn answer(&mut self, call: Uuid, answer: &str) -> Result<()> {
        let key = answer_key(call, self.round, self.group.rank);
        self.call = Some(call);
        self.kept.push(self.group.client.values().lease(&key, answer.to_owned())?);
        Ok(())
    }

    /// Fails the round for all, unless it has a verdict by now.
    fn give_up<V: DeserializeOwned>(&self, posted: Option<Call>) -> Result<Verdict<V>> {
        let (group, round) = (self.group, self.round);
        let Some(call) = self.call else { return Err(self.unanswered(posted)) };
        let ranks = lacking(group.client, call, round, group.size)?;
        let error = if ranks.is_empty() { self.unheard() } else { self.missing(&ranks) };
        match self.fail_round(group.client, call, &error)? {
            true => Err(error),
            false => json::read(group.client, &verdict_key(call, round))?.ok_or(error),
        }
    }

    /// For when all have answered, as far as this rank can see, but there is no verdict.
    fn unheard(&self) -> Error {
        let (error, own) = (self.missing(&[0]), self.me.worker);
        error.reworded(|error| format!("{error}. Also check that rank 0's host can reach {own}"))
    }

    fn unanswered(&self, posted: Option<Call>) -> Error {
        let (rank, own) = (self.group.rank, self.group.size);
        match posted.filter(|call| call.size <= rank) {
            Some(Call { size, .. }) => ErrorKind::TimedOut.because(format!(
                "rank 0 counts {size} ranks, but rank {rank} counts {own}. Give all the same world \
                 size"
            )),
            None => self.missing(&[0]),
        }
    }
}
