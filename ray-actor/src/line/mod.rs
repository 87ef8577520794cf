//! The *line*: a way to reach an actor that does not wait for the actor's turn.
//!
//! Ray queues a call behind the actor's earlier ones. That is too late to free what those calls
//! need room for, to cancel one, or to ask why it is stuck. So each process listens on a port.
//!
//! 1. Every call has a [`Ticket`], with the caller's address and a number that rises.
//! 2. Before an actor starts a caller's first call, it *greets* the caller with its own address.
//!    The answer lists the calls that were cancelled meanwhile. A process that runs functions gets
//!    no news otherwise, so it also asks about each later call.
//! 3. From then on the caller can ask the actor directly. A restarted actor greets again.
//!
//! A firewall may block all this. So nothing that is needed for a right result depends on the line
//! alone, and a caller counts as gone only if it has answered before.

mod caller;
mod socket;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::caller::Caller;
use self::socket::{Address, Link, Listener};
use crate::envelope::{decode, encode};
use crate::ids::ActorId;
use crate::reference::Reference;

/// For each step of a question. A process that is not frozen answers at once.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a thread and its connection wait for another message to the same actor.
const LINGER: Duration = Duration::from_secs(2);

/// Runs the function of this name with these sealed arguments, and gives its sealed outcome.
pub(crate) type Runner = fn(&str, &[&[u8]]) -> Vec<u8>;

/// Names one call.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ticket {
    caller: Address,
    pub(crate) number: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    /// With an actor's own address. The answer is the numbers of its cancelled calls.
    Greet(Option<(ActorId, Address)>),
    /// The answer is whether the call of this number is cancelled.
    IsCancelled(u64),
    /// The answer is whether the call had not started.
    Skip(Ticket),
    /// With a function's name and sealed arguments. The answer is its sealed outcome.
    Run(String, Vec<ByteBuf>),
}

#[derive(Default)]
pub(crate) struct Line {
    own: Weak<Self>,
    host: String,
    /// Only in one of Ray's worker processes.
    runner: Option<Runner>,
    listener: OnceLock<Option<Listener>>,
    last_number: AtomicU64,
    /// This process's cancelled calls, until their turn has passed.
    cancelled: Mutex<HashMap<u64, Cancelled>>,
    actors: Mutex<HashMap<ActorId, Greeter>>,
    callers: Mutex<HashMap<Address, Arc<Caller>>>,
}

struct Cancelled {
    actor: Option<ActorId>,
    /// Its result, if this process has settled that ahead of Ray. The call may still reach a
    /// restarted actor, so it is forgotten only once Ray has a result too.
    settled: Option<Arc<Reference>>,
}

/// An actor that has greeted this process.
struct Greeter {
    address: Address,
    /// To the thread that is delivering messages to it, if there is one.
    outbox: Option<Sender<Message>>,
}

/// A question, and what to do if it gets no answer.
type Message = (Question, Box<dyn FnOnce() + Send>);

impl Line {
    pub(crate) fn new(host: &str, runner: Option<Runner>) -> Arc<Self> {
        Arc::new_cyclic(|own| Self {
            own: own.clone(),
            host: host.into(),
            runner,
            ..Self::default()
        })
    }

    /// For a new call. There is none if this process can't listen.
    pub(crate) fn ticket(&self) -> Option<Ticket> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        Some(Ticket { caller: self.address()?, number })
    }

    /// In the callee: gives the caller, or `None` if it has cancelled this call.
    pub(crate) fn admit(&self, ticket: Ticket, actor: Option<ActorId>) -> Option<Arc<Caller>> {
        let caller = self.caller(ticket.caller);
        caller.greet(|| actor.zip(self.address()));
        if actor.is_none() {
            caller.ask_about(ticket.number);
        }
        caller.start(ticket.number).then_some(caller)
    }

    /// Keeps a call from starting. Says whether its actor has confirmed that it had not. If not,
    /// call [`Line::forget_cancelled`] once the result is ready.
    pub(crate) fn cancel(
        &self,
        ticket: Ticket,
        actor: Option<ActorId>,
        result: &Arc<Reference>,
    ) -> bool {
        let mut cancelled = self.cancelled.lock();
        if cancelled.len() == cancelled.capacity() {
            cancelled
                .retain(|_, call| !call.settled.as_ref().is_some_and(|one| one.is_ready_in_ray()));
            let kept = cancelled.len();
            cancelled.reserve(kept);
        }
        // In this order, a greeting either sees the number or has left the actor's address.
        cancelled.insert(ticket.number, Cancelled { actor, settled: None });
        drop(cancelled);
        let skip = |actor| self.ask(actor, &Question::Skip(ticket)).unwrap_or(false);
        let is_confirmed = actor.is_some_and(skip);
        if is_confirmed {
            let settled = Some(Arc::clone(result));
            self.cancelled.lock().insert(ticket.number, Cancelled { actor, settled });
        }
        is_confirmed
    }

    pub(crate) fn forget_cancelled(&self, ticket: Ticket) {
        let mut cancelled = self.cancelled.lock();
        // A second cancel may have been confirmed since.
        if cancelled.get(&ticket.number).is_some_and(|call| call.settled.is_none()) {
            cancelled.remove(&ticket.number);
        }
    }

    /// Like [`Line::ask`] for a [`Question::Run`], but does not wait. It calls `otherwise` if the
    /// actor is out of reach.
    pub(crate) fn post(
        self: &Arc<Self>,
        actor: ActorId,
        question: Question,
        otherwise: impl FnOnce() + Send + 'static,
    ) {
        let mut actors = self.actors.lock();
        let outbox = actors.get_mut(&actor).map(|Greeter { address, outbox }| {
            outbox.get_or_insert_with(|| {
                let ((outbox, messages), line, address) =
                    (mpsc::channel(), Arc::clone(self), *address);
                let _ =
                    deadline::spawn("ray-line", move || line.deliver(actor, address, &messages));
                outbox
            })
        });
        let message: Message = (question, Box::new(otherwise));
        let unsent = match outbox {
            Some(outbox) => outbox.send(message).err().map(|unsent| unsent.0),
            None => Some(message),
        };
        drop(actors);
        unsent.into_iter().for_each(|(_, otherwise)| otherwise());
    }

    fn deliver(&self, actor: ActorId, address: Address, messages: &Receiver<Message>) {
        let mut link = Link::new(address);
        let mut send = |(question, otherwise): Message| {
            if question.ask::<ByteBuf>(&mut link, TIMEOUT).is_err() {
                otherwise();
                // Each of the rest would take as long to fail.
                messages.try_iter().for_each(|(_, otherwise)| otherwise());
            }
        };
        std::iter::from_fn(|| messages.recv_timeout(LINGER).ok()).for_each(&mut send);
        let mut actors = self.actors.lock();
        if let Some(greeter) = actors.get_mut(&actor).filter(|one| one.address == address) {
            greeter.outbox = None;
        }
        drop(actors);
        messages.try_iter().for_each(send);
    }

    /// Asks an actor that has greeted this process.
    pub(crate) fn ask<T: DeserializeOwned>(
        &self,
        actor: ActorId,
        question: &Question,
    ) -> io::Result<T> {
        let address = self.actors.lock().get(&actor).map(|greeter| greeter.address);
        let address = address.ok_or(io::ErrorKind::NotConnected)?;
        question.ask(&mut Link::new(address), TIMEOUT)
    }

    fn caller(&self, address: Address) -> Arc<Caller> {
        let mut callers = self.callers.lock();
        if !callers.contains_key(&address) {
            // The others may be long gone, and each would keep a descriptor.
            callers.values().for_each(|other| other.hang_up());
        }
        Arc::clone(callers.entry(address).or_insert_with(|| Caller::new(address)))
    }

    fn address(&self) -> Option<Address> {
        let listener = self.listener.get_or_init(|| {
            let line = self.own.clone();
            let answer = move |question: &[u8]| {
                line.upgrade().and_then(|line| line.answer(question)).unwrap_or_default()
            };
            let started = Listener::start(&self.host, answer);
            started.inspect_err(|error| tracing::warn!(%error, "cannot listen for actors")).ok()
        });
        listener.as_ref().map(|listener| listener.address)
    }

    fn answer(&self, question: &[u8]) -> Option<Vec<u8>> {
        match decode(question).ok()? {
            Question::Greet(None) => encode(&[0u64; 0]).ok(),
            Question::Greet(Some((actor, address))) => {
                // Dropping a predecessor's outbox only ends its thread.
                self.actors.lock().insert(actor, Greeter { address, outbox: None });
                let cancelled = self.cancelled.lock();
                let its = cancelled.iter().filter(|(_, call)| call.actor == Some(actor));
                encode(&its.map(|(number, _)| number).collect::<Vec<_>>()).ok()
            }
            Question::IsCancelled(number) => {
                encode(&self.cancelled.lock().contains_key(&number)).ok()
            }
            Question::Skip(ticket) => encode(&self.caller(ticket.caller).skip(ticket.number)).ok(),
            Question::Run(name, arguments) => {
                let arguments: Vec<&[u8]> = arguments.iter().map(|one| &one[..]).collect();
                encode(&ByteBuf::from(self.runner?(&name, &arguments))).ok()
            }
        }
    }
}

impl Question {
    fn ask<T: DeserializeOwned>(&self, link: &mut Link, timeout: Duration) -> io::Result<T> {
        let answer = link.ask(&encode(self).map_err(io::Error::other)?, timeout)?;
        decode(&answer).map_err(io::Error::other)
    }
}
