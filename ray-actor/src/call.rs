//! Hands a call and its arguments to Ray.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::envelope::{self, Encoded};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::ids::Id;
use crate::line::Ticket;
use crate::native::{Callee, Passed, Target};
use crate::object::{Object, Origin, Route};
use crate::object_ref::{ObjectRef, share, typed};
use crate::reference::Reference;
use crate::value::{Argument, Value};
use crate::{carrier, failure};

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
    Python(Result<Vec<Encoded>>),
}

/// Goes ahead of the arguments of a call from Rust.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) ticket: Option<Ticket>,
    /// From the result's route. They are empty if it has none.
    #[serde(with = "serde_bytes")]
    pub(crate) instructions: Vec<u8>,
    /// How many of Ray's arguments each parameter takes: one, unless it is a list of refs.
    pub(crate) widths: Vec<usize>,
}

/// One of Ray's arguments.
enum Prepared {
    Inline(Vec<u8>),
    Stored(Arc<Object>),
}

/// A call that Ray has taken.
pub(crate) struct Submitted {
    pub(crate) id: Id,
    ticket: Option<Ticket>,
    /// The objects that must outlast the call.
    pub(crate) needs: Vec<Arc<Object>>,
}

impl Call {
    pub(crate) fn rust(name: &str, arguments: Vec<Argument>) -> Self {
        let callee = Callee { function: name.to_owned(), ..Callee::default() };
        Self { callee, arguments: Arguments::Rust(arguments) }
    }

    /// Ray takes the module and the class from the actor.
    pub(crate) fn python_method(name: &str, arguments: Result<Vec<Encoded>>) -> Self {
        let callee = Callee { module: "-".into(), class: String::new(), function: name.into() };
        Self { callee, arguments: Arguments::Python(arguments) }
    }

    pub(crate) fn is_python(&self) -> bool {
        matches!(self.arguments, Arguments::Python(_))
    }

    pub(crate) fn rust_arguments(&self) -> &[Argument] {
        if let Arguments::Rust(all) = &self.arguments { all } else { &[] }
    }

    /// The arguments that are refs in Ray.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        let objects = self.rust_arguments().iter().flat_map(|argument| match argument {
            Argument::Object(object) => std::slice::from_ref(object),
            Argument::Objects(objects) => objects,
            Argument::Value(_) => &[],
        });
        objects
            .flatten()
            .filter(|object| object.reference.is_in_ray && object.reference.settled.get().is_none())
    }

    pub(crate) fn on_actor<T: Value>(self, actor: &ActorHandle) -> ObjectRef<T> {
        // Python keeps no cargo for its caller: it hands that over, as a function does.
        let keeper = (!self.is_python()).then_some(actor);
        self.start(actor.connection(), Target::Actor(&actor.id()), Some(actor), keeper)
    }

    /// Submits a call that has a result. `callee` is the actor that it runs in, and `keeper` the
    /// one that keeps the result's cargo.
    pub(crate) fn start<T: Value>(
        self,
        connection: &Arc<Connection>,
        target: Target,
        callee: Option<&ActorHandle>,
        keeper: Option<&ActorHandle>,
    ) -> ObjectRef<T> {
        let is_python = self.is_python();
        let carrier = carrier::installed().filter(|_| is_python || T::may_have_cargo());
        let route = carrier.map(|one| one.route(keeper));
        let instructions = route.as_ref().map(|route| route.instructions()).unwrap_or_default();
        let (call, actor) = (self.callee.function.clone(), callee.map(ActorHandle::id));
        typed(self.submit(connection, target, callee, instructions).map(|submitted| {
            let Submitted { id, ticket, needs } = submitted;
            let reference = Reference::to_result(&connection.native, id);
            needs.iter().for_each(|argument| argument.add_reader(&reference));
            let origin = Origin { call, actor, ticket, stand_in: None, is_python };
            let result = Object::new(connection, reference, origin, route);
            result.route.iter().for_each(|route| route.attach(result.without_route()));
            result
        }))
    }

    pub(crate) fn submit(
        self,
        connection: &Arc<Connection>,
        target: Target,
        reader: Option<&ActorHandle>,
        instructions: Vec<u8>,
    ) -> Result<Submitted> {
        let Self { callee, arguments } = self;
        let submit = |passed: Vec<Passed>| connection.native.submit(target, &callee, &passed);
        let submitted = match arguments {
            Arguments::Rust(arguments) => {
                let mut needs = Vec::new();
                prepare(connection, arguments, reader, &mut needs).and_then(|(widths, all)| {
                    let header = Header { ticket: connection.line.ticket(), instructions, widths };
                    let first = Prepared::Inline(header.seal()?);
                    let id =
                        submit([&first].into_iter().chain(&all).map(Prepared::passed).collect())?;
                    Ok(Submitted { id, ticket: header.ticket, needs })
                })
            }
            Arguments::Python(values) => values.and_then(|values| {
                let (mut all, mut needs) = (Vec::new(), Vec::new());
                for value in values {
                    let (shared, route) = share(value)?;
                    all.push(envelope::python_argument(shared)?);
                    needs.extend(route.map(|route| keeping(connection, route)));
                }
                let id = submit(all.iter().flat_map(|bytes| Passed::to_python(bytes)).collect())?;
                Ok(Submitted { id, ticket: None, needs })
            }),
        };
        submitted.map_err(|error| error.during(&callee.function))
    }
}

impl Header {
    pub(crate) fn seal(&self) -> Result<Vec<u8>> {
        let payload =
            rmp_serde::to_vec(self).map_err(|error| envelope::unserializable(error.into()))?;
        envelope::seal(&Encoded { payload, ..Encoded::default() })
    }
}

/// Calls the method that is registered under `name`.
pub fn method<T: Value>(actor: &ActorHandle, name: &str, arguments: Vec<Argument>) -> ObjectRef<T> {
    Call::rust(name, arguments).on_actor(actor)
}

/// Gives the header's widths and Ray's arguments. It adds to `needs` what must outlast the call.
fn prepare(
    connection: &Arc<Connection>,
    arguments: Vec<Argument>,
    reader: Option<&ActorHandle>,
    needs: &mut Vec<Arc<Object>>,
) -> Result<(Vec<usize>, Vec<Prepared>)> {
    let (mut widths, mut prepared) = (Vec::new(), Vec::new());
    for argument in arguments {
        let before = prepared.len();
        match argument {
            Argument::Value(encoded) => prepared.push(by_value(connection, encoded?, needs)?),
            Argument::Object(object) => {
                let passed = object.and_then(|object| by_reference(connection, object, needs));
                prepared.push(passed.map_err(Error::of_an_argument)?);
            }
            // One that has failed is for the callee to find.
            Argument::Objects(objects) => prepared.extend(objects.into_iter().map(|object| {
                let passed = object.and_then(|object| by_reference(connection, object, needs));
                passed.unwrap_or_else(|error| Prepared::Inline(failure::write(&error)))
            })),
        }
        widths.push(prepared.len() - before);
    }
    // Deliveries start only now, so that none is made for a call that is then refused.
    for argument in &mut prepared {
        let Prepared::Stored(object) = argument else { continue };
        needs.push(Arc::clone(object));
        if let Some(route) = &object.route {
            let delivered = route.deliver(object.without_route(), reader);
            let failed = |cause: Cause| carrier::report(ErrorKind::ArgumentFailed, &*cause);
            let delivered = delivered.map_err(failed)?;
            // The delivery goes on even if the call is cancelled.
            object.add_reader(&delivered.reference);
            *object = delivered;
        }
    }
    Ok((widths, prepared))
}

fn by_value(
    connection: &Arc<Connection>,
    encoded: Encoded,
    needs: &mut Vec<Arc<Object>>,
) -> Result<Prepared> {
    let (shared, route) = share(encoded)?;
    let sealed = envelope::seal(&shared)?;
    if sealed.len() > LARGEST_INLINE {
        return Object::put(connection, &sealed, route).map(Prepared::Stored);
    }
    needs.extend(route.map(|route| keeping(connection, route)));
    Ok(Prepared::Inline(sealed))
}

/// An object that only keeps an argument's cargo in place.
fn keeping(connection: &Arc<Connection>, route: Box<dyn Route>) -> Arc<Object> {
    Object::settled(connection, Ok(Encoded::default()), Some(route))
}

fn by_reference(
    connection: &Arc<Connection>,
    object: Arc<Object>,
    needs: &mut Vec<Arc<Object>>,
) -> Result<Prepared> {
    if !Arc::ptr_eq(&object.connection, connection) {
        return Err(ErrorKind::InvalidInput.because("the ref is of an earlier connection"));
    }
    match (object.reference.settled.get(), &object.origin.stand_in) {
        (Some(outcome), _) => by_value(connection, outcome.clone()?, needs),
        (None, Some(other)) => {
            Ok(Prepared::Stored(Object::new(connection, other.clone(), Origin::default(), None)))
        }
        (None, None) => Ok(Prepared::Stored(object)),
    }
}

impl Prepared {
    fn passed(&self) -> Passed<'_> {
        match self {
            Self::Inline(bytes) => Passed::Value { bytes, metadata: "" },
            Self::Stored(object) => Passed::Object(&object.reference.id),
        }
    }
}
