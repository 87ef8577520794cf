//! A worker's wait for the offers of all the trainers of one call.
//!
//! Between its calls, a thread answers for it. So a trainer never waits for a worker that has left that
//! call already.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use parking_lot::Mutex;
use rustix::event::PollFlags;

use super::link::{self, Address, Link, Listener};
use super::message::{Hello, Reply, Request, Ticket};
use super::watch::{TICK, Watch};
use super::{Receiving, Visit};
use crate::{Error, ErrorKind, Result, invalid};

/// A caller that has not shown its token within these is a stranger.
const TIME_TO_GREET: Duration = Duration::from_secs(30);
const LONGEST_HELLO: usize = 1 << 20;
const TENDING_PERIOD: Duration = Duration::from_millis(250);
const PAST_CALLS_REMEMBERED: usize = 16;
/// A refusal that no trainer has heard is for their next call, unless the worker makes another within
/// this time after they have come.
const TIME_TO_RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Arrivals {
    pub(super) address: Address,
    door: Arc<Mutex<Door>>,
}

#[derive(Debug)]
struct Door {
    listener: Listener,
    /// Links that have yet to say hello, each with the time at which it was taken.
    silent: Vec<(Link, Instant)>,
    /// In the order of their coming.
    greeted: Vec<Caller>,
    /// The calls that it has left, each with what their slower trainers are told.
    past: VecDeque<(Ticket, Error)>,
    unheard_refusal: Option<Error>,
}

#[derive(Debug)]
struct Caller {
    hello: Hello,
    link: Link,
    came: Instant,
}

impl Arrivals {
    pub(super) fn new(host: &str) -> Result<Self> {
        let listener = Listener::new(host).map_err(cannot_listen)?;
        let (address, (silent, greeted, past, unheard_refusal)) =
            (listener.address, Default::default());
        let door = Arc::new(Mutex::new(Door { listener, silent, greeted, past, unheard_refusal }));
        let tended = Arc::downgrade(&door);
        deadline::spawn("weights-door", move || tend(&tended))?;
        Ok(Self { address, door })
    }

    /// If `receiving` names a call, no other will do, and of two calls the one with the lower ticket
    /// fails. `meanwhile` runs now and then.
    pub(super) fn gather(
        &mut self,
        receiving: Receiving,
        watch: &Watch,
        meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Visit> {
        let (mut door, only) = (self.door.lock(), receiving.call);
        door.unheard_refusal = None;
        door.greeted.retain(|caller| !caller.link.has_ended());
        let call =
            door.wait(only, watch, meanwhile).inspect_err(|error| door.leave(only, error))?;
        let own = door.greeted.extract_if(.., |caller| caller.hello.call == call);
        let mut trainers =
            Vec::from_iter(own.filter_map(|one| Some((one.hello.offer.ok()?, one.link))));
        trainers.sort_by_key(|(offer, _)| offer.rank);
        Ok(Visit { call, receiving, trainers, described: Vec::new() })
    }

    /// Fails this call in its trainers, whenever they come. Without one, it fails the next that comes.
    pub(super) fn refuse(&mut self, call: Option<Ticket>, error: &Error) {
        let mut door = self.door.lock();
        match call {
            Some(_) => door.leave(call, error),
            None => door.unheard_refusal = Some(error.clone()),
        }
    }
}

fn tend(door: &Weak<Mutex<Door>>) {
    loop {
        thread::sleep(TENDING_PERIOD);
        let Some(door) = door.upgrade() else { return };
        let Some(mut door) = door.try_lock() else { continue };
        // The worker's next call meets the same error.
        let _ = door.greet();
        door.greeted.retain(|caller| !caller.link.has_ended());
        let is_due = door.greeted.iter().any(|caller| caller.came.elapsed() >= TIME_TO_RETRY);
        if let Some(refusal) = door.unheard_refusal.take_if(|_| is_due) {
            door.leave(None, &refusal);
        }
    }
}

impl Door {
    fn wait(
        &mut self,
        only: Option<Ticket>,
        watch: &Watch,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Ticket> {
        loop {
            self.greet()?;
            if let Some((_, error)) = self.past.iter().find(|(call, _)| Some(*call) == only) {
                return Err(error.clone());
            }
            let rival = |one: &Caller| {
                (only.is_some() && one.hello.offer.is_ok()).then_some(one.hello.call)
            };
            while let Some(rival) =
                self.greeted.iter().filter_map(rival).find(|&call| Some(call) != only)
            {
                match Some(rival) > only {
                    true => return Err(taken_over()),
                    false => self.leave(Some(rival), &taken_over()),
                }
            }
            let mut calls = Vec::from_iter(self.greeted.iter().map(|caller| caller.hello.call));
            calls.dedup();
            let is_whole =
                |call: &Ticket| self.lacking(*call).is_some_and(|ranks| ranks.is_empty());
            if let Some(call) = calls.into_iter().rfind(is_whole) {
                return Ok(call);
            }
            self.greeted.retain(|caller| only.is_none_or(|call| call == caller.hello.call));
            self.greeted.iter_mut().try_for_each(Caller::check_is_on)?;
            watch.check()?;
            if Instant::now() >= watch.give_up {
                return Err(self.missing());
            }
            meanwhile()?;
            let greeted = self.greeted.iter().map(|caller| caller.link.as_fd());
            let silent = self.silent.iter().map(|(link, _)| link.as_fd());
            let sockets =
                greeted.chain(silent).chain(self.listener.sockets.iter().map(AsFd::as_fd));
            link::wait_for(sockets, PollFlags::IN, TICK);
        }
    }

    /// Takes the new links, and their hellos.
    fn greet(&mut self) -> Result<()> {
        mem::take(&mut self.silent)
            .into_iter()
            .for_each(|(link, came)| self.hear_hello(link, came));
        while let Some(link) = self.listener.accept().map_err(cannot_listen)? {
            self.hear_hello(link, Instant::now());
        }
        Ok(())
    }

    fn hear_hello(&mut self, mut link: Link, came: Instant) {
        let hello = match link.try_hear::<Hello>(LONGEST_HELLO) {
            Ok(None) if came.elapsed() < TIME_TO_GREET => return self.silent.push((link, came)),
            Ok(Some(hello)) if hello.token == self.listener.address.token => hello,
            _ => return,
        };
        if let Some((_, error)) = self.past.iter().find(|(call, _)| *call == hello.call) {
            return link.say_in_parting(&Request::Failed(error.into()));
        }
        let rank = hello.offer.as_ref().map(|offer| format!("trainer {}", offer.rank));
        link.peer = rank.unwrap_or_else(|_| "the trainers' call".into());
        if let Err(failure) = &hello.offer {
            // A driver may yet have this worker make that call.
            self.leave(Some(hello.call), &failure.clone().of(&link.peer));
        }
        // A call that ended before this one began is none of its business.
        if !link.has_ended() {
            self.greeted.push(Caller { hello, link, came });
        }
    }

    /// Fails this call in its trainers, or else all the calls that have come.
    fn leave(&mut self, call: Option<Ticket>, error: &Error) {
        let mut calls = Vec::from_iter(call);
        for caller in
            self.greeted.extract_if(.., |one| call.is_none_or(|call| call == one.hello.call))
        {
            caller.link.say_in_parting(&Request::Failed(error.into()));
            calls.push(caller.hello.call);
        }
        calls.dedup();
        self.past.extend(calls.into_iter().map(|call| (call, error.clone())));
        self.past.drain(..self.past.len().saturating_sub(PAST_CALLS_REMEMBERED));
    }

    /// The trainers of a call that have not come. `None` if it has been called off.
    fn lacking(&self, call: Ticket) -> Option<Vec<usize>> {
        let hellos = self.greeted.iter().map(|one| &one.hello).filter(|hello| hello.call == call);
        let offers: Vec<_> =
            hellos.map(|hello| hello.offer.as_ref().ok()).collect::<Option<_>>()?;
        let mut ranks = Vec::from_iter(offers.iter().map(|offer| offer.rank));
        ranks.sort_unstable();
        let all = 0..offers.first()?.trainers;
        Some(all.filter(|rank| ranks.binary_search(rank).is_err()).collect())
    }

    fn missing(&self) -> Error {
        let who = match self.greeted.last().and_then(|caller| self.lacking(caller.hello.call)) {
            Some(ranks) => format!("trainers {ranks:?} did not send"),
            None => "no trainer sent".to_owned(),
        };
        ErrorKind::TimedOut.because(format!(
            "{who} in time. Every trainer must send at the same time, under the same name, to as many \
             workers as there are, and be able to reach {}",
            self.listener.address.tcp
        ))
    }
}

impl Caller {
    /// Fails if this trainer has given its call up.
    fn check_is_on(&mut self) -> Result<()> {
        if let Err(failure) = &self.hello.offer {
            return Err(failure.clone().of(&self.link.peer));
        }
        match self.link.try_hear(LONGEST_HELLO)? {
            None => Ok(()),
            Some(Reply::Failed(failure)) => Err(failure.of(&self.link.peer)),
            Some(_) => Err(self.link.is_confused()),
        }
    }
}

/// The error for a call that has a lower ticket than another into the same worker.
pub fn taken_over() -> Error {
    invalid(
        "another sync into these weights has taken over. Leave it to that one, or sync again afterwards",
    )
}

fn cannot_listen(cause: io::Error) -> Error {
    let advice = "Check the limits on open files and processes, and that this host has the address";
    ErrorKind::Other.because(format!("cannot listen for the trainers: {cause}. {advice}"))
}
