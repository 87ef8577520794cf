//! What can go wrong, with the way out.

use crate::DType;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from a tensor, a device or a stream.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument does not fit the call. Nothing was changed.
    #[error("{operation}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The call that was refused.
        operation: &'static str,
        /// What is wrong, and how to mend it.
        problem: String,
    },
    /// A name is not one of [`DType::ALL`].
    #[error("unknown dtype {0:?}: use torch's name for it, such as \"float32\" or \"bfloat16\"")]
    UnknownDType(String),
    /// A shape's size does not fit in the address space.
    #[error("a {dtype} tensor of shape {shape:?} is larger than any memory: check the shape")]
    #[non_exhaustive]
    TooLarge {
        /// The dtype asked for.
        dtype: DType,
        /// The shape asked for.
        shape: Vec<usize>,
    },
    /// A write to a tensor whose memory must not change.
    #[error(
        "cannot write to a read-only tensor, such as one received from the store or mapped from \
         a file: write to `tensor.duplicate()` instead"
    )]
    ReadOnly,
    /// A write to a tensor while a clone or a view of it is alive.
    #[error(
        "cannot write to a tensor while a clone, slice or view shares its memory: drop those \
         first, or use `duplicate` for a copy and `slice_mut` or `split` for writable parts"
    )]
    Shared,
    /// An allocation failed.
    #[error("out of memory allocating {bytes} bytes {detail}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
        /// Where, and what is in use there.
        detail: String,
    },
}

impl Error {
    pub(crate) fn invalid(operation: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { operation, problem: problem.into() }
    }
}
