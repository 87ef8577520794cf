/// The result of a transport call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message has the cause and what to do next.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Where the facts begin in `message`, after the advice.
    facts_at: usize,
    exceeds_store: bool,
}

/// The sorts of [`Error`] that callers treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The datasystem is not installed, or a setting is missing or wrong.
    Setup,
    /// A managed worker did not start.
    WorkerStart,
    /// The worker is dead, frozen or out of reach.
    WorkerUnavailable,
    /// The worker refused the token or keys.
    NotAuthorized,
    /// The store has no room for the object.
    StoreFull,
    /// The object was released, outlived its lease, or was lost with its worker.
    Expired,
    /// The caller's deadline passed.
    TimedOut,
    /// The tensors or names given don't suit the call. Nothing was changed.
    InvalidInput,
    /// A handle or stored value is damaged, or comes from a later version.
    Malformed,
    /// This process or its NPU has no memory for a copy.
    OutOfMemory,
    /// An NPU or its runtime failed.
    Device,
    /// Any other failure, with the datasystem's own code and text.
    Other,
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the object is larger than the whole store, so that waiting for room is of no use.
    pub fn exceeds_store(&self) -> bool {
        self.exceeds_store
    }

    /// Puts `advice` ahead of the facts, in place of any other. For the crates of this project,
    /// which know better what their callers can do. Not a stable API.
    #[doc(hidden)]
    #[must_use]
    pub fn advising(self, advice: &str) -> Self {
        let message = format!("{advice} {}", &self.message[self.facts_at..]);
        Self { message, facts_at: advice.len() + 1, ..self }
    }

    pub(crate) fn too_large(message: String) -> Self {
        Self { exceeds_store: true, ..ErrorKind::StoreFull.because(message) }
    }
}

impl ErrorKind {
    /// For the crates of this project that build on this one. Not a stable API.
    #[doc(hidden)]
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into(), facts_at: 0, exceeds_store: false }
    }
}

impl From<sdk_loader::Error> for Error {
    fn from(error: sdk_loader::Error) -> Self {
        ErrorKind::Setup.because(match error {
            sdk_loader::Error::NotInstalled { .. } => {
                format!("Missing optional dependency 'datasystem': {error}")
            }
            _ => error.to_string(),
        })
    }
}

impl From<ascend_tensor::Error> for Error {
    fn from(error: ascend_tensor::Error) -> Self {
        use ascend_tensor::Error::{
            Invalid, OutOfMemory, ReadOnly, Shared, TimedOut, TooLarge, UnknownDType,
        };
        let kind = match error {
            Invalid { .. } | UnknownDType(_) | TooLarge { .. } | ReadOnly | Shared => {
                ErrorKind::InvalidInput
            }
            OutOfMemory { .. } => ErrorKind::OutOfMemory,
            TimedOut { .. } => ErrorKind::TimedOut,
            _ => ErrorKind::Device,
        };
        kind.because(error.to_string())
    }
}
