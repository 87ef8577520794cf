//! The threads that notice when the other side of a tensor ref has died.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::{held, kept};

/// Well within the 22 seconds that a dead sender's lease has left at the least.
const PERIOD: Duration = Duration::from_secs(3);

static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Starts them, unless they run. They last as long as the process.
pub(super) fn start() {
    if IS_RUNNING.swap(true, Ordering::Relaxed) {
        return;
    }
    // Each has a thread, since a frozen peer can hold either up.
    let spawn = |round: fn()| {
        deadline::spawn("tensor-refs", move || {
            loop {
                thread::sleep(PERIOD);
                round();
            }
        })
    };
    if let Err(error) =
        spawn(held::adopt_from_the_dead).and_then(|_| spawn(kept::release_for_the_dead))
    {
        tracing::warn!(%error, "tensor refs are not watched for deaths");
        IS_RUNNING.store(false, Ordering::Relaxed);
    }
}
