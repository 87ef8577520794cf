//! Every key is stored with a short time to live, which one thread keeps restarting. So a process
//! that dies leaves nothing behind.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::helpers::MOMENT;
use super::native::{Outcome, Session};
use super::options::whole_seconds;

/// So that a lease survives a few lost renewals.
const RENEWALS_PER_LEASE: u32 = 4;

/// The keys of one object.
pub(crate) type Keys = Arc<[String]>;

#[derive(Debug)]
pub(super) struct Leases(Arc<Keeper>);

#[derive(Debug, Default)]
pub(super) struct Keeper {
    state: Mutex<State>,
    changed: Condvar,
    /// Held during a renewal, which would otherwise undo a final time to live set meanwhile.
    renewing: Mutex<()>,
}

#[derive(Debug, Default)]
struct State {
    held: HashMap<String, Keys>,
    to_delete: Vec<String>,
    closing: bool,
    closed: bool,
}

impl Leases {
    pub(super) fn start(session: Arc<Session>, lease: Duration) -> io::Result<Self> {
        let keeper = Arc::new(Keeper::default());
        let leases = Self(Arc::clone(&keeper));
        thread::Builder::new().name("yr-leases".into()).spawn(move || {
            keeper.run(&session, lease);
            drop(session);
            keeper.change(|state| state.closed = true);
        })?;
        Ok(leases)
    }

    pub(super) fn hold(&self, keys: &Keys) {
        if let Some(first) = keys.first() {
            self.0.state.lock().held.insert(first.clone(), Arc::clone(keys));
        }
    }

    pub(super) fn let_go(&self, keys: &[String]) {
        if let Some(first) = keys.first() {
            self.0.state.lock().held.remove(first);
        }
    }

    pub(super) fn keeper(&self) -> Arc<Keeper> {
        Arc::clone(&self.0)
    }
}

impl Drop for Leases {
    fn drop(&mut self) {
        self.0.change(|state| state.closing = true);
        self.0.changed.wait_while_for(&mut self.0.state.lock(), |state| !state.closed, MOMENT);
    }
}

impl Keeper {
    /// If this fails too, the keys go when their lease ends.
    pub(super) fn delete_soon(&self, keys: &[String]) {
        self.change(|state| state.to_delete.extend_from_slice(keys));
    }

    /// Sets the time to live of keys that were let go.
    pub(super) fn set_ttl(&self, session: &Session, keys: &[String], ttl: Duration) -> Outcome<()> {
        drop(self.renewing.lock());
        session.expire(keys, whole_seconds(ttl))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    fn run(&self, session: &Session, lease: Duration) {
        let period = lease / RENEWALS_PER_LEASE;
        let mut due = Instant::now() + period;
        let mut state = self.state.lock();
        loop {
            if Instant::now() >= due {
                due = Instant::now() + period;
                MutexGuard::unlocked(&mut state, || self.renew(session, lease));
            }
            if !state.to_delete.is_empty() {
                let keys = mem::take(&mut state.to_delete);
                if let Err(failure) = MutexGuard::unlocked(&mut state, || session.delete(&keys)) {
                    tracing::debug!(?failure, "dropped objects are left to their lease");
                }
            } else if state.closing {
                return;
            } else {
                self.changed.wait_until(&mut state, due);
            }
        }
    }

    fn renew(&self, session: &Session, lease: Duration) {
        let _renewing = self.renewing.lock();
        let objects: Vec<Keys> = self.state.lock().held.values().cloned().collect();
        // Also fails for a key that is being put, or that someone has deleted.
        if let Err(failure) = session.expire(&objects.concat(), whole_seconds(lease)) {
            tracing::debug!(?failure, "not every lease was renewed");
        }
    }
}
