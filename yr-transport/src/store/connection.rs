//! Requests to a datasystem worker: each has a deadline, and its error says what to do.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, process, thread};

use parking_lot::Mutex;
use yr_datasystem_sys::yr_status;

use super::DROP_TIMEOUT;
use super::leases::Leases;
use super::local::LocalWorker;
use super::marks::Marks;
use super::native::{Failure, HostClient, Outcome};
use super::options::ClientOptions;
use super::spares::Spares;
use crate::greeting::is_down;
use crate::relay::Relays;
use crate::stats::Counters;
use crate::{Error, ErrorKind, Result, silent_workers};

/// The operation for whose full store there is other advice.
pub(super) const GETTING: &str = "getting";
/// What the datasystem says of a key that it knows, but whose worker is not in the cluster or has
/// been restarted.
const NO_COPY: &str = "no object copy exists";
/// What it says when a key's host does not answer a deletion, and when it has given up on the head.
const NO_OTHER_HOST: [&str; 2] = ["is being deleted", "master get failed"];
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How often a caller whose request is slow looks whether the worker still listens.
const PROBE_PERIOD: Duration = Duration::from_millis(250);

/// The last measure of the link from each other worker, in bytes a second, and when it was taken.
pub(crate) type Links = Mutex<HashMap<SocketAddr, (f64, Instant)>>;

/// A connection to one worker. Clones share it, but each has its own deadline.
#[derive(Clone, Debug)]
pub(crate) struct Connection {
    pub(crate) shared: Arc<SharedState>,
    pub(crate) deadline: Option<Instant>,
}

#[derive(Debug)]
pub(crate) struct SharedState {
    pub(super) options: ClientOptions,
    address: SocketAddr,
    pub(super) client: Arc<HostClient>,
    pub(super) spares: Arc<Spares>,
    pub(super) marks: Marks,
    /// Must come after `client` and `spares`, so that it is dropped later. Its threads then close the client,
    /// after their last deletions, while its drop waits for them.
    pub(super) leases: Leases,
    /// The datasystem's calls cannot be cancelled, so they run on threads that can be abandoned.
    threads: deadline::Pool,
    counters: Counters,
    worker: OnceLock<WorkerFacts>,
    pub(crate) links: Links,
    pub(crate) relays: Relays,
    /// The id of the process that connected, by which a forked child is detected.
    process: u32,
}

impl SharedState {
    fn give_spares_back(&self) {
        if self.process == process::id() {
            self.spares.clear(deadline::after(DROP_TIMEOUT));
        }
    }
}

impl Drop for SharedState {
    fn drop(&mut self) {
        self.give_spares_back();
    }
}

/// What a worker's process shows, if it can be seen from here.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkerFacts {
    /// The size of the whole store.
    pub(crate) capacity_bytes: Option<u64>,
    /// Whether it leaves a [frozen](super::freezing) client its memory.
    pub(crate) waits_for_frozen_clients: bool,
    /// Otherwise it keeps what it has brought from another host, and serves it to a third.
    pub(crate) keeps_no_replicas: bool,
}

impl Connection {
    pub(crate) fn connect(options: &ClientOptions) -> Result<Self> {
        let api = yr_datasystem_sys::functions()?;
        let threads = deadline::Pool::new("yr-request");
        let job = {
            let options = options.clone();
            move || {
                let address = probe(&options).map_err(Failure::unavailable)?;
                let host = address.ip().to_string();
                // SAFETY: `options` and `host` outlive the call.
                let client =
                    unsafe { HostClient::connect(api, &options.to_raw(&host, address.port())) };
                Ok((Arc::new(client?), address))
            }
        };
        let client = threads.run(deadline::after(options.timeout), job, PROBE_PERIOD, || ());
        let client = unless_late(client)?.unwrap_or_else(|| Err(Failure::silence(options.timeout)));
        let operation = "Failed to initialize YuanRong Datasystem client: connecting";
        let (client, address) = client.map_err(|failure| failure.explain(operation, options))?;

        let leases = Leases::start(&client, address, options.lease)?;
        let shared = SharedState {
            spares: Arc::new(Spares::new(Arc::clone(&client), address, &leases)),
            marks: Marks::default(),
            options: options.clone(),
            address,
            client,
            leases,
            threads,
            counters: Counters::default(),
            worker: OnceLock::new(),
            links: Links::default(),
            relays: Relays::default(),
            process: process::id(),
        };
        Ok(Self { shared: Arc::new(shared), deadline: None })
    }

    /// A connection like this one to another host's worker.
    pub(crate) fn to_other(&self, worker: SocketAddr, timeout: Duration) -> Result<Self> {
        let mut options = self.options().clone().timeout(timeout);
        options.address = worker.to_string();
        Self::connect(&options)
    }

    /// Whether this process is a forked child of the one that connected.
    pub(super) fn is_inherited(&self) -> bool {
        self.shared.process != process::id()
    }

    /// Gives the spares back, and waits a moment until all that was released has been deleted.
    pub(crate) fn flush(&self) {
        self.shared.give_spares_back();
        if !self.is_inherited() {
            self.shared.leases.wait_for_deletions();
        }
    }

    pub(crate) fn without_deadline(&self) -> Self {
        Self { deadline: None, ..self.clone() }
    }

    pub(crate) fn within(&self, time: Duration) -> Self {
        let soon = deadline::after(time);
        Self { deadline: Some(self.deadline.map_or(soon, |own| own.min(soon))), ..self.clone() }
    }

    pub(crate) fn options(&self) -> &ClientOptions {
        &self.shared.options
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.shared.address
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.options().timeout
    }

    /// The deadline for a job of this many requests: a timeout for each, or the caller's deadline
    /// if that is sooner.
    pub(crate) fn give_up_at(&self, requests: usize) -> Instant {
        let timeout = Instant::now() + self.timeout() * requests as u32;
        self.deadline.map_or(timeout, |deadline| deadline.min(timeout))
    }

    pub(crate) fn worker(&self) -> WorkerFacts {
        let facts = |worker: LocalWorker| WorkerFacts {
            capacity_bytes: worker.capacity_bytes(),
            waits_for_frozen_clients: worker.waits_for_frozen_clients(),
            keeps_no_replicas: worker.flag("enable_data_replication") == Some("false"),
        };
        let look = || LocalWorker::at(self.address()).map(facts).unwrap_or_default();
        *self.shared.worker.get_or_init(look)
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// Makes a request that is harmless to repeat, and repeats it while the worker does not know
    /// us. That is so for about a second after its restart, until the client has registered again.
    /// It also repeats one that met another's on the same key.
    pub(crate) fn request<T: Send + 'static>(
        &self,
        operation: &str,
        key: Option<&str>,
        call: impl Fn(&Arc<HostClient>) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let give_up = Instant::now() + self.shared.options.timeout / 2;
        self.request_once(operation, key, move |client| {
            loop {
                match call(client) {
                    Err(failure)
                        if (failure.is_unregistered() || failure.is_clash())
                            && Instant::now() < give_up =>
                    {
                        thread::sleep(RETRY_PAUSE);
                    }
                    outcome => return outcome,
                }
            }
        })
    }

    /// A [request](Self::request) about `keys`. `call` gets a copy of them, since it may outlast
    /// this.
    pub(super) fn request_for<T: Send + 'static>(
        &self,
        operation: &str,
        keys: &[String],
        call: impl Fn(&Arc<HostClient>, &[String]) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let (first, keys) = (keys.first().map(String::as_str), keys.to_vec());
        self.request(operation, first, move |client| call(client, &keys))
    }

    /// Runs `call` on another thread, and abandons it at the deadline. `operation` and `key` are
    /// for the error.
    pub(crate) fn request_once<T: Send + 'static>(
        &self,
        operation: &str,
        key: Option<&str>,
        call: impl FnOnce(&Arc<HostClient>) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let SharedState { options, client, threads, counters, .. } = &*self.shared;
        let describe =
            || key.map_or_else(|| operation.to_owned(), |key| format!("{operation} {key}"));
        if self.is_inherited() {
            let message = "a client does not survive fork(). Start a new program instead";
            return Err(ErrorKind::Setup.because(message));
        }
        self.check_deadline(describe)?;
        counters.requests.fetch_add(1, Ordering::Relaxed);

        let (client, deadline) = (Arc::clone(client), self.give_up_at(1));
        let (mut was_down, mut wait) = (false, None);
        let watch = || {
            let what = || format!("the datasystem worker at {}, {}", options.address, describe());
            wait.get_or_insert_with(|| deadline::waits::begin(what()));
            was_down = was_down || is_down(self.address());
        };
        let outcome = threads.run(deadline, move || call(&client), PROBE_PERIOD, watch);
        let failure = match unless_late(outcome)? {
            Some(Ok(value)) => return Ok(value),
            // A request that timed out, from a worker that is now healthy, is taken for a full
            // store (`detect_full_store`). That is wrong if the worker was restarted meanwhile.
            Some(Err(_)) if was_down => Failure::unavailable("it went down during the request"),
            Some(Err(failure)) => failure,
            None => {
                self.check_deadline(describe)?;
                Failure::silence(options.timeout)
            }
        };
        let error = failure.explain(&describe(), options).at_worker(self.address()).of_key(key);
        Err(self.blame_head(error))
    }

    /// Where the cluster's index is kept, if our worker's process shows that.
    pub(crate) fn head(&self) -> Option<SocketAddr> {
        LocalWorker::at(self.address())?.head()
    }

    /// Every request needs the head, and the datasystem does not say when that is why one failed.
    pub(super) fn blame_head(&self, error: Error) -> Error {
        let head = (error.kind() == ErrorKind::WorkerUnavailable).then(|| self.head()).flatten();
        let Some(head) = head.filter(|head| head.ip() != self.address().ip()) else { return error };
        match silent_workers([self.address(), head])[..] {
            [] => error.advising(format!(
                "this host's worker runs, but has waited in vain for another host, or for the \
                 store's head at {head}. Check those, and try again: a link that was cut takes \
                 some seconds to work again"
            )),
            [silent] if silent == head => error.at_worker(head).advising(format!(
                "the store's head at {head}, which knows where every object is, is dead, frozen \
                 or out of reach. Check that host, and this one's link to it"
            )),
            _ => error,
        }
    }

    fn check_deadline(&self, operation: impl Fn() -> String) -> Result<()> {
        if self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            return Ok(());
        }
        Err(ErrorKind::TimedOut.because(format!(
            "{} at {} missed the caller's deadline. Allow more time, and check that the worker \
             runs and has room",
            operation(),
            self.shared.options.address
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

/// `None` if a call gave no answer by its deadline.
fn unless_late<T>(result: Result<T, deadline::Error>) -> Result<Option<T>> {
    match result {
        Ok(answer) => Ok(Some(answer)),
        Err(deadline::Error::TimedOut) => Ok(None),
        Err(error) => Err(error.into()),
    }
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

    /// A write to a key and a get of it on another host each hold a lock that the other needs. The
    /// worker ends that by failing one. It also fails a claim while another is being decided,
    /// and a get from another host whose value changes its size, or whose copy other gets drop.
    fn is_clash(&self) -> bool {
        [yr_status::YR_WORKER_TIMEOUT, yr_status::YR_TRY_AGAIN].contains(&self.status)
            || self.text.contains("Data size does not match")
            || self.text.contains("Max retries hit")
    }

    fn kind(&self) -> ErrorKind {
        match self.status {
            // The datasystem has no code of its own for these.
            _ if self.text.contains(NO_COPY) => ErrorKind::Expired,
            _ if self.text.contains("Out of memory *") => ErrorKind::StoreFull,
            _ if self.text.contains("AK/SK") => ErrorKind::NotAuthorized,
            _ if self.is_unregistered() => ErrorKind::WorkerUnavailable,
            _ if NO_OTHER_HOST.iter().any(|text| self.text.contains(text)) => {
                ErrorKind::WorkerUnavailable
            }
            yr_status::YR_OUT_OF_MEMORY => ErrorKind::StoreFull,
            yr_status::YR_NOT_FOUND => ErrorKind::Expired,
            yr_status::YR_INVALID => ErrorKind::InvalidInput,
            yr_status::YR_NOT_AUTHORIZED => ErrorKind::NotAuthorized,
            yr_status::YR_NOT_READY
            | yr_status::YR_SHUTTING_DOWN
            | yr_status::YR_WORKER_ABNORMAL
            | yr_status::YR_WORKER_TIMEOUT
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
            ErrorKind::StoreFull if operation.starts_with(GETTING) => {
                "this host's store is full, or too small for a copy of another host's object. Drop \
                 the tensors of earlier gets, or give this host's worker a larger \
                 `YR_DS_WORKER_ARGS=--shared_memory_size_mb=N`"
            }
            ErrorKind::StoreFull => {
                "the store is full. Drop the refs or owners that are done with, and the tensors \
                 that were read from them. `ray-ascend store stats` shows its size, and \
                 `YR_DS_WORKER_ARGS=--shared_memory_size_mb=N` sets that"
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
        let error = kind.because(format!("({operation} at {address}; code {code}: {text})"));
        error.with_status(code as i32, text.contains(NO_COPY)).advising(advice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A real worker says this only for a moment, after etcd and the head were frozen together.
    #[test]
    fn a_write_without_a_head_is_no_unknown_failure() {
        let text = "Runtime error. hash master get failed, CreateMetadataToMaster failed".into();
        assert_eq!(Failure { status: yr_status(5), text }.kind(), ErrorKind::WorkerUnavailable);
    }
}
