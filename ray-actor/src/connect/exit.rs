//! Disconnects a driver that exits with its `Ray` still alive, as one in a `static` does.
//!
//! Ray's own exit handler runs after some of the statics that it needs are gone, and then crashes.
//! The exiting thread's destructors run before every such handler.

use std::process;
use std::time::Duration;

use crate::ray::Ray;

/// Other threads' calls may hold the disconnection up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(35);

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
        // Ray's thread-local values are gone from this thread already, so another must close it.
        let _ = deadline::run("ray-exit", CLOSE_TIMEOUT, move || ray.connection().native.close());
    }
}
