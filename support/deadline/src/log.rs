//! The few lines that a user should see without having asked for traces.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use parking_lot::Mutex;

static LOG: OnceLock<fn(&str)> = OnceLock::new();

/// Has them logged by this function, in place of `tracing`. Only the first call counts.
pub fn by(log: fn(&str)) {
    let _ = LOG.set(log);
}

/// The logger may block, so hold no lock that others need.
pub fn warn(line: &str) {
    match LOG.get() {
        Some(log) => log(line),
        None => tracing::warn!("{line}"),
    }
}

/// Like [`warn`], unless this process has warned of the `subject` before.
pub fn warn_once(subject: &str, detail: impl std::fmt::Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = SAID.lock().insert(subject.to_owned());
    if is_new {
        warn(&format!("{subject}: {detail}"));
    }
}
