//! A worker's wait for the offers of all the trainers of one call.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use uuid::Uuid;

use super::link::{self, Address, Link, Listener};
use super::message::{Hello, Offer, Reply, Request};
use super::watch::{TICK, Watch};
use crate::{Error, ErrorKind, Result};

/// A caller that has not shown its token within these is a stranger.
const TIME_TO_GREET: Duration = Duration::from_secs(30);
const LONGEST_HELLO: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Arrivals {
    listener: Listener,
    /// Links that have yet to say hello, each with the time at which it was taken.
    silent: Vec<(Link, Instant)>,
    /// In the order of their coming. Those of a driver's later call stay from one call to the next.
    greeted: Vec<(Hello, Link)>,
    /// Its slower trainers may still call.
    past_call: Option<Uuid>,
}

impl Arrivals {
    pub(super) fn new(host: &str) -> Result<Self> {
        let listener = Listener::new(host).map_err(cannot_listen)?;
        Ok(Self { listener, silent: Vec::new(), greeted: Vec::new(), past_call: None })
    }

    pub(super) fn address(&self) -> Address {
        self.listener.address
    }

    /// Gives each trainer's offer and link, by rank. With `only`, no other call will do. `meanwhile`
    /// runs now and then.
    pub(super) fn gather(
        &mut self,
        only: Option<Uuid>,
        give_up: Instant,
        watch: &Watch,
        mut meanwhile: impl FnMut() -> Result<()>,
    ) -> Result<Vec<(Offer, Link)>> {
        let is_wanted = |hello: &Hello| only.is_none_or(|call| call == hello.call);
        self.greeted.retain(|(_, link)| !link.has_ended());
        let mut gather = || loop {
            self.greet()?;
            if let Some(call) = self.whole_call(is_wanted) {
                return Ok(call);
            }
            for (hello, link) in self.greeted.iter_mut().filter(|(hello, _)| is_wanted(hello)) {
                check_is_on(hello, link)?;
            }
            watch.check()?;
            if Instant::now() >= give_up {
                return Err(self.missing(is_wanted));
            }
            meanwhile()?;
            let greeted = self.greeted.iter().filter(|(hello, _)| is_wanted(hello));
            let links =
                greeted.map(|(_, link)| link).chain(self.silent.iter().map(|(link, _)| link));
            let sockets =
                links.map(Link::as_fd).chain(self.listener.sockets.iter().map(AsFd::as_fd));
            link::wait_for(sockets, PollFlags::IN, TICK);
        };
        let call = gather().inspect_err(|error: &Error| {
            for (hello, link) in self.greeted.extract_if(.., |(hello, _)| is_wanted(hello)) {
                link.say_in_parting(&Request::Failed(error.into()));
                self.past_call = Some(hello.call);
            }
        })?;
        self.past_call = Some(call);
        let own = self.greeted.extract_if(.., |(hello, _)| hello.call == call);
        let mut offers =
            Vec::from_iter(own.filter_map(|(hello, link)| Some((hello.offer.ok()?, link))));
        offers.sort_by_key(|(offer, _)| offer.rank);
        Ok(offers)
    }

    /// Takes the new links, and their hellos.
    fn greet(&mut self) -> Result<()> {
        while let Some(link) = self.listener.accept().map_err(cannot_listen)? {
            self.silent.push((link, Instant::now()));
        }
        for (mut link, taken) in std::mem::take(&mut self.silent) {
            match link.try_hear::<Hello>(LONGEST_HELLO) {
                Ok(None) if taken.elapsed() < TIME_TO_GREET => self.silent.push((link, taken)),
                // A call that ended before this one began is none of its business.
                Ok(Some(hello)) if hello.token == self.address().token && !link.has_ended() => {
                    if self.past_call == Some(hello.call) {
                        let error =
                            ErrorKind::Other.because("it has left this call. See its error");
                        link.say_in_parting(&Request::Failed((&error).into()));
                        continue;
                    }
                    let rank = hello.offer.as_ref().map(|offer| format!("trainer {}", offer.rank));
                    link.peer = rank.unwrap_or_else(|_| "the trainers' call".into());
                    self.greeted.push((hello, link));
                }
                _ => (),
            }
        }
        Ok(())
    }

    /// The latest call of which every trainer has come.
    fn whole_call(&self, is_wanted: impl Fn(&Hello) -> bool) -> Option<Uuid> {
        let hellos = self.greeted.iter().map(|(hello, _)| hello).filter(|hello| is_wanted(hello));
        let mut calls = Vec::from_iter(hellos.map(|hello| hello.call));
        calls.dedup();
        calls.into_iter().rfind(|&call| self.lacking(call).is_some_and(|ranks| ranks.is_empty()))
    }

    /// The trainers of a call that have not come. `None` if it has been called off.
    fn lacking(&self, call: Uuid) -> Option<Vec<usize>> {
        let hellos = self.greeted.iter().filter(|(hello, _)| hello.call == call);
        let offers: Vec<_> =
            hellos.map(|(hello, _)| hello.offer.as_ref().ok()).collect::<Option<_>>()?;
        let mut ranks = Vec::from_iter(offers.iter().map(|offer| offer.rank));
        ranks.sort_unstable();
        Some(
            (0..offers.first()?.trainers)
                .filter(|rank| ranks.binary_search(rank).is_err())
                .collect(),
        )
    }

    fn missing(&self, is_wanted: impl Fn(&Hello) -> bool) -> Error {
        let last = self.greeted.iter().rfind(|(hello, _)| is_wanted(hello));
        let who = match last.and_then(|(hello, _)| self.lacking(hello.call)) {
            Some(ranks) => format!("trainers {ranks:?} did not send"),
            None => "no trainer sent".to_owned(),
        };
        ErrorKind::TimedOut.because(format!(
            "{who} in time. Every trainer must send at the same time, under the same name, to as many \
             workers as there are, and be able to reach {}",
            self.address().tcp
        ))
    }
}

/// Fails if this trainer has given its call up.
fn check_is_on(hello: &Hello, link: &mut Link) -> Result<()> {
    if let Err(failure) = &hello.offer {
        return Err(failure.clone().of(&link.peer));
    }
    match link.try_hear(LONGEST_HELLO)? {
        None => Ok(()),
        Some(Reply::Failed(failure)) => Err(failure.of(&link.peer)),
        Some(_) => Err(link.is_confused()),
    }
}

fn cannot_listen(cause: std::io::Error) -> Error {
    let advice = "Check the limit on open files, and that this host has the address";
    ErrorKind::Other.because(format!("cannot listen for the trainers: {cause}. {advice}"))
}
