//! Work on several threads, for as long as one call lasts. A pool would not survive a `fork`.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use parking_lot::Mutex;

/// The bytes that a thread should write at a time: few enough that all threads finish together.
pub const TASK_BYTES: usize = 2 << 20;
/// About this many threads use all the memory bandwidth of a CPU socket.
const MOST_THREADS: usize = 8;

/// How many threads a large copy should use on this machine.
pub fn threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get));
    MOST_THREADS.min(*CORES)
}

/// Gives `work`'s result for each item, in order. It uses up to `threads`, the caller's among them.
pub fn in_parallel<T: Send, R: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let items = Vec::from_iter(items);
    let helpers = threads.min(items.len()).saturating_sub(1);
    if helpers == 0 {
        return items.into_iter().map(work).collect();
    }
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.into_iter().zip(&mut results));
    let next = || queue.lock().next();
    let drain = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    thread::scope(|scope| {
        for _ in 0..helpers {
            // If a thread can't be had, the others do its share.
            let _ = thread::Builder::new().name("ascend-helper".into()).spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_iter().flatten().collect()
}

/// Like [`in_parallel`], but it begins no item after one has failed.
pub fn try_in_parallel<T: Send, R: Send, E: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let has_failed = AtomicBool::new(false);
    let unless_failed = |item| {
        let outcome = (!has_failed.load(Ordering::Relaxed)).then(|| work(item))?;
        has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
        Some(outcome)
    };
    in_parallel(threads, items, unless_failed).into_iter().flatten().collect()
}
