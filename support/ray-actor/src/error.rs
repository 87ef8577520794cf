use serde::{Deserialize, Serialize};

/// The result of a call to Ray.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed, here or in an actor. The message has the cause and what to do next.
#[derive(Clone, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The sorts of [`Error`] that callers treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Ray is not installed, or a local cluster did not start.
    Setup,
    /// The cluster's address, token or version is wrong, none of its nodes can run this program, or
    /// the connection has been closed.
    Connection,
    /// An option or a value does not suit the call.
    InvalidInput,
    /// No node that can run this program has the resources that were asked for.
    Infeasible,
    /// Another actor has this name.
    NameTaken,
    /// The node lacks this program, or has another build of it.
    WrongProgram,
    /// The remote code returned an error, or raised a Python exception.
    Failed,
    /// The remote code panicked.
    Panicked,
    /// A ref that was passed as an argument had failed, so the remote code did not run.
    ArgumentFailed,
    /// The actor, or a function's process, died before it replied. A restartable actor may be back
    /// by now.
    ActorDied,
    /// The deadline passed. The call goes on, and can be waited for again.
    TimedOut,
    /// Ray's object store has no room.
    StoreFull,
    /// Any other failure, in Ray's own words.
    Other,
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn during(self, call: &str) -> Self {
        self.kind.because(format!("{call}: {}", self.message))
    }
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

/// Readable when `main` returns it.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl From<sdk_loader::Error> for Error {
    fn from(error: sdk_loader::Error) -> Self {
        ErrorKind::Setup.because(error.to_string())
    }
}
