//! Raw bindings to ACL, the runtime of Huawei's CANN. `ascend-tensor` is their safe face.
//!
//! Nothing is linked. [`load`] finds CANN when the program runs, and a function that the installed
//! version lacks returns [`MissingSymbol`] when it is called.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod bindings;
mod cann;

use std::ffi::CStr;
use std::sync::OnceLock;

pub use bindings::*;
pub use cann::{Cann, LoadError};
pub use sdk_loader::MissingSymbol;

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

/// ACL's functions, from [`Cann::get`]. This does not initialise ACL.
pub fn load() -> Result<&'static Functions, LoadError> {
    let cann = Cann::get()?;
    // SAFETY: the signatures are generated from CANN's headers, and CANN is never unloaded.
    Ok(FUNCTIONS.get_or_init(|| unsafe { Functions::resolve(|name| cann.symbol(name)) }))
}

/// Takes the text of this thread's last ACL or HCCL error, as one line.
pub fn recent_error_text() -> Option<String> {
    // SAFETY: the result is null, or a C string that lasts until this thread's next call.
    let text = unsafe {
        CStr::from_ptr(FUNCTIONS.get()?.aclGetRecentErrMsg().ok().filter(|text| !text.is_null())?)
    };
    let line = text.to_string_lossy().split_whitespace().collect::<Vec<_>>().join(" ");
    (!line.is_empty()).then_some(line)
}
