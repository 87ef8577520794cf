//! The raw ACL calls that more than one crate makes.

use std::ffi::CStr;

pub use ascend_acl_sys::aclrtMemcpyKind as CopyKind;
use ascend_acl_sys::{
    ACL_ERROR_RT_PARAM_INVALID, ACL_SUCCESS, MissingSymbol, aclError, aclrtStream,
};

use crate::CANN;

/// A call to ACL that did not succeed. `ascend_tensor::Error` puts it into words.
#[derive(Debug)]
pub enum CallError {
    /// The installed CANN lacks the function.
    Missing(MissingSymbol),
    /// The function of this name returned this code, with ACL's text if there was one.
    Failed(&'static str, aclError, Option<String>),
}

/// Checks what `function` has just returned on this thread.
#[inline]
pub fn check(
    function: &'static str,
    result: Result<aclError, MissingSymbol>,
) -> Result<(), CallError> {
    match result.map_err(CallError::Missing)? {
        ACL_SUCCESS => Ok(()),
        code => Err(CallError::Failed(function, code, recent_error_text())),
    }
}

/// Takes the text of this thread's last ACL or HCCL error, as one line.
#[cold]
pub fn recent_error_text() -> Option<String> {
    // SAFETY: the result is null, or a C string that lasts until this thread's next call.
    let text = unsafe {
        CStr::from_ptr(CANN.get()?.acl.aclGetRecentErrMsg().ok().filter(|text| !text.is_null())?)
    };
    let line = text.to_string_lossy().split_whitespace().collect::<Vec<_>>().join(" ");
    (!line.is_empty()).then_some(line)
}

/// Queues a copy on `stream`.
///
/// # Safety
/// `stream` is a live stream of the current context. Both ranges lie in the memory that `kind`
/// says, which is pinned if it is the host's, and stay valid until the stream has made the copy.
pub unsafe fn queue_copy(
    to: *mut u8,
    from: *const u8,
    bytes: usize,
    kind: CopyKind,
    stream: aclrtStream,
) -> Result<(), CallError> {
    const FUNCTION: &str = "aclrtMemcpyAsync";
    let acl = &CANN.get().ok_or(CallError::Missing(MissingSymbol(FUNCTION)))?.acl;
    // SAFETY: the caller's promise.
    let result =
        unsafe { acl.aclrtMemcpyAsync(to.cast(), bytes, from.cast(), bytes, kind, stream) };
    // CANN's docs up to 9.0 ask for aligned addresses, though no release is known to check them.
    if result == Ok(ACL_ERROR_RT_PARAM_INVALID) && !(to.addr() | from.addr()).is_multiple_of(64) {
        let text = "an address is no multiple of 64, which this CANN may need: use CANN 9.1 or \
            later, or tensors whose sizes and offsets are multiples of 64 bytes";
        return Err(CallError::Failed(FUNCTION, ACL_ERROR_RT_PARAM_INVALID, Some(text.to_owned())));
    }
    check(FUNCTION, result)
}
