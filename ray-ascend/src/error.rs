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
}

impl Error {
    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::InvalidInput(problem.to_string())
    }
}

/// Readable when `main` returns it.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
