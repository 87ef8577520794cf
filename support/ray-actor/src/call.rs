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
    Stored(Arc<Object>),
}

/// A call that Ray has taken.
pub(crate) struct Submitted {
    pub(crate) id: Id,
    pub(crate) needs: Vec<Arc<Object>>,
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
        let Submitted { id, needs } = self.submit(session, target, reader, ticket)?;
        let result = Reference::new(session, id);
        needs.iter().for_each(|argument| argument.add_reader(&result));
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
        let mut needs = Vec::new();
        let submit = |passed: &[Passed]| session.native.submit(target, &callee, passed);
        let id = match arguments {
            Arguments::Rust(arguments) => prepare(session, ticket, arguments, reader, &mut needs)
                .and_then(|all| submit(&all.iter().map(Prepared::passed).collect::<Vec<_>>())),
            Arguments::Python(values) => values.and_then(|values| {
                // Python takes a keyword before each argument, and this one stands for none.
                let keyword = || Passed::Value { bytes: b"__RAY_DUMMY__", metadata: "RAW" };
                let pairs = values
                    .iter()
                    .map(|bytes| [keyword(), Passed::Value { bytes, metadata: "XLANG" }]);
                submit(&pairs.flatten().collect::<Vec<_>>())
            }),
        };
        Ok(Submitted { id: id.map_err(|error| error.during(&callee.function))?, needs })
    }
}

/// Also adds every argument that is an object to `needs`.
fn prepare(
    session: &Arc<Session>,
    ticket: &[u8],
    arguments: Vec<Argument>,
    reader: Option<&ActorHandle>,
    needs: &mut Vec<Arc<Object>>,
) -> Result<Vec<Prepared>> {
    let failed = |cause: &dyn std::fmt::Display| {
        ErrorKind::ArgumentFailed.because(format!("an argument failed: {cause}"))
    };
    let mut prepared = vec![Prepared::Inline(envelope::seal(Ok(ticket)))];
    for argument in arguments {
        prepared.push(match argument {
            Argument::Value(Ok(bytes)) if bytes.len() > LARGEST_INLINE => {
                Prepared::Stored(Object::new(Reference::put(session, &bytes)?, "put", None, None))
            }
            Argument::Value(bytes) => Prepared::Inline(bytes?),
            Argument::Object(Ok(object)) if Arc::ptr_eq(&object.reference.session, session) => {
                Prepared::Stored(object)
            }
            Argument::Object(Ok(_)) => return Err(failed(&"it is a ref of an earlier connection")),
            Argument::Object(Err(error)) => return Err(failed(&error)),
        });
    }
    // Deliveries start only now, so that none is made for a call that is then refused.
    for argument in &mut prepared {
        let Prepared::Stored(object) = argument else { continue };
        needs.push(Arc::clone(object));
        if let Some(route) = &object.route {
            *object =
                route.deliver(object.without_route(), reader).map_err(|cause| failed(&cause))?;
        }
    }
    Ok(prepared)
}

impl Prepared {
    fn passed(&self) -> Passed<'_> {
        match self {
            Self::Inline(bytes) => Passed::Value { bytes, metadata: "" },
            Self::Stored(object) => Passed::Object(&object.reference.id),
        }
    }
}
