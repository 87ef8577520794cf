use std::fmt;
use std::net::SocketAddr;

/// The result of a transport call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message has the cause and what to do next, and the methods give the same
/// facts as data.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    /// It comes ahead of the message, and a caller that knows better may replace it.
    advice: Option<String>,
    message: String,
    worker: Option<SocketAddr>,
    key: Option<String>,
    tensor: Option<String>,
    code: Option<i32>,
    shortfall: Option<Shortfall>,
    holder_has_left: bool,
}

/// The sizes of an object and of a store that can never hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortfall {
    /// What the object would take.
    pub needed_bytes: u64,
    /// The most that the store holds.
    pub capacity_bytes: u64,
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
        self.0.kind
    }

    /// The datasystem worker that refused, or did not answer.
    pub fn worker(&self) -> Option<SocketAddr> {
        self.0.worker
    }

    /// The key in the store that the request was about, or the first of several.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// The name of the tensor whose target does not suit it.
    pub fn tensor(&self) -> Option<&str> {
        self.0.tensor.as_deref()
    }

    /// The datasystem's status code, for a request that failed.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// The sizes, if the object is larger than the whole store.
    pub fn shortfall(&self) -> Option<Shortfall> {
        self.0.shortfall
    }

    /// Whether the object is larger than the whole store, so that waiting for room is of no use.
    pub fn exceeds_store(&self) -> bool {
        self.0.shortfall.is_some()
    }

    /// Puts `advice` ahead of the facts, in place of any other. It is for code that knows better
    /// what its own callers can do.
    #[must_use]
    pub fn advising(mut self, advice: impl Into<String>) -> Self {
        self.0.advice = Some(advice.into());
        self
    }

    /// The same error with another message, which `rewrite` makes from the present one.
    #[must_use]
    pub fn reworded(mut self, rewrite: impl FnOnce(&Self) -> String) -> Self {
        (self.0.message, self.0.advice) = (rewrite(&self), None);
        self
    }

    /// Names the worker that is at fault.
    #[must_use]
    pub fn at_worker(mut self, worker: SocketAddr) -> Self {
        self.0.worker = Some(worker);
        self
    }

    pub(crate) fn of_key(mut self, key: Option<&str>) -> Self {
        self.0.key = key.map(str::to_owned);
        self
    }

    /// Refuses a call because of the tensor or column of this name.
    pub(crate) fn of_tensor(name: &str, message: String) -> Self {
        let mut error = ErrorKind::InvalidInput.because(message);
        error.0.tensor = Some(name.to_owned());
        error
    }

    /// Says how much room was needed.
    #[must_use]
    pub fn with_shortfall(mut self, needed_bytes: u64, capacity_bytes: u64) -> Self {
        let shortfall = Shortfall { needed_bytes, capacity_bytes };
        self.0.shortfall = Some(shortfall);
        self
    }

    pub(crate) fn with_status(mut self, code: i32, holder_has_left: bool) -> Self {
        (self.0.code, self.0.holder_has_left) = (Some(code), holder_has_left);
        self
    }

    /// Whether the head knows the key, but its worker is not in the cluster or was restarted.
    pub(crate) fn holder_has_left(&self) -> bool {
        self.0.holder_has_left
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            Details { advice: Some(advice), message, .. } => write!(f, "{advice} {message}"),
            Details { message, .. } => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {}

impl ErrorKind {
    /// An error of this kind, for code that builds on this crate and shares its errors.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error(Box::new(Details {
            kind: self,
            advice: None,
            message: message.into(),
            worker: None,
            key: None,
            tensor: None,
            code: None,
            shortfall: None,
            holder_has_left: false,
        }))
    }
}

impl From<deadline::Error> for Error {
    fn from(error: deadline::Error) -> Self {
        ErrorKind::Other.because(error.to_string())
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
