//! One rank's end of a communicator: how it queues operations, is poisoned, and is destroyed.
//!
//! # Queuing
//! [`Endpoint::submit`] plans an operation as a [`Program`] of raw calls, and launches that on the
//! endpoint's stream. The first time that a program runs, HCCL sets up links, which blocks until
//! the peers run theirs. So that run is a [`BackgroundCall`], which the caller can give up on.
//! After it the program is *warm*, and runs on the caller's thread whenever the device's lock is
//! free and the stream surely has room. The ranks' [check](crate::check) of a call is a program of
//! its own, just ahead of the call's.
//!
//! # Poisoning
//! The communicator is poisoned exactly when its stream is aborted; there is no other flag. The
//! stream is aborted by whoever polls it and finds that work has failed or missed its deadline. We
//! abort it when ranks disagree about a call, when a call cannot be queued in time, and when the
//! user calls `poison`. A call that is refused while it is planned has queued nothing, and poisons
//! nothing.
//!
//! HCCL runs an operation partly on streams of its own, where a late peer could still complete it.
//! Only destroying the communicator stops those. So a stream that is aborted with work in it
//! destroys the [`RawCommunicator`] before anyone is told, and [`gate`](crate::gate) tells how that
//! gets along with a call that is under way. If it fails, the work's memory is leaked, a background
//! call is abandoned, and the error tells the user to restart the process.
//!
//! # Destroying
//! [`Endpoint::close`] runs on `destroy`, and when the last `Communicator` is dropped. It waits for
//! any call that is being queued, then for the queued work unless that is poisoned. It aborts the
//! stream, so that later calls fail, and destroys the raw communicator. Closing needs nothing from
//! the peers, beyond their part in the queued work. A drop does not wait: if work is queued, the
//! `hccl-drain` thread closes instead. Only a drop waits for sub-communicators.
//!
//! # Invariants
//! - Poisoning is final, and the first reason is the one that is reported.
//! - The raw communicator is destroyed at most once, after its stream is idle or aborted.
//! - Dropping a communicator does not close it while one of its sub-communicators lives.
//! - Locks are taken in this order: `programs`, the stream's launch lock, the device's `queuing`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fmt, mem};

use ascend_tensor::{Event, Launched, RawLaunch, Stream};
use deadline::waits;
use parking_lot::Mutex;

use crate::background::{BackgroundCall, POLL};
use crate::check::{Description, Wire};
use crate::chip::Chip;
use crate::plan::Plan;
use crate::program::Program;
use crate::raw::RawCommunicator;
use crate::{Error, ErrorKind, Result, error, gate, library};

/// A wait this short is not listed among the process's waits, which would allocate.
pub(crate) const UNLISTED: Duration = Duration::from_millis(100);
/// The most warm programs that are remembered. Forgetting one only costs its next run a thread.
const MAX_WARM: usize = 4096;
/// The 910 and the 310P round `HCCL_EXEC_TIMEOUT` down to a multiple of this many seconds.
const EXEC_TIMEOUT_STEP: f64 = 68.0;
/// The most that HCCL allows an operation when `HCCL_OP_EXPANSION_MODE` is `AIV`.
const AIV_EXEC_TIMEOUT: Duration = Duration::from_secs(1091);

/// Who this rank is, for error messages.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
}

impl Identity {
    pub(crate) fn begin_wait(&self, operation: &str) -> waits::Wait {
        waits::begin(format!("{operation} on {self}")).logged()
    }

    /// Waits for `event`, and lists a long wait among those of the process.
    pub(crate) fn wait(&self, operation: &str, event: &Event) -> ascend_tensor::Result<()> {
        if event.wait_timeout(UNLISTED)? {
            return Ok(());
        }
        let _wait = self.begin_wait(operation);
        event.wait()
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} in group {:?}", self.rank, self.world_size, self.name)
    }
}

pub(crate) struct Endpoint {
    pub(crate) identity: Arc<Identity>,
    pub(crate) chip: Chip,
    /// Whether the ranks [compare](crate::Options::check) their calls.
    pub(crate) is_checked: bool,
    pub(crate) raw: Arc<RawCommunicator>,
    /// The communicator is poisoned exactly when this is aborted.
    pub(crate) stream: Stream,
    /// HCCL's own limit, which no operation's timeout may exceed.
    longest_timeout: Duration,
    /// Locked while an operation is planned and launched, so that they are queued one at a time.
    programs: Mutex<Programs>,
}

#[derive(Default)]
struct Programs {
    /// Refilled for each operation.
    program: Program,
    warm: WarmPrograms,
    has_begun: bool,
}

/// The fingerprints of the programs whose links are set up.
pub(crate) type WarmPrograms = BTreeSet<u64>;

impl Endpoint {
    pub(crate) fn new(raw: RawCommunicator, identity: Identity, is_checked: bool) -> Result<Self> {
        let (device, raw) = (raw.device, Arc::new(raw));
        let chip = Chip::of(device);
        let longest_timeout = hccl_exec_timeout(chip, |name| env::var(name).ok());
        let asked = Arc::clone(&raw);
        let stream = Stream::for_library(device, move || match chip {
            // This chip does not support `HcclGetCommAsyncError`.
            Chip::Ascend950 => Ok(()),
            _ => asked.check_transfers().map_err(|error| error.to_string()),
        })?;
        let stopped = Arc::clone(&raw);
        let stream = stream.stopped_by(move |abort| stopped.destroy(abort).is_ok());
        let (identity, programs) = (Arc::new(identity), Mutex::default());
        Ok(Self { identity, chip, is_checked, raw, stream, longest_timeout, programs })
    }

    /// Fails if the communicator is known to be poisoned or destroyed.
    pub(crate) fn check(&self) -> Result<()> {
        self.stream.health_check().map_err(|cause| match cause {
            ascend_tensor::Error::Aborted(reason) => error::poisoned(reason),
            cause => error::poisoned(cause),
        })
    }

    /// Like `check`, but first looks whether any queued work has failed or is overdue.
    pub(crate) fn poll(&self) -> Result<()> {
        let _ = self.stream.last_event().is_done();
        self.check()
    }

    /// Adds the operation and the rank to `error`, and advice if the communicator is now poisoned.
    pub(crate) fn explain(&self, operation: &str, error: Error) -> Error {
        let error = error.during(format_args!("{operation} on {}", self.identity));
        match self.stream.health_check() {
            Ok(()) => error,
            Err(_) => error.advising_recovery(&self.stream.last_event()),
        }
    }

    pub(crate) fn poison_with(&self, error: Error) -> Error {
        self.stream.abort(&error.to_string());
        error
    }

    /// Queues the operation that `build` describes. If the caller `waits` for the peers anyway, that
    /// is only once they have agreed to it.
    pub(crate) fn submit<'a>(
        &'a self,
        operation: &'static str,
        timeout: Duration,
        waits: bool,
        build: impl FnOnce(&mut Plan<'a, '_>) -> Result<()>,
    ) -> Result<Event> {
        self.check()?;
        let timeout = timeout.min(self.longest_timeout);
        let submission = self.stream.begin(operation, timeout)?;
        let deadline = submission.deadline();
        let Some(mut programs) =
            self.programs.try_lock().or_else(|| self.programs.try_lock_until(deadline))
        else {
            let message = format!(
                "another thread's call on this communicator was still waiting for a peer after \
                 {timeout:?}"
            );
            return Err(self.poison_with(Error::new(ErrorKind::TimedOut, message)));
        };
        let Programs { program, warm, has_begun } = &mut *programs;
        let mut plan = Plan::new(self, submission, program);
        if self.is_checked && self.identity.world_size > 1 {
            plan.description = Some(Description::new(operation));
        }
        build(&mut plan)?;
        if !*has_begun {
            // CANN 8.5 takes a communicator's memory at its first call.
            library::make_room(self.stream.device());
            *has_begun = plan.program.functions().next().is_some();
        }
        let Some(description) = plan.description.take() else {
            return self.launch(operation, plan, warm);
        };
        // Once the peers have been told of the call, it is too late to refuse it.
        plan.submission.check_tensors()?;
        let wire = Wire { endpoint: self, warm, operation, deadline };
        let agreed = description.compare(wire, waits).map_err(|error| self.poison_with(error))?;
        // A launch that waits for a peer ends when the check fails, whose error then says more.
        self.launch(operation, plan, warm).map_err(|error| match agreed.is_done() {
            Err(cause @ ascend_tensor::Error::Rejected(_)) => cause.into(),
            _ => error,
        })
    }

    /// Runs a finished plan: on this thread if that cannot block, and otherwise in the background.
    pub(crate) fn launch(
        &self,
        operation: &str,
        plan: Plan<'_, '_>,
        warm: &mut WarmPrograms,
    ) -> Result<Event> {
        let Plan { mut submission, program, bytes, .. } = plan;
        let (deadline, fingerprint) = (submission.deadline(), program.fingerprint());
        let doubtful = program.doubtful_tasks(self.identity.world_size, bytes);
        submission.add_tasks(program.tasks(), doubtful);
        submission.launch_anywhere(|launch| {
            if fingerprint.is_some_and(|fingerprint| warm.contains(&fingerprint))
                && !launch.may_block()
                && let Some(_lock) = self.raw.try_lock_device()
            {
                // SAFETY: this is the launch of the plan's submission, which binds the context.
                let run = |in_use| unsafe { program.run(&in_use, launch) };
                return self.raw.enter(None).and_then(run).map_err(|error| self.cause_of(error));
            }
            let _wait = self.identity.begin_wait(operation);
            let launched;
            (launched, *program) = self.run_in_background(mem::take(program), launch, deadline)?;
            if warm.len() == MAX_WARM {
                warm.clear();
            }
            warm.extend(fingerprint);
            Ok(launched)
        })
    }

    /// A call fails when another thread poisons the communicator, whose reason then says more.
    fn cause_of(&self, error: Error) -> Error {
        self.check().err().unwrap_or(error)
    }

    /// Waits for the program's calls until `deadline`, or until the communicator is poisoned. It
    /// gives the program back, for reuse.
    fn run_in_background(
        &self,
        mut program: Program,
        launch: RawLaunch,
        deadline: Instant,
    ) -> Result<(Launched, Program)> {
        let (raw, start) = (Arc::clone(&self.raw), Instant::now());
        let is_guarded = program.functions().all(|function| self.chip.guards(function));
        let mut call = BackgroundCall::start(self.stream.device(), move || {
            let _lock = raw.lock_device()?;
            let in_use = raw.enter(is_guarded.then(gate::while_asleep).flatten())?;
            // SAFETY: the launch ends early only once the stream has stopped. That either shuts the
            // gate with nobody inside, or abandons the stream.
            unsafe { program.run(&in_use, launch) }.map(|launched| (launched, program))
        })?;
        loop {
            if let Some(result) = call.wait(POLL) {
                return result.map_err(|error| self.cause_of(error));
            }
            self.poll()?;
            if Instant::now() >= deadline {
                let message = format!(
                    "HCCL did not take the operation within {:.1?}. A peer is dead, late or in another \
                     operation, or an earlier HCCL call on this device has not returned",
                    start.elapsed()
                );
                return Err(self.poison_with(Error::new(ErrorKind::TimedOut, message)));
            }
        }
    }

    /// Lets the queued work finish, then frees HCCL's resources. Repeating it is harmless.
    pub(crate) fn close(&self) -> Result<()> {
        // This wait is bounded, because a thread that is queuing has a deadline of its own.
        let _programs = self.programs.lock();
        let drained = self.stream.health_check().map_or(Ok(()), |()| self.stream.synchronize());
        self.stream.abort("it was destroyed");
        drained.map_err(Error::from).and(self.raw.destroy(&|| ()))
    }
}

/// How long HCCL lets an operation run before it gives up. That is a failed task, which can stop
/// the whole device, so our own deadline must come no later.
fn hccl_exec_timeout(chip: Chip, variable: impl Fn(&str) -> Option<String>) -> Duration {
    let set = variable("HCCL_EXEC_TIMEOUT").and_then(|seconds| seconds.trim().parse().ok());
    let mut seconds: f64 = set.unwrap_or(1836.0);
    if matches!(chip, Chip::Ascend910 | Chip::Ascend310P) && seconds > EXEC_TIMEOUT_STEP {
        seconds -= seconds % EXEC_TIMEOUT_STEP;
    }
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    let is_aiv = variable("HCCL_OP_EXPANSION_MODE").is_some_and(|mode| mode == "AIV");
    let cap = if is_aiv { AIV_EXEC_TIMEOUT } else { Duration::MAX };
    timeout.unwrap_or(cap).min(cap)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_operation_gets_longer_than_hccl_gives_it() {
        for (chip, set, mode, seconds) in [
            (Chip::A2, None, None, 1836),
            (Chip::A2, Some("600"), None, 600),
            (Chip::A2, Some("0"), None, u64::MAX),
            (Chip::A3, Some("0"), Some("AIV"), 1091),
            (Chip::Ascend910, None, None, 1836),
            (Chip::Ascend910, Some("600"), None, 544),
            (Chip::Ascend310P, Some("135"), None, 68),
            (Chip::Ascend310P, Some("30"), None, 30),
        ] {
            let variable =
                |name: &str| if name == "HCCL_EXEC_TIMEOUT" { set } else { mode }.map(String::from);
            assert_eq!(hccl_exec_timeout(chip, variable).as_secs(), seconds, "{chip:?}, {set:?}");
        }
    }
}
