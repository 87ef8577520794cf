use std::error::Error as StdError;
use std::iter;

use ray_actor::extension;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure in any layer. The message has the cause and what to do next.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Ray failed, or remote code did.
    #[error(transparent)]
    Ray(#[from] ray_actor::Error),
    /// A communicator failed.
    #[error(transparent)]
    Collective(#[from] hccl::Error),
    /// The datasystem failed.
    #[error(transparent)]
    Transport(#[from] yr_transport::Error),
    /// A tensor or a device refused.
    #[error(transparent)]
    Tensor(#[from] ascend_tensor::Error),
    /// This machine's accelerators could not be counted.
    #[error(transparent)]
    Accelerators(#[from] crate::accelerators::Error),
    /// Some actors did not answer in time.
    #[error("{0}")]
    TimedOut(String),
    /// The operating system refused, or some of several actors failed.
    #[error("{0}")]
    Other(String),
    /// The call does not suit its arguments, or the state of this actor.
    #[error("{0}")]
    InvalidInput(String),
    /// Another error, with what it kept from happening.
    #[error("{source}; {consequence}")]
    #[non_exhaustive]
    Caused {
        /// What could not be done.
        consequence: String,
        /// Why.
        source: Box<Error>,
    },
}

/// The sorts of root cause that a program treats differently.
///
/// An error keeps its kind when remote code returns it, also inside an `anyhow::Error`, and when it
/// fails the calls that took its ref.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Something is not installed or did not start, or a setting, token or version is wrong.
    Setup,
    /// The call does not suit its arguments, or the state of the job. Repeating it won't help.
    InvalidInput,
    /// No node, chip or CANN can do what was asked.
    Unsupported,
    /// A deadline passed.
    TimedOut,
    /// The call was cancelled before it started.
    Cancelled,
    /// An actor's or a function's process died.
    ActorDied,
    /// The cluster or a datasystem worker is dead, frozen or out of reach.
    Unavailable,
    /// A store has no room.
    StoreFull,
    /// The tensors were released, or lost with their worker or their sender.
    Expired,
    /// The host or an NPU has too little memory.
    OutOfMemory,
    /// A group did not form, has failed or was aborted. Make it again.
    GroupFailed,
    /// An NPU or its runtime failed.
    Device,
    /// Remote code returned an error of its own.
    Failed,
    /// Remote code panicked.
    Panicked,
    /// Any other failure.
    Other,
}

impl Error {
    /// What sort of failure its root cause is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Ray(error) => error.into(),
            Self::Collective(error) => error.into(),
            Self::Transport(error) => error.into(),
            Self::Tensor(error) => error.into(),
            Self::Accelerators(_) => ErrorKind::Setup,
            Self::TimedOut(_) => ErrorKind::TimedOut,
            Self::Other(_) => ErrorKind::Other,
            Self::InvalidInput(_) => ErrorKind::InvalidInput,
            Self::Caused { source, .. } => source.kind(),
        }
    }

    pub(crate) fn so(self, consequence: impl Into<String>) -> Self {
        Self::Caused { consequence: consequence.into(), source: Box::new(self) }
    }

    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::InvalidInput(problem.to_string())
    }
}

impl ErrorKind {
    /// The kind of the first of this project's errors among `error` and its sources. For an
    /// `anyhow::Error`, pass `error.as_ref()`.
    pub fn of(error: &(dyn StdError + 'static)) -> Option<Self> {
        iter::successors(Some(error), |&one| one.source()).find_map(|one| {
            (one.downcast_ref().map(Error::kind))
                .or_else(|| one.downcast_ref::<ray_actor::Error>().map(Self::from))
                .or_else(|| one.downcast_ref::<hccl::Error>().map(Self::from))
                .or_else(|| one.downcast_ref::<yr_transport::Error>().map(Self::from))
                .or_else(|| one.downcast_ref::<ascend_tensor::Error>().map(Self::from))
        })
    }

    /// How it travels inside one of Ray's errors.
    pub(crate) fn label(self) -> String {
        format!("{self:?}")
    }
}

impl From<&ray_actor::Error> for ErrorKind {
    fn from(error: &ray_actor::Error) -> Self {
        use ray_actor::ErrorKind as Theirs;
        let (root, label) = extension::root_cause(error);
        let parse = |label: &str| Self::deserialize(label.into_deserializer());
        label.map(parse).and_then(Result::<_, serde::de::value::Error>::ok).unwrap_or(match root {
            Theirs::Setup | Theirs::WrongProgram => Self::Setup,
            Theirs::Connection => Self::Unavailable,
            Theirs::InvalidInput | Theirs::NameTaken => Self::InvalidInput,
            Theirs::Infeasible => Self::Unsupported,
            Theirs::Failed => Self::Failed,
            Theirs::Panicked => Self::Panicked,
            Theirs::ActorDied => Self::ActorDied,
            Theirs::TimedOut => Self::TimedOut,
            Theirs::StoreFull => Self::StoreFull,
            Theirs::Cancelled => Self::Cancelled,
            _ => Self::Other,
        })
    }
}

impl From<&hccl::Error> for ErrorKind {
    fn from(error: &hccl::Error) -> Self {
        use hccl::ErrorKind as Theirs;
        match error.kind() {
            Theirs::InvalidInput => Self::InvalidInput,
            Theirs::Unsupported => Self::Unsupported,
            Theirs::OutOfMemory => Self::OutOfMemory,
            Theirs::TimedOut => Self::TimedOut,
            Theirs::Rendezvous | Theirs::Mismatch | Theirs::Poisoned => Self::GroupFailed,
            _ => Self::Device,
        }
    }
}

impl From<&yr_transport::Error> for ErrorKind {
    fn from(error: &yr_transport::Error) -> Self {
        use yr_transport::ErrorKind as Theirs;
        match error.kind() {
            Theirs::Setup | Theirs::WorkerStart | Theirs::NotAuthorized => Self::Setup,
            Theirs::WorkerUnavailable => Self::Unavailable,
            Theirs::StoreFull => Self::StoreFull,
            Theirs::Expired => Self::Expired,
            Theirs::TimedOut => Self::TimedOut,
            Theirs::InvalidInput | Theirs::Malformed => Self::InvalidInput,
            Theirs::OutOfMemory => Self::OutOfMemory,
            Theirs::Device => Self::Device,
            _ => Self::Other,
        }
    }
}

impl From<&ascend_tensor::Error> for ErrorKind {
    fn from(error: &ascend_tensor::Error) -> Self {
        use ascend_tensor::Error as Theirs;
        match error {
            Theirs::Unavailable(_) | Theirs::MissingSymbol(_) => Self::Unsupported,
            Theirs::VisibleDevices { .. } => Self::Setup,
            _ => (&yr_transport::Error::from(error.clone())).into(),
        }
    }
}

/// Readable when `main` returns it.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
