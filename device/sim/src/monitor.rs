//! What tests see and do: recorded misuse, call counts and injected faults.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::fs::OpenOptions;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::abi;
use crate::control::Copied;
use crate::error::Result;
use crate::settings::SETTINGS;
use crate::state;

/// A caller that errs in a loop must not fill the memory.
const MAX_UNREAD_MISUSE: usize = 1000;

#[derive(Default)]
struct Monitor {
    misuse: VecDeque<String>,
    calls: HashMap<&'static str, u64>,
    copied: Copied,
    faults: Vec<Fault>,
}

static MONITOR: LazyLock<Mutex<Monitor>> =
    LazyLock::new(|| Mutex::new(Monitor { faults: SETTINGS.faults.clone(), ..Monitor::default() }));
static TIMES_CLEARED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static CALL: Cell<Call> = const { Cell::new(Call { function: "", fault: None, times_cleared: 0 }) };
}

/// The C function that a thread is in.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) function: &'static str,
    /// What has been injected into it, or into the work that it queues.
    pub(crate) fault: Option<Action>,
    pub(crate) times_cleared: u64,
}

impl Call {
    /// Whether the faults have been cleared since the call began.
    pub(crate) fn is_fault_cleared(self) -> bool {
        TIMES_CLEARED.load(Ordering::SeqCst) != self.times_cleared
    }
}

#[derive(Clone)]
pub(crate) struct Fault {
    function: String,
    /// Calls to go until the one that is hit. Without it, every call is.
    countdown: Option<u64>,
    action: Action,
}

#[derive(Clone, Copy, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Action {
    #[strum(disabled)]
    Return(i32),
    Die,
    Hang,
    Spin,
    Stall,
    Fail,
    Missing,
}

impl Fault {
    pub(crate) const SYNTAX: &str = "a comma-separated list of FUNCTION[@N]=ACTION, where ACTION \
        is an error code, die, hang, spin, stall, fail or missing";

    pub(crate) fn parse_list(list: &str) -> Option<Vec<Self>> {
        list.split(',').map(|fault| Self::parse(fault.trim())).collect()
    }

    fn parse(fault: &str) -> Option<Self> {
        let (target, action) = fault.split_once('=')?;
        let (function, countdown) = match target.split_once('@') {
            Some((function, nth)) => (function, Some(nth.parse().ok().filter(|&n| n > 0)?)),
            None => (target, None),
        };
        let code = action.parse().ok().filter(|&code| code != 0);
        let action = code.map(Action::Return).or_else(|| action.parse().ok())?;
        abi::address(function).map(|_| Self { function: function.to_owned(), countdown, action })
    }
}

pub(crate) fn current_call() -> Call {
    CALL.get()
}

/// Counts a call and applies its fault, if any.
pub(crate) fn enter(function: &'static str) -> Result {
    let mut monitor = MONITOR.lock();
    *monitor.calls.entry(function).or_default() += 1;
    let mut call =
        Call { function, fault: None, times_cleared: TIMES_CLEARED.load(Ordering::SeqCst) };
    for fault in monitor.faults.iter_mut().filter(|fault| fault.function == function) {
        if matches!(fault.countdown, None | Some(1)) {
            call.fault = Some(fault.action);
        }
        fault.countdown = fault.countdown.map(|calls| calls.saturating_sub(1));
    }
    drop(monitor);
    CALL.set(call);
    match call.fault {
        Some(Action::Return(code)) => return Err(failure!(code, "injected fault")),
        // SAFETY: raising a signal touches no memory.
        Some(Action::Die) => _ = unsafe { libc::raise(libc::SIGKILL) },
        Some(Action::Hang) => state::wait_until(&mut state::lock(), |_| call.is_fault_cleared()),
        Some(Action::Spin) => {
            while !call.is_fault_cleared() {
                std::thread::yield_now();
            }
        }
        _ => {}
    }
    Ok(())
}

/// Records a broken rule against the current call.
pub(crate) fn report(text: &str) {
    report_for(CALL.get().function, text);
}

pub(crate) fn report_for(function: &str, text: &str) {
    let line = format!("{function}: {text}");
    if let Some(log) = &SETTINGS.log {
        // One write, so that the lines of several processes stay whole.
        let entry = format!("[{}] {line}\n", std::process::id());
        let file = OpenOptions::new().create(true).append(true).open(log);
        _ = file.and_then(|mut file| file.write_all(entry.as_bytes()));
    }
    let mut monitor = MONITOR.lock();
    if monitor.misuse.len() < MAX_UNREAD_MISUSE {
        monitor.misuse.push_back(line);
    }
}

pub(crate) fn next_misuse() -> Option<String> {
    MONITOR.lock().misuse.pop_front()
}

pub(crate) fn calls(prefix_or_name: &str) -> u64 {
    let matches = |function: &str| match prefix_or_name.strip_suffix('*') {
        Some(prefix) => function.starts_with(prefix),
        None => function == prefix_or_name,
    };
    let monitor = MONITOR.lock();
    monitor.calls.iter().filter(|(name, _)| matches(name)).map(|(_, count)| count).sum()
}

/// `kind` is an `aclrtMemcpyKind`.
pub(crate) fn count_copy(kind: u32, is_registered: bool, bytes: u64) {
    let copied = &mut MONITOR.lock().copied;
    match kind {
        1 => copied.to_device += bytes,
        2 => copied.to_host += bytes,
        3 => copied.on_device += bytes,
        _ => {}
    }
    if is_registered {
        copied.registered += bytes;
    }
}

pub(crate) fn copied() -> Copied {
    MONITOR.lock().copied
}

pub(crate) fn reset_counts() {
    let mut monitor = MONITOR.lock();
    monitor.calls.clear();
    monitor.copied = Copied::default();
}

pub(crate) fn is_missing(function: &str) -> bool {
    let hides = |fault: &Fault| fault.action == Action::Missing && fault.function == function;
    MONITOR.lock().faults.iter().any(hides)
}

pub(crate) fn inject(faults: Vec<Fault>) {
    MONITOR.lock().faults.extend(faults);
}

pub(crate) fn clear_faults() {
    let _state = state::lock();
    let mut monitor = MONITOR.lock();
    monitor.faults.clear();
    TIMES_CLEARED.fetch_add(1, Ordering::SeqCst);
    state::announce_change();
}
