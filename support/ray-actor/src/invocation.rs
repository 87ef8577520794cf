//! One call, as the callee sees it.

use std::any::Any;
use std::collections::HashSet;
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use crate::envelope;
use crate::error::{Error, ErrorKind, Result};
use crate::process::PROCESS;
use crate::value::Value;

/// Every constructor, method and remote function of this program.
#[linkme::distributed_slice]
pub static REGISTRY: [Entry];

/// The constructor of an empty actor, in which one function runs. It ignores its arguments.
pub(crate) const FUNCTION_HOST: &str = "ray_actor::function_host";

#[linkme::distributed_slice(REGISTRY)]
static FUNCTION_HOST_ENTRY: Entry =
    Entry { name: FUNCTION_HOST, kind: Kind::Constructor, run: |call| call.become_actor(()) };

const MSGPACK_NIL: u8 = 0xc0;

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
pub(crate) enum Caller {
    Rust,
    Python,
}

#[derive(Debug)]
pub struct Invocation<'a> {
    /// What the caller's [`Route`](crate::object::Route) sent ahead. Python sends none.
    instructions: Option<&'a [u8]>,
    arguments: &'a [&'a [u8]],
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

pub(crate) fn refuse_all_if(check: Result<()>) {
    if let Err(error) = check {
        let _ = PROCESS.refusal.set(error);
    }
}

/// Makes the call, and gives the reply. A Rust caller's failures travel inside that, so only a
/// Python caller is given an `Err`.
pub(crate) fn run(
    entry: &Entry,
    caller: Caller,
    arguments: &[&[u8]],
    before_new: fn() -> Result<()>,
) -> Result<Vec<u8>> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        if let Some(refusal) = PROCESS.refusal.get() {
            return Err(refusal.clone());
        }
        if entry.kind == Kind::Constructor {
            before_new()?;
        }
        let call = match (caller, arguments) {
            (Caller::Rust, [instructions, arguments @ ..]) => {
                Invocation { instructions: Some(envelope::open(instructions)?), arguments }
            }
            _ => Invocation { instructions: None, arguments },
        };
        (entry.run)(&call)
    }));
    let outcome = outcome.unwrap_or_else(|panic| Err(panicked(&*panic)));
    match (entry.kind, caller) {
        (Kind::Constructor, _) => {
            refuse_all_if(outcome.map(drop).map_err(|error| error.during(entry.name)));
            Ok(vec![MSGPACK_NIL])
        }
        (_, Caller::Python) => outcome.map_err(|error| error.during(entry.name)),
        (_, Caller::Rust) => {
            Ok(envelope::seal(outcome.map_err(|error| error.during(entry.name)).as_deref()))
        }
    }
}

fn panicked(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    ErrorKind::Panicked.because(format!("panicked: {text}"))
}

impl Invocation<'_> {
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
        let failed = |cause: &dyn Display| {
            ErrorKind::ArgumentFailed.because(format!("argument {} failed: {cause}", index + 1))
        };
        let payload = self.arguments.get(index).copied().unwrap_or_default();
        let open = if self.instructions.is_some() { envelope::open } else { envelope::open_bare };
        let payload = open(payload).map_err(|error| failed(&error))?;
        T::decode(payload).map_err(|cause| failed(&cause))
    }

    pub fn failed(&self, error: impl Display) -> Error {
        ErrorKind::Failed.because(format!("{error:#}"))
    }

    pub fn reply(&self, output: impl Value) -> Result<Vec<u8>> {
        output
            .encode(self.instructions)
            .map_err(|cause| self.failed(format!("cannot send the result: {cause}")))
    }

    pub fn become_actor(&self, actor: impl Any + Send + Sync) -> Result<Vec<u8>> {
        let _ = PROCESS.actor.set(Box::new(actor));
        Ok(Vec::new())
    }

    pub fn actor<A: Any>(&self) -> Result<&'static A> {
        let actor = PROCESS.actor.get().and_then(|actor| actor.downcast_ref());
        actor.ok_or_else(|| ErrorKind::InvalidInput.because("the actor is of another type"))
    }
}
