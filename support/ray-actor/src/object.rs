//! A ref without its type, and what must happen when it goes.

use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::connection::Connection;
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::ids::ActorId;
use crate::records::{self, ActorState};
use crate::reference::Reference;

/// A ref of any type.
#[derive(Debug)]
pub struct Object {
    pub(crate) connection: Arc<Connection>,
    pub(crate) reference: Arc<Reference>,
    /// The name of the call that makes it, and that call's actor, for messages.
    pub(crate) call: String,
    actor: Option<ActorId>,
    pub(crate) route: Option<Box<dyn Route>>,
    /// The results of calls that took this ref, if it must outlast them.
    readers: Mutex<Vec<Arc<Reference>>>,
}

/// The caller's side of a result whose data travels outside Ray. It is dropped once the last ref
/// is gone, and both the call that makes the result and every call that took the ref have ended.
pub trait Route: Debug + Send + Sync {
    /// Sent with the call that makes the result, to tell the callee how to encode it.
    fn instructions(&self) -> Vec<u8>;

    /// What to pass to `reader` in place of `result`, which is given without this route.
    fn deliver(
        &self,
        result: Arc<Object>,
        reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause>;
}

impl Object {
    pub(crate) fn new(
        connection: &Arc<Connection>,
        reference: Arc<Reference>,
        call: &str,
        actor: Option<ActorId>,
        route: Option<Box<dyn Route>>,
    ) -> Arc<Self> {
        let (connection, call) = (Arc::clone(connection), call.to_owned());
        Arc::new(Self { connection, reference, call, actor, route, readers: Mutex::default() })
    }

    pub(crate) fn put(connection: &Arc<Connection>, value: &[u8]) -> Result<Arc<Self>> {
        let reference = Reference::put(&connection.native, &connection.node_address, value)?;
        Ok(Self::new(connection, reference, "put", None, None))
    }

    pub(crate) fn without_route(&self) -> Arc<Self> {
        Self::new(&self.connection, Arc::clone(&self.reference), &self.call, self.actor, None)
    }

    pub(crate) fn fetch(&self, timeout: Duration) -> Result<Vec<u8>> {
        let found = self.reference.get(timeout);
        if let Some(bytes) = found.map_err(|error| self.explain(error).during(&self.call))? {
            return Ok(bytes);
        }
        let native = &self.connection.native;
        let state = self.actor.and_then(|actor| records::actor_status(native, &actor).ok());
        let hint = match state.map(|status| status.state) {
            Some(ActorState::Starting) => {
                "Its actor has not started: it waits for resources that others hold, or its \
                 `new` still runs"
            }
            Some(ActorState::Restarting) => "Its actor is restarting",
            _ => {
                "It still runs or waits its turn, or Ray's store is full of results that are still held"
            }
        };
        Err(ErrorKind::TimedOut
            .because(format!("{}: no result after {timeout:?}. {hint}", self.call)))
    }

    pub(crate) fn unreadable(&self, cause: &dyn fmt::Display) -> Error {
        ErrorKind::InvalidInput.because(format!("{}: cannot read the result: {cause}", self.call))
    }

    /// This program reports its failures as values. So a call that fails at Ray's level has reached
    /// Ray's own worker, which runs where a node lacks the program.
    fn explain(&self, error: Error) -> Error {
        let text = error.to_string();
        let is_rust = self.call.contains("::");
        if is_rust
            && ["creation task", "initialization method", "Executable function not found"]
                .iter()
                .any(|sign| text.contains(sign))
        {
            return self.connection.launch.wrong_program("lacks, or has another build of,");
        }
        error
    }

    pub(crate) fn add_reader(&self, result: &Arc<Reference>) {
        // Ray itself keeps an argument alive for its reader. We need to only if a route must wait
        // for the reader, or if the value's bytes must stay in our count of what is stored.
        if self.route.is_none() && self.reference.stored_bytes == 0 {
            return;
        }
        let mut readers = self.readers.lock();
        // Forget finished readers each time that the list has doubled.
        if readers.len() >= 16 && readers.len().is_power_of_two() {
            readers.retain(|reader| !reader.is_ready());
        }
        readers.push(Arc::clone(result));
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let (route, mut awaited) = (self.route.take(), std::mem::take(self.readers.get_mut()));
        if route.is_some() || !awaited.is_empty() {
            let own = Arc::clone(&self.reference);
            awaited.push(Arc::clone(&own));
            self.connection.reactor.when_ready(awaited, move || drop((route, own)));
        }
    }
}
