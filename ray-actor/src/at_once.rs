//! Reaching an actor while it is busy, by the [line](crate::line).

use std::time::Duration;
use std::{fmt, io};

use serde_bytes::ByteBuf;

use crate::call::Call;
use crate::envelope;
use crate::error::{ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::line::Question;
use crate::object_ref::ObjectRef;
use crate::records::ActorState;
use crate::remote::Remote;
use crate::value::{Argument, Value};

/// Something that an actor is waiting for. It prints as a sentence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Waiting {
    /// In words for people, such as `all_reduce on rank 1 of 2 in group "trainers"`.
    pub what: String,
    /// For how long so far.
    pub elapsed: Duration,
}

impl ActorHandle {
    /// What the actor is doing now, even if it is blocked: the call that it runs, and then what
    /// that waits for, such as a collective, the store or a ref. An idle actor gives nothing.
    pub fn waiting_for(&self) -> Result<Vec<Waiting>> {
        let waits = run_at_once(current_waits::remote(), self)?.into_iter();
        Ok(waits.map(|(what, elapsed)| Waiting { what, elapsed }).collect())
    }
}

#[ray_actor_macros::remote]
fn current_waits() -> Vec<(String, Duration)> {
    deadline::waits::current()
}

/// Runs a function in the actor now, on another thread than its calls. The function must be quick
/// and harmless to repeat, and takes only plain values.
pub fn run_at_once<T: Value>(function: Remote<ObjectRef<T>>, actor: &ActorHandle) -> Result<T> {
    let answer = actor.connection().line.ask::<ByteBuf>(actor.id(), &question(&function.call)?);
    let encoded = envelope::open(&answer.map_err(|error| out_of_reach(actor, &error))?)?;
    T::unpack(encoded).map_err(|cause| ErrorKind::Other.because(cause.to_string()))
}

/// Like [`run_at_once`], but does not wait, so later calls may run first. If the actor is out of
/// reach, the function takes its turn among the actor's calls instead.
pub fn run_soon(function: Remote<ObjectRef<()>>, actor: &ActorHandle) {
    let Ok(question) = question(&function.call) else { return drop(function.run_in(actor)) };
    let own = actor.clone();
    actor.connection().line.post(actor.id(), question, move || drop(function.run_in(&own)));
}

fn question(call: &Call) -> Result<Question> {
    let seal = |argument: &Argument| match argument {
        Argument::Value(encoded) => envelope::seal(encoded.as_ref().map_err(Clone::clone)?),
        _ => Err(ErrorKind::InvalidInput.because("a ref can't be passed out of turn")),
    };
    let sealed = call.rust_arguments().iter().map(|one| seal(one).map(ByteBuf::from));
    Ok(Question::Run(call.callee.function.clone(), sealed.collect::<Result<_>>()?))
}

fn out_of_reach(actor: &ActorHandle, error: &io::Error) -> crate::error::Error {
    let (kind, problem) = match actor.status().map(|status| status.state) {
        Err(error) => return error,
        Ok(ActorState::Dead) => (ErrorKind::ActorDied, "has died".to_owned()),
        Ok(ActorState::Restarting) => {
            (ErrorKind::ActorDied, "is restarting. Wait for `ready`".to_owned())
        }
        Ok(ActorState::Starting) if error.kind() == io::ErrorKind::NotConnected => (
            ErrorKind::Connection,
            "has not started: it waits for its arguments, or for resources that others hold"
                .to_owned(),
        ),
        Ok(_) => (
            ErrorKind::Connection,
            format!(
                "is out of reach ({error}). It must be a Rust actor that has begun a call from this \
                 process. Check that it isn't frozen, and that no firewall stands between the nodes"
            ),
        ),
    };
    kind.because(format!("actor {} {problem}", actor.id()))
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "has waited {:.1?} for {}", self.elapsed, self.what)
    }
}
