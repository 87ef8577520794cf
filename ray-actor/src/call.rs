//! Hands a call and its arguments to Ray.

use std::sync::Arc;

use crate::native::{Callee, Id, Passed, Target};
use crate::object::{Object, Reference};
use crate::session::Session;
use crate::value::Argument;
use crate::{ActorHandle, ErrorKind, Result, envelope};

/// Larger arguments go through Ray's store, as Python's do.
const LARGEST_INLINE: usize = 100 * 1024;

/// What is called, with what.
#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) callee: Callee,
    pub(crate) arguments: Arguments,
}

#[derive(Debug)]
pub(crate) enum Arguments {
    Rust(Vec<Argument>),
    /// Each in Ray's cross-language form.
    Python(Result<Vec<Vec<u8>>>),
}

enum Prepared {
    Inline(Vec<u8>),
    Stored(Arc<Reference>),
}

/// A call that Ray has taken.
pub(crate) struct Submitted {
    pub(crate) id: Id,
    /// The arguments whose data travels outside Ray, and must last until the call has read it.
    pub(crate) routed: Vec<Arc<Object>>,
}

impl Call {
    pub(crate) fn rust(name: &str, arguments: Vec<Argument>) -> Self {
        let callee = Callee { function: name.to_owned(), ..Callee::default() };
        Self { callee, arguments: Arguments::Rust(arguments) }
    }

    /// Submits a call that has a result, and gives the reference to that.
    pub(crate) fn start(
        self,
        session: &Arc<Session>,
        target: Target,
        reader: Option<&ActorHandle>,
        ticket: &[u8],
    ) -> Result<Arc<Reference>> {
        let Submitted { id, routed } = self.submit(session, target, reader, ticket)?;
        let result = Reference::new(session, id);
        routed.iter().for_each(|argument| argument.add_reader(&result));
        Ok(result)
    }

    pub(crate) fn submit(
        self,
        session: &Arc<Session>,
        target: Target,
        reader: Option<&ActorHandle>,
        ticket: &[u8],
    ) -> Result<Submitted> {
        let Self { callee, arguments } = self;
        let mut routed = Vec::new();
        let submit = |passed: &[Passed]| session.native.submit(target, &callee, passed);
        let id = match arguments {
            Arguments::Rust(arguments) => {
                let ticket = Ok(Prepared::Inline(envelope::seal(Ok(ticket))));
                let rest =
                    arguments.into_iter().map(|one| prepare(session, one, reader, &mut routed));
                let prepared: Result<Vec<_>> = std::iter::once(ticket).chain(rest).collect();
                prepared
                    .and_then(|all| submit(&all.iter().map(Prepared::passed).collect::<Vec<_>>()))
            }
            Arguments::Python(values) => values.and_then(|values| {
                // Python takes a keyword before each argument, and this one stands for none.
                let keyword = || Passed::Value { bytes: b"__RAY_DUMMY__", metadata: "RAW" };
                let pairs = values
                    .iter()
                    .map(|bytes| [keyword(), Passed::Value { bytes, metadata: "XLANG" }]);
                submit(&pairs.flatten().collect::<Vec<_>>())
            }),
        };
        Ok(Submitted { id: id.map_err(|error| error.during(&callee.function))?, routed })
    }
}

fn prepare(
    session: &Arc<Session>,
    argument: Argument,
    reader: Option<&ActorHandle>,
    routed: &mut Vec<Arc<Object>>,
) -> Result<Prepared> {
    let failed = |cause: &dyn std::fmt::Display| {
        ErrorKind::ArgumentFailed.because(format!("an argument failed: {cause}"))
    };
    let object = match argument {
        Argument::Value(Ok(bytes)) if bytes.len() > LARGEST_INLINE => {
            return Reference::put(session, &bytes).map(Prepared::Stored);
        }
        Argument::Value(bytes) => return bytes.map(Prepared::Inline),
        Argument::Object(object) => object.map_err(|error| failed(&error))?,
    };
    if !Arc::ptr_eq(&object.reference.session, session) {
        return Err(failed(&"it is a ref of an earlier connection"));
    }
    let Some(route) = &object.route else {
        return Ok(Prepared::Stored(Arc::clone(&object.reference)));
    };
    let delivered =
        route.deliver(object.without_route(), reader).map_err(|cause| failed(&cause))?;
    routed.push(object);
    Ok(Prepared::Stored(Arc::clone(&delivered.reference)))
}

impl Prepared {
    fn passed(&self) -> Passed<'_> {
        match self {
            Self::Inline(bytes) => Passed::Value { bytes, metadata: "" },
            Self::Stored(reference) => Passed::Object(&reference.id),
        }
    }
}
