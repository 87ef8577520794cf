//! A session with deadlines, and errors in words.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use yr_datasystem_sys::yr_status;

use super::leases::Leases;
use super::native::{Failure, Outcome, Session};
use super::options::ClientOptions;
use crate::stats::Counters;
use crate::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How often a caller whose request is slow looks whether the worker still listens.
const PROBE_PERIOD: Duration = Duration::from_millis(250);

/// A connection, and the deadline of the calls made through this copy of it.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub(super) connection: Arc<Connection>,
    pub(crate) deadline: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub(super) options: ClientOptions,
    address: SocketAddr,
    session: Arc<Session>,
    /// After the session, so that a last deletion is waited for before the session closes.
    pub(super) leases: Leases,
    /// The datasystem's calls cannot be cancelled, so they run on threads that can be abandoned.
    threads: deadline::Pool,
    counters: Counters,
    process: u32,
}

impl Store {
    pub(crate) fn connect(options: &ClientOptions) -> Result<Self> {
        let api = yr_datasystem_sys::functions()?;
        let threads = deadline::Pool::new("yr-request");
        let job = {
            let options = options.clone();
            move || {
                let address = probe(&options).map_err(Failure::unavailable)?;
                let host = address.ip().to_string();
                // SAFETY: `options` and `host` outlive the call.
                let session =
                    unsafe { Session::connect(api, &options.to_raw(&host, address.port())) };
                Ok((Arc::new(session?), address))
            }
        };
        let session =
            unless_late(threads.run(deadline::after(options.timeout), job, PROBE_PERIOD, || ()))?;
        let operation = "Failed to initialize YuanRong Datasystem client: connecting";
        let session = session.unwrap_or_else(|| Err(Failure::silence(options.timeout)));
        let (session, address) = session.map_err(|failure| failure.explain(operation, options))?;

        let leases = Leases::start(&session, options.lease).map_err(no_thread)?;
        let (options, counters, process) = (options.clone(), Counters::default(), process::id());
        let connection =
            Connection { options, address, session, leases, threads, counters, process };
        Ok(Self { connection: Arc::new(connection), deadline: None })
    }

    pub(crate) fn without_deadline(&self) -> Self {
        Self { deadline: None, ..self.clone() }
    }

    pub(crate) fn options(&self) -> &ClientOptions {
        &self.connection.options
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.connection.address
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.options().timeout
    }

    /// When to stop waiting for what takes this many requests.
    pub(crate) fn give_up_at(&self, requests: usize) -> Instant {
        let timeout = Instant::now() + self.timeout() * requests as u32;
        self.deadline.map_or(timeout, |deadline| deadline.min(timeout))
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.connection.counters
    }

    /// Makes a request that is harmless to repeat. A worker that has restarted refuses it until
    /// the session has registered again, which takes about a second.
    pub(super) fn request<T: Send + 'static>(
        &self,
        operation: &str,
        key: Option<&String>,
        call: impl Fn(&Arc<Session>) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let give_up = Instant::now() + self.connection.options.timeout / 2;
        self.request_once(operation, key, move |session| {
            loop {
                match call(session) {
                    Err(failure) if failure.is_unregistered() && Instant::now() < give_up => {
                        thread::sleep(RETRY_PAUSE);
                    }
                    outcome => return outcome,
                }
            }
        })
    }

    pub(crate) fn request_once<T: Send + 'static>(
        &self,
        operation: &str,
        key: Option<&String>,
        call: impl FnOnce(&Arc<Session>) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let Connection { options, session, threads, counters, .. } = &*self.connection;
        let describe =
            || key.map_or_else(|| operation.to_owned(), |key| format!("{operation} {key}"));
        if self.connection.process != process::id() {
            let message = "a client does not survive fork(). Start a new program instead";
            return Err(ErrorKind::Setup.because(message));
        }
        self.check_deadline(describe)?;
        counters.requests.fetch_add(1, Ordering::Relaxed);

        let (session, deadline) = (Arc::clone(session), self.give_up_at(1));
        let mut was_down = false;
        let watch = || was_down = was_down || is_down(self.address());
        let outcome =
            unless_late(threads.run(deadline, move || call(&session), PROBE_PERIOD, watch))?;
        let failure = match outcome {
            Some(Ok(value)) => return Ok(value),
            // Its silence would otherwise pass for a full store, once it has restarted.
            Some(Err(_)) if was_down => Failure::unavailable("it went down during the request"),
            Some(Err(failure)) => failure,
            None => {
                self.check_deadline(describe)?;
                Failure::silence(options.timeout)
            }
        };
        Err(failure.explain(&describe(), options))
    }

    fn check_deadline(&self, operation: impl Fn() -> String) -> Result<()> {
        if self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            return Ok(());
        }
        Err(ErrorKind::TimedOut.because(format!(
            "{} at {} missed the caller's deadline. Allow more time, and check that the worker \
             runs and has room",
            operation(),
            self.connection.options.address
        )))
    }
}

/// Resolves the address, and fails at once where the datasystem would retry until its timeout.
fn probe(options: &ClientOptions) -> io::Result<SocketAddr> {
    let mut reached = Err(io::Error::other("the host has no address"));
    for address in options.address.to_socket_addrs()? {
        reached = TcpStream::connect_timeout(&address, options.timeout / 2).map(|_| address);
        if reached.is_ok() {
            break;
        }
    }
    reached
}

fn is_down(address: SocketAddr) -> bool {
    let probe = TcpStream::connect_timeout(&address, RETRY_PAUSE);
    probe.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// `None` if a call gave no answer by its deadline.
fn unless_late<T>(result: Result<T, deadline::Error>) -> Result<Option<T>> {
    match result {
        Err(deadline::Error::NoThread(error)) => Err(no_thread(error)),
        answer => Ok(answer.ok()),
    }
}

pub(crate) fn no_thread(error: io::Error) -> Error {
    ErrorKind::Other.because(format!("cannot start a thread: {error}. Raise the process limit"))
}

impl Failure {
    fn unavailable(cause: impl ToString) -> Self {
        Self { status: yr_status::YR_RPC_UNAVAILABLE, text: cause.to_string() }
    }

    fn silence(timeout: Duration) -> Self {
        Self::unavailable(format_args!("no answer within {timeout:?}"))
    }

    fn is_unregistered(&self) -> bool {
        self.status == yr_status::YR_DISCONNECTED
            || self.text.to_lowercase().contains("the client id (")
    }

    fn kind(&self) -> ErrorKind {
        match self.status {
            // The datasystem has no code of its own for these.
            _ if self.text.contains("no object copy exists") => ErrorKind::Expired,
            _ if self.text.contains("Out of memory *") => ErrorKind::StoreFull,
            _ if self.text.contains("AK/SK") => ErrorKind::NotAuthorized,
            _ if self.is_unregistered() => ErrorKind::WorkerUnavailable,
            yr_status::YR_OUT_OF_MEMORY => ErrorKind::StoreFull,
            yr_status::YR_NOT_FOUND => ErrorKind::Expired,
            yr_status::YR_INVALID => ErrorKind::InvalidInput,
            yr_status::YR_NOT_AUTHORIZED => ErrorKind::NotAuthorized,
            yr_status::YR_NOT_READY
            | yr_status::YR_SHUTTING_DOWN
            | yr_status::YR_WORKER_ABNORMAL
            | yr_status::YR_RPC_CANCELLED
            | yr_status::YR_RPC_DEADLINE_EXCEEDED
            | yr_status::YR_RPC_UNAVAILABLE
            | yr_status::YR_BUFFER_DEPRECATED => ErrorKind::WorkerUnavailable,
            _ => ErrorKind::Other,
        }
    }

    fn explain(&self, operation: &str, options: &ClientOptions) -> Error {
        let kind = self.kind();
        let advice = match kind {
            ErrorKind::StoreFull => {
                "the store is full. Release objects and drop received tensors, or start the \
                 worker with more memory"
            }
            ErrorKind::WorkerUnavailable => {
                "a datasystem worker is dead, frozen or out of reach. Check that it runs \
                 (`ray-ascend store serve` starts one), or raise the timeout if it is only slow"
            }
            ErrorKind::Expired => "the object is gone. Put it again",
            ErrorKind::NotAuthorized => "the worker refused us. Check the token and keys",
            ErrorKind::InvalidInput => "the datasystem refused the request. Check the handle",
            _ => "the datasystem failed. Look in the worker's log",
        };
        let (address, code, text) = (&options.address, self.status.0, &self.text);
        kind.because(format!("{operation} at {address}: {advice} (code {code}: {text})"))
    }
}
