use std::{fmt, iter};

use serde::{Deserialize, Serialize};

/// The result of a call to Ray.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed, here or in an actor.
///
/// The message starts with the root cause and what to do next. It ends with the calls that the
/// failure passed through. If remote code returned an error with sources,
/// [`source`](std::error::Error::source) leads through their texts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    /// The kind that it began with.
    root_kind: ErrorKind,
    message: String,
    /// From the innermost call outwards.
    places: Vec<String>,
    /// The root cause's kind, in the words of the crate that built on this one.
    label: Option<String>,
    source: Option<Box<Source>>,
}

/// An error of another process, as text.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
struct Source {
    message: String,
    source: Option<Box<Source>>,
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
    /// The call was [cancelled](crate::ObjectRef::cancel) before it started.
    Cancelled,
    /// The tensors of a result or an argument could not be stored or fetched.
    Transport,
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn during(mut self, place: impl Into<String>) -> Self {
        self.places.push(place.into());
        self
    }

    /// Moves the calls to the front, since a Python traceback has its root cause last.
    pub(crate) fn in_pythons_order(mut self) -> Self {
        for place in self.places.drain(..) {
            let verb = if place.starts_with("argument") { " failed" } else { "" };
            self.message = format!("{place}{verb}: {}", self.message);
        }
        self
    }

    /// Whether this program made it, and not Ray.
    pub(crate) fn has_place(&self) -> bool {
        !self.places.is_empty()
    }

    /// The same failure, as it looks to a call that needed the one that failed.
    pub(crate) fn of_an_argument(self) -> Self {
        Self { kind: ErrorKind::ArgumentFailed, ..self }
    }

    /// The same failure, as that of the remote code.
    pub(crate) fn of_the_callee(self) -> Self {
        Self { kind: ErrorKind::Failed, ..self }
    }

    pub(crate) fn labelled(self, label: Option<String>) -> Self {
        Self { label, ..self }
    }
}

/// The root cause's kind, and what [`Carrier::label`](crate::extension::Carrier::label) made of it.
pub fn root_cause(error: &Error) -> (ErrorKind, Option<&str>) {
    (error.root_kind, error.label.as_deref())
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Into<String>) -> Error {
        let (message, places) = (message.into(), Vec::new());
        Error { kind: self, root_kind: self, message, places, label: None, source: None }
    }

    /// Keeps the texts of `error` and its sources, and puts the last of them first.
    pub(crate) fn caused_by(self, error: &(dyn std::error::Error + 'static)) -> Error {
        let texts: Vec<_> =
            iter::successors(Some(error), |one| one.source()).map(ToString::to_string).collect();
        let root = &texts[texts.len() - 1];
        let mut message = root.clone();
        for pair in texts.windows(2).rev() {
            // Many errors repeat their source's text, at their end or, as ours do, at their start.
            let (outer, inner) = (&pair[0], &pair[1]);
            if outer.starts_with(root) {
                message.clone_from(outer);
            } else {
                let own = outer.strip_suffix(&format!(": {inner}")).unwrap_or(outer);
                message = format!("{message}; {own}");
            }
        }
        let above = |source, message| Some(Box::new(Source { message, source }));
        Error { source: texts.into_iter().skip(1).rev().fold(None, above), ..self.because(message) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if self.places.is_empty() {
            Ok(())
        } else {
            write!(f, " (in {})", self.places.join(", in "))
        }
    }
}

/// Readable when `main` returns it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<sdk_loader::Error> for Error {
    fn from(error: sdk_loader::Error) -> Self {
        ErrorKind::Setup.because(error.to_string())
    }
}
