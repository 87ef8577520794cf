//! Every key is stored with a short time to live, which a thread keeps restarting. So a process
//! that dies leaves nothing behind.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;

use super::DROP_TIMEOUT;
use super::native::{HostClient, Outcome};
use super::options::whole_seconds;

/// So that a lease survives a few lost renewals.
const RENEWALS_PER_LEASE: u32 = 4;

/// The keys of one object.
pub(crate) type Keys = Arc<[String]>;

/// Its threads end when their senders are dropped, and it then waits a moment for them.
#[derive(Debug)]
pub(super) struct Leases {
    pub(super) held: Arc<Held>,
    /// On a thread of their own: one can block for a whole timeout, if a reader's host is gone.
    deletions: Sender<Keys>,
    _renewals: Sender<()>,
    _threads: Threads,
}

impl Leases {
    pub(super) fn start(session: &Arc<HostClient>, lease: Duration) -> io::Result<Self> {
        let held = Arc::new(Held::default());
        let ((deletions, to_delete), (_renewals, closed)) = (mpsc::channel(), mpsc::channel());
        let (running, ended) = mpsc::channel();
        let spawn = |name: &str, work: Box<dyn FnOnce(&HostClient) + Send>| {
            let (session, running) = (Arc::clone(session), running.clone());
            thread::Builder::new().name(name.into()).spawn(move || {
                work(&session);
                drop((session, running));
            })
        };
        let renewed = Arc::clone(&held);
        spawn("yr-renew", Box::new(move |session| renewed.renew_until(&closed, session, lease)))?;
        spawn("yr-delete", Box::new(move |session| delete_each(&to_delete, session)))?;
        Ok(Self { held, deletions, _renewals, _threads: Threads(Mutex::new(ended)) })
    }

    /// If this fails, the keys go when their lease ends.
    pub(super) fn delete_soon(&self, keys: Keys) {
        let _ = self.deletions.send(keys);
    }
}

fn delete_each(deletions: &Receiver<Keys>, session: &HostClient) {
    while let Ok(first) = deletions.recv() {
        let objects: Vec<Keys> = [first].into_iter().chain(deletions.try_iter()).collect();
        if let Err(failure) = session.delete(&objects.concat()) {
            tracing::debug!(?failure, "dropped objects are left to their lease");
        }
    }
}

#[derive(Debug)]
struct Threads(Mutex<Receiver<()>>);

impl Drop for Threads {
    fn drop(&mut self) {
        let _ = self.0.get_mut().recv_timeout(DROP_TIMEOUT);
    }
}

/// The objects whose leases are renewed, by their first key.
#[derive(Debug, Default)]
pub(super) struct Held {
    objects: Mutex<HashMap<String, Keys>>,
    /// Locked during a renewal, which would otherwise undo a final time to live set meanwhile.
    renewing: Mutex<()>,
}

impl Held {
    pub(super) fn add(&self, keys: &Keys) {
        if let Some(first) = keys.first() {
            self.objects.lock().insert(first.clone(), Arc::clone(keys));
        }
    }

    pub(super) fn remove(&self, keys: &[String]) {
        if let Some(first) = keys.first() {
            self.objects.lock().remove(first);
        }
    }

    /// Stops renewing `keys`, and gives them a last time to live.
    pub(super) fn set_ttl(
        &self,
        session: &HostClient,
        keys: &[String],
        ttl: Duration,
    ) -> Outcome<()> {
        self.remove(keys);
        drop(self.renewing.lock());
        session.expire(keys, whole_seconds(ttl))
    }

    fn renew_until(&self, closed: &Receiver<()>, session: &HostClient, lease: Duration) {
        while closed.recv_timeout(lease / RENEWALS_PER_LEASE) == Err(RecvTimeoutError::Timeout) {
            let _renewing = self.renewing.lock();
            let objects: Vec<Keys> = self.objects.lock().values().cloned().collect();
            // Also fails for a key that is being put, or that someone has deleted.
            if let Err(failure) = session.expire(&objects.concat(), whole_seconds(lease)) {
                tracing::debug!(?failure, "not every lease was renewed");
            }
        }
    }
}
