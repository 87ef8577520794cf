//! A ref without its type, and what must happen when it goes.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use deadline::waits;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::envelope::{self, Encoded};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::handle::ActorHandle;
use crate::ids::ActorId;
use crate::line::Ticket;
use crate::records::{self, ActorState};
use crate::reference::Reference;

/// How long a plain `get` waits.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Ray's own get is the quickest for a short wait, but only the reactor hears of a cancellation.
const FIRST_WAIT: Duration = Duration::from_millis(200);

/// A ref of any type.
pub struct Object {
    pub(crate) connection: Arc<Connection>,
    pub(crate) reference: Arc<Reference>,
    pub(crate) origin: Origin,
    pub(crate) route: Option<Box<dyn Route>>,
    /// The results of calls that took this ref, if it must outlast them.
    readers: Mutex<Vec<Arc<Reference>>>,
    /// A fetch of its cargo that a get gave up on, and that the next one takes over.
    late_fetch: Mutex<Option<LateFetch>>,
}

type LateFetch = deadline::Call<Result<Encoded>>;

/// The call that makes an object.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) call: String,
    pub(crate) actor: Option<ActorId>,
    pub(crate) ticket: Option<Ticket>,
    /// What other calls wait for, if the object itself is outside Ray and may have no value yet.
    pub(crate) stand_in: Option<Arc<Reference>>,
    pub(crate) is_python: bool,
}

/// The caller's side of a value whose cargo travels outside Ray. It is dropped once the last ref
/// is gone, and both the call that makes the value and every call that took the ref have ended.
/// That drop must not block.
pub trait Route: Send + Sync {
    /// Sent with the call that makes the result, to tell the callee how to send it.
    fn instructions(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Gives it the result, without this route, once that call has been made.
    fn attach(&self, _result: Arc<Object>) {}

    /// What to pass to `reader` in place of `result`, which is given without this route.
    fn deliver(
        &self,
        result: Arc<Object>,
        _reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause> {
        Ok(result)
    }
}

impl Origin {
    pub(crate) fn named(call: &str) -> Self {
        Self { call: call.to_owned(), ..Self::default() }
    }
}

impl Object {
    pub(crate) fn new(
        connection: &Arc<Connection>,
        reference: Arc<Reference>,
        origin: Origin,
        route: Option<Box<dyn Route>>,
    ) -> Arc<Self> {
        let (connection, (readers, late_fetch)) = (Arc::clone(connection), Default::default());
        Arc::new(Self { connection, reference, origin, route, readers, late_fetch })
    }

    pub(crate) fn put(
        connection: &Arc<Connection>,
        sealed: &[u8],
        route: Option<Box<dyn Route>>,
    ) -> Result<Arc<Self>> {
        let reference = Reference::put(&connection.native, &connection.addresses.node, sealed)?;
        Ok(Self::new(connection, reference, Origin::named("put"), route))
    }

    /// An object that only this process has.
    pub(crate) fn settled(
        connection: &Arc<Connection>,
        outcome: Result<Encoded>,
        route: Option<Box<dyn Route>>,
    ) -> Arc<Self> {
        let reference = Reference::outside_ray(&connection.native);
        let _ = reference.settled.set(outcome);
        reference.note_ready();
        Self::new(connection, reference, Origin::named("an argument"), route)
    }

    pub(crate) fn without_route(&self) -> Arc<Self> {
        Self::new(&self.connection, Arc::clone(&self.reference), self.origin.clone(), None)
    }

    /// Waits for the value, and if it `fetches`, for its cargo too.
    pub(crate) fn open(&self, fetches: bool, timeout: Duration) -> Result<Encoded> {
        let start = Instant::now();
        if !self.reference.is_in_ray {
            self.connection.reactor.wait(&[Arc::clone(&self.reference)], 1, timeout);
        }
        let bytes = self.bytes(timeout.saturating_sub(start.elapsed()));
        let encoded = match self.reference.settled.get() {
            Some(outcome) => outcome.clone(),
            None if self.origin.is_python => Ok(envelope::python_result(&bytes?)),
            None => envelope::open(&bytes?).map_err(|error| self.explain(error)),
        }?;
        if !fetches || !matches!(encoded.cargo, envelope::Cargo::At(_)) {
            return Ok(encoded);
        }
        let late = self.late_fetch.lock().take();
        // Each step of a fetch has a deadline of its own, which is far shorter than the default.
        let fetched = match late {
            None if timeout >= DEFAULT_TIMEOUT => encoded.fetched(),
            late => self.fetch_within(encoded, late, timeout.saturating_sub(start.elapsed())),
        };
        fetched.map_err(|error| error.during(format!("the result of {}", self.origin.call)))
    }

    fn fetch_within(
        &self,
        encoded: Encoded,
        late: Option<LateFetch>,
        timeout: Duration,
    ) -> Result<Encoded> {
        let thread = thread::Builder::new().name("ray-fetch".into());
        let fetch = late.map_or_else(|| LateFetch::start(thread, move || encoded.fetched()), Ok);
        let outcome = fetch.and_then(|fetch| {
            let outcome = fetch.wait(timeout);
            if matches!(outcome, Err(deadline::Error::TimedOut)) {
                *self.late_fetch.lock() = Some(fetch);
            }
            outcome
        });
        outcome.map_err(|error| match error {
            deadline::Error::TimedOut => ErrorKind::TimedOut.because(
                "the call has ended, but its tensors did not arrive in time. Wait again, and check \
                 that the store's workers run",
            ),
            error => ErrorKind::Other.because(error.to_string()),
        })?
    }

    /// The value as Ray has it.
    pub(crate) fn bytes(&self, timeout: Duration) -> Result<Vec<u8>> {
        let Origin { call, actor, .. } = &self.origin;
        if self.reference.is_in_ray {
            let _wait = waits::begin(format!("the result of {call}"));
            let end = deadline::after(timeout);
            let left = || end.saturating_duration_since(Instant::now());
            let mut found = self.reference.get(timeout.min(FIRST_WAIT));
            if matches!(found, Ok(None)) && !left().is_zero() {
                self.connection.reactor.wait(&[Arc::clone(&self.reference)], 1, left());
                found = self.reference.get(left());
            }
            if let Some(bytes) = found.map_err(|error| self.explain(error))? {
                return Ok(bytes);
            }
        }
        let asked = actor.filter(|_| self.reference.settled.get().is_none());
        let status = asked.and_then(|id| records::actor_status(&self.connection.native, &id).ok());
        let hint = match status.map(|status| status.state) {
            Some(ActorState::Starting) => {
                "Its actor has not started: it waits for resources that others hold, or its \
                 `new` still runs"
            }
            Some(ActorState::Restarting) => "Its actor is restarting",
            _ => {
                "It still runs or waits its turn, or a store is full of results that are still \
                 held. Ask the actor with `waiting_for`"
            }
        };
        Err(ErrorKind::TimedOut
            .because(format!("no result after {timeout:?}. {hint}"))
            .during(call))
    }

    /// See [`ObjectRef::cancel`](crate::ObjectRef::cancel).
    pub(crate) fn cancel(&self) {
        let (Origin { call, actor, ticket, .. }, connection) = (&self.origin, &self.connection);
        let Some(ticket) = ticket.filter(|_| !self.reference.is_ready()) else { return };
        if connection.line.cancel(ticket, *actor, &self.reference) {
            return self.reference.settle(Err(cancelled().during(call)));
        }
        let line = Arc::clone(&connection.line);
        let result = [Arc::clone(&self.reference)];
        connection.reactor.when_all(&result, move || line.forget_cancelled(ticket));
    }

    pub(crate) fn unreadable(&self, cause: &dyn fmt::Display) -> Error {
        let problem = format!("cannot read the result: {cause}");
        ErrorKind::InvalidInput.because(problem).during(&self.origin.call)
    }

    /// Completes an error of Ray's. One about a Rust call that is not there comes from Ray's own
    /// worker, which runs where a node lacks the program.
    fn explain(&self, error: Error) -> Error {
        if error.has_place() {
            return error;
        }
        let (text, call) = (error.to_string(), &self.origin.call);
        let signs = ["creation task", "initialization method", "Executable function not found"];
        if call.contains("::") && signs.iter().any(|sign| text.contains(sign)) {
            let wrong = self.connection.launch.wrong_program("lacks, or has another build of,");
            return wrong.during(call);
        }
        error.during(call)
    }

    pub(crate) fn add_reader(&self, result: &Arc<Reference>) {
        // Ray itself keeps an argument alive for its reader. We need to only if a route must wait
        // for the reader, or if the value's bytes must stay in our count of what is stored.
        if self.route.is_none() && self.reference.stored_bytes == 0 {
            return;
        }
        let mut readers = self.readers.lock();
        // Forget finished readers, but so seldom that the list's length doesn't matter.
        if readers.len() == readers.capacity() && readers.len() >= 16 {
            readers.retain(|reader| !reader.is_ready());
            let kept = readers.len();
            readers.reserve(kept);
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
            self.connection.reactor.when_all(&awaited, move || drop((route, own)));
        }
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Object").field(&self.origin.call).finish()
    }
}

pub(crate) fn cancelled() -> Error {
    ErrorKind::Cancelled.because("the call was cancelled before it started")
}
