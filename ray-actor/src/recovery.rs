//! Waiting for an actor to start, also after a crash.
//!
//! Ray fails a call to an actor that is restarting, and a process that is about to be replaced may
//! still answer one. So `ready` is a ref outside Ray. It asks again until the answer comes from the
//! process that the cluster's head has on record.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::envelope::Encoded;
use crate::error::{ErrorKind, Result};
use crate::handle::{ActorHandle, WeakHandle};
use crate::object::{Object, Origin};
use crate::object_ref::{ObjectRef, typed, untyped};
use crate::records::{self, ActorState};
use crate::reference::Reference;
use crate::remote::process_id;
use crate::value::Value;

const PAUSE: Duration = Duration::from_millis(100);
const CRASH_TIMEOUT: Duration = Duration::from_secs(60);

impl ActorHandle {
    /// Resolves once `new` and this caller's earlier calls have run, or fails as `new` did.
    ///
    /// If the actor's process has died, it waits for the restart, and fails only if there is none.
    pub fn ready(&self) -> ObjectRef<()> {
        typed(untyped(&process_id::remote().run_in(self)).map(|first| {
            let promise = Reference::outside_ray(&self.connection().native);
            let stand_in = untyped(&nothing::remote().run_in(self)).ok();
            let stand_in = stand_in.map(|object| Arc::clone(&object.reference));
            let origin = Origin { actor: Some(self.id()), stand_in, ..Origin::named("ready") };
            Readiness { actor: self.downgrade(), promise: Arc::downgrade(&promise) }.follow(first);
            Object::new(self.connection(), promise, origin, None)
        }))
    }

    /// Ends the actor's process as a crash would, so that it restarts if it may. It returns once the
    /// cluster knows of that.
    pub fn crash(&self) -> Result<()> {
        let (before, start) = (self.status()?, Instant::now());
        self.connection().native.kill_actor(&self.id(), true)?;
        let is_as_before = || {
            self.status()
                .map(|now| now.state == ActorState::Alive && now.restarts == before.restarts)
        };
        while before.state == ActorState::Alive && is_as_before()? {
            if start.elapsed() > CRASH_TIMEOUT {
                let problem =
                    format!("actor {} still runs. Check that its node is well", self.id());
                return Err(ErrorKind::TimedOut.because(problem));
            }
            thread::sleep(PAUSE / 10);
        }
        Ok(())
    }
}

/// What another call waits for, if it takes an unresolved `ready` as an argument.
#[ray_actor_macros::remote]
fn nothing() {}

/// It keeps neither the actor nor the ref alive.
struct Readiness {
    actor: WeakHandle,
    promise: Weak<Reference>,
}

impl Readiness {
    fn follow(self, attempt: Arc<Object>) {
        let (connection, awaited) =
            (Arc::clone(&attempt.connection), [Arc::clone(&attempt.reference)]);
        let judge = || blocking::unblock(move || self.judge(&attempt)).detach();
        connection.reactor.when_all(&awaited, judge);
    }

    fn judge(self, attempt: &Arc<Object>) {
        let answer = typed::<u32>(Ok(Arc::clone(attempt))).get();
        let native = &attempt.connection.native;
        let status = || attempt.origin.actor.and_then(|id| records::actor_status(native, &id).ok());
        let is_stale = match (&answer, status()) {
            (_, None) => false,
            (_, Some(status)) if status.state == ActorState::Dead => false,
            (Ok(process), Some(status)) => {
                status.state != ActorState::Alive || status.pid != Some(*process)
            }
            (Err(error), _) => error.kind() == ErrorKind::ActorDied,
        };
        let Some(promise) = self.promise.upgrade() else { return };
        let done = |_| ().pack().unwrap_or_else(|_| Encoded::default());
        let Some(actor) = self.actor.upgrade().filter(|_| is_stale) else {
            return promise.settle(answer.map(done));
        };
        thread::sleep(PAUSE);
        match untyped(&process_id::remote().run_in(&actor)) {
            Ok(next) => self.follow(next),
            Err(error) => promise.settle(Err(error)),
        }
    }
}
