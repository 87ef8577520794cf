//! One rank's share of a group: queuing its operations, and ending it.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fmt, mem};

use ascend_tensor::{Device, Event, Stream};
use parking_lot::Mutex;

use crate::background::{BackgroundCall, POLL};
use crate::chip::Chip;
use crate::error::{self, REBUILD, RESTART};
use crate::handle::Handle;
use crate::plan::Plan;
use crate::program::Program;
use crate::{Error, ErrorKind, Result};

/// The most fingerprints that are remembered. Forgetting one costs a thread's start.
const MAX_WARM: usize = 4096;
/// Ample for a cancelled thread to stop, unless it is blocked inside HCCL.
const STOP_GRACE: Duration = Duration::from_millis(500);
/// How long a thread that is blocked inside HCCL gets to notice the communicator's destruction.
const INTERRUPT_GRACE: Duration = Duration::from_secs(3);
/// The 910 and the 310P round `HCCL_EXEC_TIMEOUT` down to a multiple of this many seconds.
const EXEC_TIMEOUT_STEP: f64 = 68.0;

/// Who this rank is, for error messages.
#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} in group {:?}", self.rank, self.world_size, self.name)
    }
}

pub(crate) struct Group {
    pub(crate) identity: Arc<Identity>,
    pub(crate) chip: Chip,
    pub(crate) is_checked: bool,
    pub(crate) handle: Arc<Handle>,
    /// The group is poisoned exactly when this is aborted.
    pub(crate) stream: Stream,
    longest_timeout: Duration,
    /// Held for the whole of queuing an operation.
    desk: Mutex<Desk>,
}

#[derive(Default)]
struct Desk {
    program: Program,
    warm: WarmPrograms,
}

/// The fingerprints of the programs whose links are set up.
pub(crate) type WarmPrograms = BTreeSet<u64>;

impl Group {
    pub(crate) fn new(
        handle: Handle,
        device: Device,
        identity: Identity,
        is_checked: bool,
    ) -> Result<Self> {
        let (handle, chip) = (Arc::new(handle), Chip::of(device));
        let longest_timeout = hccl_exec_timeout(chip, |name| env::var(name).ok());
        // The 950 has no `HcclGetCommAsyncError` to ask.
        let asked = (chip != Chip::Ascend950).then(|| Arc::clone(&handle));
        let stream = Stream::for_library(device, longest_timeout, move || {
            asked
                .iter()
                .try_for_each(|raw| raw.check_transfers())
                .map_err(|error| error.to_string())
        })?;
        let identity = Arc::new(identity);
        Ok(Self {
            identity,
            chip,
            is_checked,
            handle,
            stream,
            longest_timeout,
            desk: Mutex::default(),
        })
    }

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

    /// Says where `error` happened, and whether the communicator outlived it.
    pub(crate) fn explain(&self, operation: &str, error: Error) -> Error {
        let error = error.during(format_args!("{operation} on {}", self.identity));
        if self.stream.health_check().is_ok() { error } else { error.advising(REBUILD) }
    }

    pub(crate) fn poison_with(&self, error: Error) -> Error {
        self.stream.abort(&error.to_string());
        error
    }

    /// Queues the operation that `build` describes.
    pub(crate) fn submit<'a>(
        &'a self,
        operation: &'static str,
        timeout: Duration,
        build: impl FnOnce(&mut Plan<'a, '_>) -> Result<()>,
    ) -> Result<Event> {
        self.check()?;
        let timeout = timeout.min(self.longest_timeout);
        let submission = self.stream.begin(operation, timeout)?;
        let deadline = submission.deadline();
        let Some(mut desk) = self.desk.try_lock().or_else(|| self.desk.try_lock_until(deadline))
        else {
            let message = format!(
                "another thread's call on this communicator was still waiting for a peer after \
                 {timeout:?}"
            );
            return Err(self.poison_with(Error::new(ErrorKind::TimedOut, message)));
        };
        let Desk { program, warm } = &mut *desk;
        let mut plan = Plan::new(self, submission, program, self.is_checked.then_some(operation));
        build(&mut plan)?;
        if let Some(claims) = plan.claims.take() {
            claims
                .compare(self, warm, operation, deadline)
                .map_err(|error| self.poison_with(error))?;
        }
        self.launch(plan, warm)
    }

    pub(crate) fn launch(&self, plan: Plan<'_, '_>, warm: &mut WarmPrograms) -> Result<Event> {
        let Plan { submission, program, .. } = plan;
        let (deadline, fingerprint) = (submission.deadline(), program.fingerprint());
        submission.launch(|stream| {
            if fingerprint.is_some_and(|fingerprint| warm.contains(&fingerprint))
                && let Some(_turn) = self.handle.try_turn()
            {
                // SAFETY: this is the launch of the plan's submission, which binds the context.
                return unsafe { program.run(&self.handle, stream) };
            }
            *program = self.run_on_helper(mem::take(program), stream, deadline)?;
            if warm.len() == MAX_WARM {
                warm.clear();
            }
            warm.extend(fingerprint);
            Ok(())
        })
    }

    /// A program's first run sets up links, which blocks until the peers run theirs.
    fn run_on_helper(
        &self,
        mut program: Program,
        stream: *mut c_void,
        deadline: Instant,
    ) -> Result<Program> {
        let (handle, stream) = (Arc::clone(&self.handle), stream.expose_provenance());
        let start = Instant::now();
        let mut helper = BackgroundCall::start(self.stream.device(), move || {
            let _turn = handle.turn()?;
            // SAFETY: the launch lasts until this returns, or else the stream is abandoned, which
            // keeps it and the buffers alive for good.
            unsafe { program.run(&handle, std::ptr::with_exposed_provenance_mut(stream)) }
                .map(|()| program)
        })?;
        let error = loop {
            if let Some(result) = helper.wait(POLL) {
                return result;
            }
            if let Err(error) = self.poll() {
                break error;
            }
            if Instant::now() >= deadline {
                let message = format!(
                    "HCCL did not take the operation within {:.1?}. A peer is dead, late or in another \
                     operation, or an earlier HCCL call on this device has not returned",
                    start.elapsed()
                );
                break self.poison_with(Error::new(ErrorKind::TimedOut, message));
            }
        };
        self.handle.cancel();
        let has_stopped = helper.wait(STOP_GRACE).is_some() || {
            let _ = self.handle.destroy();
            helper.wait(INTERRUPT_GRACE).is_some()
        };
        if has_stopped {
            return Err(error);
        }
        self.stream.abandon(&error.to_string());
        Err(error.advising(RESTART))
    }

    /// Lets the queued work finish, then frees HCCL's resources. Repeating it is harmless.
    pub(crate) fn close(&self) -> Result<()> {
        // Whoever holds the desk gives it up by its own deadline.
        let _desk = self.desk.lock();
        let drained = self.stream.health_check().map_or(Ok(()), |()| self.stream.synchronize());
        self.stream.abort("it was destroyed");
        // HCCL runs parts of an operation on streams of its own, which only this stops.
        let destroyed =
            self.handle.destroy().inspect_err(|error| self.stream.abandon(&error.to_string()));
        drained.map_err(Error::from).and(destroyed)
    }
}

/// After this long HCCL fails an operation, in a way that a busy stream does not show.
fn hccl_exec_timeout(chip: Chip, variable: impl Fn(&str) -> Option<String>) -> Duration {
    let set = variable("HCCL_EXEC_TIMEOUT").and_then(|seconds| seconds.trim().parse().ok());
    let mut seconds: f64 = set.unwrap_or(1836.0);
    if matches!(chip, Chip::Ascend910 | Chip::Ascend310P) && seconds > EXEC_TIMEOUT_STEP {
        seconds -= seconds % EXEC_TIMEOUT_STEP;
    }
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    let is_aiv = variable("HCCL_OP_EXPANSION_MODE").is_some_and(|mode| mode == "AIV");
    timeout.unwrap_or(Duration::MAX).min(if is_aiv {
        Duration::from_secs(1091)
    } else {
        Duration::MAX
    })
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
