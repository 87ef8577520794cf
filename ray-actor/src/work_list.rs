//! A list of work for a thread that exists only while there is some.

use std::{fmt, thread};

use parking_lot::Mutex;

/// The entries that the thread has not taken yet. It is `None` while there is no thread.
pub(crate) struct WorkList<T>(Mutex<Option<Vec<T>>>);

impl<T> WorkList<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Adds an entry. If no thread serves the list, starts one that runs `serve`, which must go on
    /// until [`WorkList::refill`] returns false.
    pub(crate) fn push(&self, entry: T, name: &str, serve: impl Fn() + Clone + Send + 'static) {
        let mut entries = self.0.lock();
        let has_thread = entries.is_some();
        entries.get_or_insert_default().push(entry);
        drop(entries);
        if !has_thread && thread::Builder::new().name(name.into()).spawn(serve.clone()).is_err() {
            serve();
        }
    }

    /// Moves new entries to the thread's own `pending`, and says whether that now has any.
    pub(crate) fn refill(&self, pending: &mut Vec<T>) -> bool {
        let mut entries = self.0.lock();
        pending.extend(entries.take().into_iter().flatten());
        *entries = (!pending.is_empty()).then(Vec::new);
        entries.is_some()
    }
}

impl<T> fmt::Debug for WorkList<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WorkList")
    }
}
