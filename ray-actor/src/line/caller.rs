//! What a callee knows of a process that calls it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::Mutex;

use super::socket::{Address, Link};
use super::{Question, TIMEOUT};
use crate::ids::ActorId;
use crate::records::Node;

/// How long a call waits for the greeting, which goes on in the background after that.
const GREETING_WAIT: Duration = Duration::from_secs(2);
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

/// A process that has called this one.
pub struct Caller {
    address: Address,
    /// For a process that asks about every call.
    link: Mutex<Link>,
    greeted_at: Mutex<Option<Instant>>,
    has_answered: AtomicBool,
    calls: Mutex<Calls>,
}

#[derive(Default)]
struct Calls {
    highest_started: u64,
    skipped: BTreeSet<u64>,
}

impl Caller {
    pub(super) fn new(address: Address) -> Arc<Self> {
        let (greeted_at, has_answered, calls) = Default::default();
        let link = Mutex::new(Link::new(address));
        Arc::new(Self { address, link, greeted_at, has_answered, calls })
    }

    /// Whether the process has ended for sure, given the cluster's live nodes.
    pub fn is_gone(&self, nodes: &[Node]) -> bool {
        if !self.has_answered.load(Ordering::SeqCst) {
            return false;
        }
        let Err(error) =
            Question::Greet(None).ask::<Vec<u64>>(&mut Link::new(self.address), TIMEOUT)
        else {
            return false;
        };
        let host = self.address.socket.ip();
        // A node may go by a name, which says nothing here.
        let may_be_its = |node: &Node| node.address.parse().map_or(true, |ip: IpAddr| ip == host);
        error.kind() == io::ErrorKind::ConnectionRefused || !nodes.iter().any(may_be_its)
    }

    /// Waits a moment for the first greeting. One that failed is repeated now and then.
    pub(super) fn greet(self: &Arc<Self>, own: impl FnOnce() -> Option<(ActorId, Address)>) {
        let mut greeted_at = self.greeted_at.lock();
        if self.has_answered.load(Ordering::SeqCst)
            || greeted_at.is_some_and(|then| then.elapsed() < GREETING_TIMEOUT)
        {
            return;
        }
        let wait = if greeted_at.replace(Instant::now()).is_none() {
            GREETING_WAIT
        } else {
            Duration::ZERO
        };
        let (caller, question) = (Arc::clone(self), Question::Greet(own()));
        let greet = move || match question
            .ask::<Vec<u64>>(&mut Link::new(caller.address), GREETING_TIMEOUT)
        {
            Ok(cancelled) => {
                caller.calls.lock().skipped.extend(cancelled);
                caller.has_answered.store(true, Ordering::SeqCst);
            }
            Err(error) => tracing::warn!(%error, ?caller, "a caller is out of reach"),
        };
        let _ = deadline::run("ray-line", wait, greet);
    }

    /// Skips the call if the caller says that it is cancelled.
    pub(super) fn ask_about(&self, number: u64) {
        let ask = || Question::IsCancelled(number).ask(&mut self.link.lock(), GREETING_WAIT);
        if self.has_answered.load(Ordering::SeqCst) && ask().unwrap_or(false) {
            self.skip(number);
        }
    }

    pub(super) fn hang_up(&self) {
        if let Some(mut link) = self.link.try_lock() {
            *link = Link::new(self.address);
        }
    }

    /// Says whether the call may run.
    pub(super) fn start(&self, number: u64) -> bool {
        let mut calls = self.calls.lock();
        calls.highest_started = calls.highest_started.max(number);
        !calls.skipped.remove(&number)
    }

    /// Says whether the call has surely not started.
    pub(super) fn skip(&self, number: u64) -> bool {
        let mut calls = self.calls.lock();
        calls.skipped.insert(number);
        number > calls.highest_started
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Caller({})", self.address.socket)
    }
}
