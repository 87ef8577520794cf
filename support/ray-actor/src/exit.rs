//! Disconnects a driver that exits with its `Ray` still alive, as one in a `static` does.
//!
//! Ray's own exit handler runs after some of the statics that it needs are gone, and then crashes.
//! The exiting thread's destructors run before every such handler.

use std::sync::mpsc;
use std::time::Duration;
use std::{process, thread};

use crate::Ray;

/// Other threads' calls may hold the disconnection up.
const PATIENCE: Duration = Duration::from_secs(35);

struct Disconnect {
    process: u32,
}

/// Call this on the main thread.
pub(crate) fn disconnect_when_this_thread_exits() {
    thread_local! {
        static GUARD: Disconnect = Disconnect { process: process::id() };
    }
    GUARD.with(|_| ());
}

impl Drop for Disconnect {
    fn drop(&mut self) {
        // A forked child has none of Ray's threads.
        let Some(ray) = (self.process == process::id()).then(Ray::current_unless_busy).flatten()
        else {
            return;
        };
        // Ray's thread-local values are gone from this thread already.
        let (done, finished) = mpsc::channel::<()>();
        let _ = thread::Builder::new().spawn(move || {
            ray.session().native.close();
            drop(done);
        });
        let _ = finished.recv_timeout(PATIENCE);
    }
}
