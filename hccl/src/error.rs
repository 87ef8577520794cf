//! What can go wrong, with the way out.

use std::fmt::Display;

use ascend_tensor::Event;
use cann::LoadError;
use hccl_sys::{HcclResult, MissingSymbol};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

const REBUILD: &str = "Drop this communicator on every rank, and make a new one";
const RESTART: &str = "HCCL cannot cancel that call, so the device takes no more such \
    calls until it returns: restart this process";

pub(crate) const STOPPED: &str = "A failed task has stopped this process's work on the device for \
    good, so no new communicator can help: restart this process";
const UNSTOPPED: &str =
    "HCCL could not be stopped, and may still use the operation's tensors: restart this process";

/// A failure. Its text names the operation, the rank, the cause and what to do next.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    vendor_code: Option<i32>,
    message: String,
}

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused before anything was queued. The communicator is still usable.
    InvalidInput,
    /// This chip or this CANN cannot do it, or there is no CANN or no such device.
    Unsupported,
    /// The device or the host has too little memory.
    OutOfMemory,
    /// The ranks did not all meet, or one of them reported a failure of its own.
    Rendezvous,
    /// The deadline passed: a peer is dead, late, or in another operation.
    TimedOut,
    /// Two ranks [disagree](crate::Options::check) about a call. A blocking one has written nothing.
    Mismatch,
    /// The communicator has failed earlier, was [poisoned](crate::Communicator::poison), or was
    /// destroyed.
    Poisoned,
    /// HCCL, ACL or the operating system reported a failure.
    Runtime,
}

impl Error {
    /// What kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `HcclResult` or `aclError` behind this failure, if there is one.
    pub fn vendor_code(&self) -> Option<i32> {
        self.vendor_code
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, vendor_code: None, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// For a call to HCCL that has outlasted its deadline, and still runs.
    pub(crate) fn stuck(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::TimedOut, message).advising(RESTART)
    }

    pub(crate) fn during(self, activity: impl Display) -> Self {
        Self { message: format!("{activity}: {}", self.message), ..self }
    }

    pub(crate) fn advising(self, advice: &str) -> Self {
        Self { message: format!("{}. {advice}", self.message), ..self }
    }

    /// Says how to go on after the communicator whose stream has this `event` has been poisoned.
    pub(crate) fn advising_recovery(self, event: &Event) -> Self {
        self.advising(match event.is_abandoned() {
            true => UNSTOPPED,
            false if event.device().has_stopped() => STOPPED,
            false => REBUILD,
        })
    }
}

impl From<ascend_tensor::Error> for Error {
    fn from(error: ascend_tensor::Error) -> Self {
        use ascend_tensor::Error as Cause;
        let new = |kind| Self::new(kind, error.to_string());
        match &error {
            Cause::Invalid { problem, .. } => Self::invalid(problem),
            Cause::TimedOut { .. } => {
                new(ErrorKind::TimedOut).advising("A peer is dead, late or in another operation")
            }
            Cause::Rejected(_) => new(ErrorKind::Mismatch),
            Cause::Aborted(reason) => poisoned(reason),
            Cause::Acl { code, .. } => Self { vendor_code: Some(*code), ..new(ErrorKind::Runtime) },
            Cause::OutOfMemory { .. } => new(ErrorKind::OutOfMemory),
            Cause::Unavailable(_) | Cause::MissingSymbol(_) | Cause::VisibleDevices { .. } => {
                new(ErrorKind::Unsupported)
            }
            _ => new(ErrorKind::InvalidInput),
        }
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::new(ErrorKind::Unsupported, error.to_string())
    }
}

impl From<MissingSymbol> for Error {
    fn from(MissingSymbol(function): MissingSymbol) -> Self {
        let message = format!(
            "unsupported: the installed CANN has no function {function}. Install a newer CANN; from \
             8.5 on, check that libhcomm.so is beside libhccl.so"
        );
        Self::new(ErrorKind::Unsupported, message)
    }
}

pub(crate) fn poisoned(reason: impl Display) -> Error {
    Error::new(ErrorKind::Poisoned, format!("the communicator is no longer usable ({reason})"))
}

/// Calls an HCCL function, and locks a missing symbol or an error code into an [`Error`].
macro_rules! call {
    ($hccl:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::error::check(stringify!($function), $hccl.$function($($argument),*))
    };
}
pub(crate) use call;

#[inline]
pub(crate) fn check(function: &str, result: Result<HcclResult, MissingSymbol>) -> Result<()> {
    match result? {
        HcclResult::HCCL_SUCCESS => Ok(()),
        code => Err(failure(function, code)),
    }
}

#[cold]
fn failure(function: &str, code: HcclResult) -> Error {
    let (kind, advice) = match code {
        // A link that timed out is reported as "not found".
        HcclResult::HCCL_E_NOT_FOUND | HcclResult::HCCL_E_TIMEOUT => (
            ErrorKind::TimedOut,
            "A peer is dead or late. If it is only slow, raise HCCL_CONNECT_TIMEOUT (seconds) \
             on every rank",
        ),
        HcclResult::HCCL_E_UNAVAIL | HcclResult::HCCL_E_TCP_CONNECT => (
            ErrorKind::Runtime,
            "If a port is taken, as when jobs share a host or a device, set both \
             HCCL_HOST_SOCKET_PORT_RANGE and HCCL_NPU_SOCKET_PORT_RANGE to `auto`. If a peer is \
             out of reach, set HCCL_SOCKET_IFNAME",
        ),
        HcclResult::HCCL_E_MEMORY | HcclResult::HCCL_E_OOM => (
            ErrorKind::OutOfMemory,
            "A communicator takes twice HCCL_BUFFSIZE (200 MB by default): lower that, or free \
             device memory",
        ),
        HcclResult::HCCL_E_NOT_SUPPORT if function.starts_with("HcclCommInit") => (
            ErrorKind::Unsupported,
            "On an A2 with 16 NPUs, take like ones of both halves, or set HCCL_INTRA_ROCE_ENABLE=1",
        ),
        HcclResult::HCCL_E_NOT_SUPPORT => {
            (ErrorKind::Unsupported, "Use another dtype or operation on this chip")
        }
        HcclResult::HCCL_E_PARA => (
            ErrorKind::Runtime,
            "Check that each rank has a device of its own, and that all make the same call; \
             `Options::check` finds ranks that disagree",
        ),
        _ => (ErrorKind::Runtime, "See CANN's log under ~/ascend/log"),
    };
    let text = cann::recent_error_text().map(|text| format!(" ({text})")).unwrap_or_default();
    let message = format!("{function} failed with HCCL error {}{text}. {advice}", code.0);
    Error { kind, vendor_code: Some(code.0.cast_signed()), message }
}
