//! Checks that this machine is ready for collectives and transport, and says how to mend it.
//!
//! ```no_run
//! let report = ray_ascend_cluster::doctor::examine(std::time::Duration::from_secs(10));
//! for check in &report.checks {
//!     println!("{}: {}", check.name, check.detail);
//! }
//! ```
//!
#![doc = include_str!("checks.md")]

mod ascend;
mod memory;
mod network;
mod secrets;
mod services;
mod software;

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;

use sdk_loader::variable;

#[doc(hidden)]
pub use self::secrets::hide as hide_secrets;
use crate::accelerators::{Accelerator, Inventory};

/// How a [`Check`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// It works.
    Ok,
    /// Nothing on this machine needs it.
    Skipped,
    /// It works, but may not do what was meant.
    Warning,
    /// Jobs will fail.
    Failed,
}

/// One thing that was looked at.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What it is, such as `driver`.
    pub name: &'static str,
    /// How the check ended.
    pub status: Status,
    /// What was seen.
    pub detail: String,
    /// What to do, for each warning and failure.
    pub fix: Option<String>,
}

/// What [`examine`] saw. It holds no token, key or password.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether no check failed.
    pub healthy: bool,
    /// What this machine is ready for, in a sentence.
    pub summary: String,
    /// Every check, in a fixed order.
    pub checks: Vec<Check>,
}

/// What the checks need to know.
#[derive(Clone, Copy)]
struct Context {
    npus: u32,
    is_simulated: bool,
    /// Python programs need no ray-cpp, and may do without Ray.
    is_for_python: bool,
    timeout: Duration,
}

impl Context {
    fn has_npus(self) -> bool {
        self.npus > 0 || self.is_simulated
    }

    /// For one exchange with a server, so that its own error comes before the deadline.
    fn network_timeout(self) -> Duration {
        self.timeout / 10 * 3
    }
}

type Test = fn(Context) -> Result<Outcome, Outcome>;

const TESTS: [(&str, Test); 14] = [
    ("driver", ascend::driver),
    ("cann", ascend::cann),
    ("devices", ascend::devices),
    ("fast-routes", ascend::fast_routes),
    ("compiler", software::compiler),
    ("ray", software::ray),
    ("ray-cluster", services::ray_cluster),
    ("datasystem", software::datasystem),
    ("datasystem-worker", services::datasystem_worker),
    ("etcd", services::etcd),
    ("shared-memory", memory::shared_memory),
    ("hccl-ports", network::ports),
    ("hccl-interface", network::interface),
    ("npu-network", network::npu_addresses),
];

/// Runs every check at once. One that has not ended after `timeout` fails, and is left behind.
///
/// It installs nothing, and contacts only the servers that the environment names.
pub fn examine(timeout: Duration) -> Report {
    run_checks(timeout, false)
}

/// Like [`examine`], for the Python package. Not a stable API.
#[doc(hidden)]
pub fn examine_for_python(timeout: Duration) -> Report {
    run_checks(timeout, true)
}

fn run_checks(timeout: Duration, is_for_python: bool) -> Report {
    let start = Instant::now();
    let node = Inventory::detect_in("/").unwrap_or_default();
    let context = Context {
        npus: crate::accelerators::installed_npus(),
        is_simulated: variable("RAY_ASCEND_SIM").is_some(),
        is_for_python,
        timeout,
    };
    let running = TESTS.map(|(name, test)| {
        let thread = thread::Builder::new().name(name.into());
        (name, deadline::Call::start(thread, move || test(context)))
    });
    let checks = Vec::from(running.map(|(name, call)| {
        let outcome = call.and_then(|call| call.wait(timeout.saturating_sub(start.elapsed())));
        let (Ok(outcome) | Err(outcome)) = outcome.unwrap_or_else(|_| {
            Err(failed(
                format!("the check did not end within {timeout:?}"),
                "Run `ray-ascend setup`, so that nothing is left to compile, and raise --timeout",
            ))
        });
        let (detail, fix) =
            (hide_secrets(&outcome.detail), outcome.fix.as_deref().map(hide_secrets));
        Check { name, status: outcome.status, detail, fix }
    }));

    let failures = checks.iter().filter(|check| check.status == Status::Failed).count();
    let summary = match failures {
        0 if context.is_simulated => {
            "Healthy for CPU transport, and for collectives on simulated NPUs.".to_owned()
        }
        0 if context.npus > 0 => "Healthy for collectives and transport on Ascend NPUs.".to_owned(),
        0 if node.count(Accelerator::Dcu) > 0 => {
            "Healthy for CPU transport. This machine has DCUs and no NPU, and HCCL is for \
             Ascend only."
                .to_owned()
        }
        0 => "Healthy for CPU transport. This machine has no NPU.".to_owned(),
        _ => format!("{failures} of {} checks failed.", checks.len()),
    };
    Report { healthy: failures == 0, summary, checks }
}

/// A [`Check`] without its name. A test returns it as `Err` to end early.
struct Outcome {
    status: Status,
    detail: String,
    fix: Option<String>,
}

fn ok(detail: impl Into<String>) -> Outcome {
    Outcome { status: Status::Ok, detail: detail.into(), fix: None }
}

fn skipped(reason: &str) -> Outcome {
    Outcome { status: Status::Skipped, ..ok(reason) }
}

fn warning(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome { status: Status::Warning, ..failed(detail, fix) }
}

fn failed(detail: impl Into<String>, fix: impl Into<String>) -> Outcome {
    Outcome { status: Status::Failed, detail: detail.into(), fix: Some(fix.into()) }
}

/// The last sentence of each of our errors is its fix.
impl<E: Display> From<E> for Outcome {
    fn from(error: E) -> Self {
        let message = secrets::hide(&error.to_string());
        let last_break = ["\n", ". "].iter().filter_map(|end| message.rfind(end)).max();
        match last_break {
            Some(at) => failed(&message[..at], message[at + 1..].trim()),
            None => failed(message, "Remove that cause, and run `ray-ascend doctor` again"),
        }
    }
}
