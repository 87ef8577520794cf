//! Hands a call and its arguments to Ray.

use std::sync::Arc;

use crate::connection::Connection;
use crate::envelope;
use crate::error::{ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::ids::Id;
use crate::native::{Callee, Passed, Target};
use crate::object::Object;
use crate::object_ref::{ObjectRef, typed};
use crate::reference::Reference;
use crate::value::{Argument, Value};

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
    /// The arguments that are objects, which must outlast the call.
    pub(crate) needs: Vec<Arc<Object>>,
}

impl Call {
    pub(crate) fn rust(name: &str, arguments: Vec<Argument>) -> Self {
        let callee = Callee { function: name.to_owned(), ..Callee::default() };
        Self { callee, arguments: Arguments::Rust(arguments) }
    }

    /// The arguments that are refs.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        let arguments = if let Arguments::Rust(all) = &self.arguments { &all[..] } else { &[] };
        arguments.iter().filter_map(|argument| match argument {
            Argument::Object(object) => object.as_ref().ok(),
            Argument::Value(_) => None,
        })
    }

    pub(crate) fn on_actor<T: Value>(self, actor: &ActorHandle) -> ObjectRef<T> {
        let (connection, id, name) = (actor.connection(), actor.id(), self.callee.function.clone());
        let route = T::route(actor);
        let instructions = route.as_ref().map(|route| route.instructions()).unwrap_or_default();
        let result = self.start(connection, Target::Actor(&id), Some(actor), &instructions);
        typed(result.map(|reference| Object::new(connection, reference, &name, Some(id), route)))
    }

    /// Submits a call that has a result, and gives the reference to that.
    pub(crate) fn start(
        self,
        connection: &Arc<Connection>,
        target: Target,
        reader: Option<&ActorHandle>,
        instructions: &[u8],
    ) -> Result<Arc<Reference>> {
        let Submitted { id, needs } = self.submit(connection, target, reader, instructions)?;
        let result = Reference::to_result(&connection.native, id);
        needs.iter().for_each(|argument| argument.add_reader(&result));
        Ok(result)
    }

    pub(crate) fn submit(
        self,
        connection: &Arc<Connection>,
        target: Target,
        reader: Option<&ActorHandle>,
        instructions: &[u8],
    ) -> Result<Submitted> {
        let Self { callee, arguments } = self;
        let mut needs = Vec::new();
        let submit = |passed: &[Passed]| connection.native.submit(target, &callee, passed);
        let id = match arguments {
            Arguments::Rust(arguments) => {
                prepare(connection, instructions, arguments, reader, &mut needs)
                    .and_then(|all| submit(&all.iter().map(Prepared::passed).collect::<Vec<_>>()))
            }
            Arguments::Python(values) => values.and_then(|values| {
                submit(
                    &values.iter().flat_map(|bytes| Passed::to_python(bytes)).collect::<Vec<_>>(),
                )
            }),
        };
        Ok(Submitted { id: id.map_err(|error| error.during(&callee.function))?, needs })
    }
}

/// Calls the method that is registered under `name`.
pub fn method<T: Value>(actor: &ActorHandle, name: &str, arguments: Vec<Argument>) -> ObjectRef<T> {
    Call::rust(name, arguments).on_actor(actor)
}

/// The route's instructions, and then the arguments. It also adds every argument that is an object to `needs`.
fn prepare(
    connection: &Arc<Connection>,
    instructions: &[u8],
    arguments: Vec<Argument>,
    reader: Option<&ActorHandle>,
    needs: &mut Vec<Arc<Object>>,
) -> Result<Vec<Prepared>> {
    let failed = |cause: &dyn std::fmt::Display| {
        ErrorKind::ArgumentFailed.because(format!("an argument failed: {cause}"))
    };
    let mut prepared = vec![Prepared::Inline(envelope::seal(Ok(instructions)))];
    for argument in arguments {
        prepared.push(match argument {
            Argument::Value(Ok(bytes)) if bytes.len() > LARGEST_INLINE => {
                Prepared::Stored(Object::put(connection, &bytes)?)
            }
            Argument::Value(bytes) => Prepared::Inline(bytes?),
            Argument::Object(Ok(object)) if Arc::ptr_eq(&object.connection, connection) => {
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
