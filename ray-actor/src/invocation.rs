//! One call, as the callee sees it.

use std::any::Any;
use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};

use deadline::waits;

use crate::call::Header;
use crate::envelope::{self, Cargo, Encoded, MSGPACK_NIL};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::line::Caller;
use crate::object::{self, Object};
use crate::object_ref::{ObjectRef, typed};
use crate::ray::Ray;
use crate::value::Value;
use crate::{carrier, failure};

/// The user's actor value, wrapped in the lock that its methods take.
static ACTOR: OnceLock<Box<dyn Any + Send + Sync>> = OnceLock::new();
/// Why no call can succeed. The process stays up to tell each caller, since Ray would lose the text
/// if it ended.
static REFUSAL: OnceLock<Error> = OnceLock::new();

/// Every constructor, method and remote function of this program.
#[linkme::distributed_slice]
pub static REGISTRY: [Entry];

/// The constructor of an empty actor, in which one function runs. It ignores its arguments.
pub(crate) const FUNCTION_HOST: &str = "ray_actor::function_host";

#[linkme::distributed_slice(REGISTRY)]
static FUNCTION_HOST_ENTRY: Entry =
    Entry { name: FUNCTION_HOST, kind: Kind::Constructor, run: |call| call.become_actor(()) };

/// The method by which Python learns that an actor's constructor has ended.
pub(crate) static READY: Entry =
    Entry { name: "__ray_ready__", kind: Kind::Method, run: |call| call.reply(()) };

#[derive(Debug)]
pub struct Entry {
    pub name: &'static str,
    pub kind: Kind,
    pub run: fn(&Invocation) -> Result<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Constructor,
    Method,
    Function,
}

/// Python sends and expects plain msgpack, with no envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Language {
    Rust,
    Python,
    /// Python through our package, which can send and fetch cargo.
    PythonPackage,
}

#[derive(Debug)]
pub struct Invocation<'a> {
    language: Language,
    /// What the caller's [`Route`](crate::object::Route) sent ahead.
    instructions: Vec<u8>,
    caller: Option<Arc<Caller>>,
    /// Ray's arguments for each parameter.
    arguments: Vec<&'a [&'a [u8]]>,
}

/// Two items can have one name if they stand inside different functions of one module.
pub(crate) fn check_names() -> Result<()> {
    let mut names = HashSet::new();
    let Some(twice) = REGISTRY.iter().find(|entry| !names.insert(entry.name)) else {
        return Ok(());
    };
    Err(ErrorKind::InvalidInput
        .because(format!("this program has two remote items named {}. Rename one", twice.name)))
}

impl Entry {
    /// `Class::method`, unless another module has the same.
    pub(crate) fn python_name(&self) -> Option<&'static str> {
        let short = |name: &'static str| {
            &name[name.rmatch_indices("::").nth(1).map_or(0, |(at, _)| at + 2)..]
        };
        let namesakes = REGISTRY.iter().filter(|entry| short(entry.name) == short(self.name));
        (namesakes.count() == 1).then(|| short(self.name))
    }
}

pub(crate) fn refuse_all(error: Error) {
    let _ = REFUSAL.set(error);
}

/// Makes the call, and gives the reply.
pub(crate) fn run(
    entry: &Entry,
    language: Language,
    arguments: &[&[u8]],
    before_new: fn() -> Result<()>,
) -> Result<Vec<u8>> {
    let outcome = guarded(entry, || {
        let call = Invocation::new(entry, language, arguments)?;
        if let Some(refusal) = REFUSAL.get() {
            return Err(refusal.clone());
        }
        if entry.kind == Kind::Constructor {
            before_new()?;
        }
        let _span = tracing::debug_span!("call", name = entry.name).entered();
        let _running = waits::begin(format!("its own call of {} to end", entry.name));
        (entry.run)(&call)
    });
    if entry.kind == Kind::Constructor {
        outcome.map(drop).unwrap_or_else(refuse_all);
        return Ok(vec![MSGPACK_NIL]);
    }
    outcome
}

/// Runs a function for the [line](crate::line), whatever else the actor is doing.
pub(crate) fn run_at_once(name: &str, arguments: &[&[u8]]) -> Vec<u8> {
    let entry = REGISTRY.iter().find(|entry| entry.kind == Kind::Function && entry.name == name);
    let Some(entry) = entry else {
        return failure::write(&ErrorKind::WrongProgram.because(format!("there is no {name}")));
    };
    let arguments = arguments.chunks(1).collect();
    let call =
        Invocation { language: Language::Rust, instructions: Vec::new(), caller: None, arguments };
    guarded(entry, || (entry.run)(&call)).unwrap_or_else(|error| failure::write(&error))
}

fn guarded(entry: &Entry, work: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    outcome.unwrap_or_else(|panic| Err(panicked(&*panic))).map_err(|error| error.during(entry.name))
}

fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    ErrorKind::Panicked.because(format!("panicked: {text}"))
}

impl<'a> Invocation<'a> {
    /// Fails if the call has been cancelled.
    fn new(entry: &Entry, language: Language, all: &'a [&'a [u8]]) -> Result<Self> {
        let (Language::Rust, [header, rest @ ..]) = (language, all) else {
            let (language, all) = match all {
                [envelope::PYTHON_PACKAGES_CALL, rest @ ..] => (Language::PythonPackage, rest),
                _ => (Language::Python, all),
            };
            let arguments = all.chunks(1).collect();
            return Ok(Self { language, instructions: Vec::new(), caller: None, arguments });
        };
        let other_build = |_| ErrorKind::WrongProgram.because("the caller is another build");
        let Header { ticket, instructions, widths } =
            envelope::decode(&envelope::open(header)?.payload).map_err(other_build)?;

        let mut caller = None;
        if let Some((ticket, ray)) = ticket.zip(Ray::current()) {
            let connection = ray.connection();
            let is_in_actor = entry.kind != Kind::Function || ACTOR.get().is_some();
            let actor = if is_in_actor { connection.native.own_actor()? } else { None };
            caller = Some(connection.line.admit(ticket, actor).ok_or_else(|| {
                rest.iter().for_each(|argument| discard(argument));
                object::cancelled()
            })?);
        }
        let mut rest = rest;
        let arguments = widths.into_iter().map_while(|width| rest.split_off(..width)).collect();
        Ok(Self { language, instructions, caller, arguments })
    }

    pub fn expect_arguments(&self, expected: usize) -> Result<()> {
        match self.arguments.len() {
            given if given == expected => Ok(()),
            given => {
                Err(ErrorKind::InvalidInput
                    .because(format!("takes {expected} arguments, not {given}")))
            }
        }
    }

    pub fn argument<T: Value>(&self, index: usize) -> Result<T> {
        let bytes =
            self.arguments.get(index).and_then(|all| all.first()).copied().unwrap_or_default();
        let unreadable = |cause: Cause| carrier::report(ErrorKind::InvalidInput, &*cause);
        let unpack = |encoded: Encoded| {
            T::unpack(if T::FETCHES { encoded.fetched()? } else { encoded }).map_err(unreadable)
        };
        let value = match self.language {
            Language::Rust => envelope::open(bytes).and_then(unpack),
            Language::PythonPackage => {
                envelope::open_bare(bytes).map(envelope::open_from_python).and_then(unpack)
            }
            Language::Python => envelope::open_bare(bytes)
                .and_then(|bytes| T::from_python(bytes).map_err(unreadable)),
        };
        value.map_err(|error| error.of_an_argument().during(format!("argument {}", index + 1)))
    }

    /// Their cargo is fetched now, since the caller may free it once this call has ended.
    pub fn refs<T>(&self, index: usize) -> Result<Vec<ObjectRef<T>>> {
        let ray = Ray::current().filter(|_| self.language == Language::Rust);
        let ray = ray
            .ok_or_else(|| ErrorKind::InvalidInput.because("only Rust can pass a list of refs"))?;
        let arrive = |bytes: &&[u8]| {
            let outcome = envelope::open(bytes).and_then(Encoded::fetched);
            typed(Ok(Object::settled(ray.connection(), outcome, None)))
        };
        Ok(self.arguments.get(index).copied().unwrap_or_default().iter().map(arrive).collect())
    }

    pub fn reply(&self, output: impl Value) -> Result<Vec<u8>> {
        let unwritable = |cause: Cause| carrier::report(ErrorKind::Failed, &*cause);
        let send = |packed: Result<Encoded, Cause>| {
            let mut encoded = packed.map_err(unwritable)?;
            if let Cargo::Here(load) = &encoded.cargo {
                let caller = self.caller.as_ref();
                let sent = carrier::with(|one| one.send(load, &self.instructions, caller));
                encoded.cargo = Cargo::At(sent?);
            }
            Ok(encoded)
        };
        let reply = match self.language {
            Language::Rust => send(output.pack()).and_then(|sent| envelope::seal(&sent)),
            Language::Python => output.for_python().map_err(unwritable),
            Language::PythonPackage => send(output.pack()).map(envelope::seal_for_python),
        };
        reply.map_err(|error| error.of_the_callee().during("sending the result"))
    }

    pub fn become_actor(&self, actor: impl Any + Send + Sync) -> Result<Vec<u8>> {
        let _ = ACTOR.set(Box::new(actor));
        Ok(Vec::new())
    }

    pub fn actor<A: Any>(&self) -> Result<&'static A> {
        let actor = ACTOR.get().and_then(|actor| actor.downcast_ref());
        actor.ok_or_else(|| ErrorKind::InvalidInput.because("the actor is of another type"))
    }
}

fn discard(argument: &[u8]) {
    if let (Ok(encoded), Some(carrier)) = (envelope::open(argument), carrier::installed())
        && let Cargo::At(location) = encoded.cargo
    {
        carrier.discard(&location);
    }
}
