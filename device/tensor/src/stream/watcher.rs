//! Wakes the tasks that await events, from one thread that lives only while there are any.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;
use std::thread;
use std::time::Instant;

use parking_lot::Mutex;

use super::event::{Event, pause};

/// The events and wakers that the thread has not yet taken. It is `None` while no thread runs.
static REQUESTS: Mutex<Option<Vec<(Event, Waker)>>> = Mutex::new(None);

pub(super) fn wake_when_settled(event: &Event, waker: &Waker) {
    let mut requests = REQUESTS.lock();
    let thread = || thread::Builder::new().name("ascend-watcher".to_owned());
    if requests.is_none() && thread().spawn(watch).is_err() {
        // Without a thread, the task has to poll again by itself.
        drop(requests);
        return waker.wake_by_ref();
    }
    requests.get_or_insert_default().push((event.clone(), waker.clone()));
}

fn watch() {
    let mut watched: Vec<(Event, Waker)> = Vec::new();
    let mut last_request = Instant::now();
    loop {
        let mut requests = REQUESTS.lock();
        let new = requests.take().unwrap_or_default();
        if new.is_empty() && watched.is_empty() {
            return;
        }
        *requests = Some(Vec::new());
        drop(requests);

        for (event, waker) in new {
            let is_repeat = watched.iter().any(|(known, known_waker)| {
                known.same_stream(&event)
                    && known.number == event.number
                    && known_waker.will_wake(&waker)
            });
            if !is_repeat {
                watched.push((event, waker));
                last_request = Instant::now();
            }
        }
        let settled = watched.extract_if(.., |(event, _)| event.queue.is_ready(event.number));
        // A waker is the caller's code, and its panic must not strand the other tasks.
        settled.for_each(|(_, waker)| drop(catch_unwind(AssertUnwindSafe(|| waker.wake()))));
        pause(last_request.elapsed());
    }
}
