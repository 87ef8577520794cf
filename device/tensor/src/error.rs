//! What can go wrong, with the way out.

use std::time::Duration;

use ascend_acl_sys as sys;
use cann::CallError;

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
    /// CANN, or the device asked for, is not there. The text says where it was looked for.
    #[error("{0}")]
    Unavailable(String),
    /// CANN would reject a list of visible devices, or silently cut it short.
    #[error("ASCEND_RT_VISIBLE_DEVICES={list:?} is not usable: {problem}")]
    #[non_exhaustive]
    VisibleDevices {
        /// The list as given.
        list: String,
        /// The bad entry, and the rule that it breaks.
        problem: String,
    },
    /// The installed CANN lacks a function.
    #[error("unsupported: the installed CANN has no function {0}. Install CANN 8.2 or later")]
    MissingSymbol(&'static str),
    /// An ACL function failed.
    #[error("{function} failed with ACL error {code}{detail}")]
    #[non_exhaustive]
    Acl {
        /// The function's name.
        function: &'static str,
        /// The vendor's code.
        code: i32,
        /// The vendor's text, and what to do next.
        detail: String,
    },
    /// Queued work was not done by its deadline, so its stream was aborted.
    #[error("{operation} did not finish within {timeout:?}")]
    #[non_exhaustive]
    TimedOut {
        /// The work that was late.
        operation: &'static str,
        /// The time that it was given.
        timeout: Duration,
    },
    /// The stream was aborted, for this reason. It takes no more work.
    #[error("the stream was aborted: {0}")]
    Aborted(String),
    /// The stream has failed, because a [judge](crate::Submission::judge) refused what work wrote.
    #[error("{0}")]
    Rejected(String),
    /// A read of bytes that failed work was going to write.
    #[error(
        "the tensor's contents are undefined, because the work that was writing it failed: \
         overwrite it before reading it"
    )]
    Undefined,
    /// A write to memory that failed work may still be using.
    #[error(
        "the tensor's memory may still be used by failed work that could not be stopped, so it \
         is never written or freed again: allocate a new tensor"
    )]
    Leaked,
}

impl From<sys::MissingSymbol> for Error {
    fn from(missing: sys::MissingSymbol) -> Self {
        Self::MissingSymbol(missing.0)
    }
}

impl From<CallError> for Error {
    #[cold]
    fn from(error: CallError) -> Self {
        let (function, code, text) = match error {
            CallError::Missing(missing) => return missing.into(),
            CallError::Failed(function, code, text) => (function, code, text),
        };
        let advice = match code {
            sys::ACL_ERROR_RT_MEMORY_ALLOCATION => "Free some tensors",
            sys::ACL_ERROR_RT_NO_STREAM_RESOURCE | sys::ACL_ERROR_RT_NO_EVENT_RESOURCE => {
                "The device has run out of streams or events: drop the streams and communicators \
                 that are not in use"
            }
            _ => "Check the device with `npu-smi info`, and CANN's log under ~/ascend/log",
        };
        let text = text.map(|text| format!(" ({text})")).unwrap_or_default();
        Self::Acl { function, code, detail: format!("{text}. {advice}") }
    }
}

impl Error {
    /// Whether this CANN or this chip lacks what was asked for, so that asking again is no use.
    #[doc(hidden)]
    pub fn is_unsupported(&self) -> bool {
        matches!(
            self,
            Self::MissingSymbol(_) | Self::Acl { code: sys::ACL_ERROR_RT_FEATURE_NOT_SUPPORT, .. }
        )
    }

    pub(crate) fn invalid(operation: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { operation, problem: problem.into() }
    }
}
