//! The C boundary: argument types, the wrapper around every call, and the symbol tables.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use crate::error::{self, Result};
use crate::monitor;

/// Defines a [`FunctionSet`] of C functions that return a status. Those after `each` ignore their
/// arguments and share one body. Functions with another return type come after `also`.
macro_rules! exports {
    (
        $(#[$doc:meta])*
        $set:ident {
            $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*
        }
        $(each { $($stub:ident)* } => $stub_body:expr;)*
        $(also { $($raw_name:literal => $raw:path;)* })?
    ) => {
        $(#[$doc])*
        pub const $set: $crate::abi::FunctionSet = &[
            $(export!($name($($argument: $type),*) => $body),)*
            $($(export!($stub() => $stub_body),)*)*
            $($(($raw_name, $raw as *mut std::ffi::c_void),)*)?
        ];
    };
}

/// One entry of a [`FunctionSet`].
macro_rules! export {
    ($name:ident($($argument:ident: $type:ty),*) => $body:expr) => {{
        extern "C" fn entry($($argument: $type),*) -> i32 {
            $crate::abi::call(stringify!($name), || $body)
        }
        (stringify!($name), entry as *mut std::ffi::c_void)
    }};
}

mod acl;
mod aclnn;
mod arguments;
mod hccl;
mod operators;
mod plugin;

pub use acl::ACL;
pub use aclnn::{CAST, OPERANDS};
pub(crate) use arguments::{In, OpaqueId, Out, Text};
pub use hccl::{COLLECTIVES, COMMUNICATORS};
pub use operators::OPERATORS;
pub use plugin::{PLATFORM, RDMA, RUNTIME};

/// The names and addresses of functions that CANN keeps together in one library.
pub type FunctionSet = &'static [(&'static str, *mut c_void)];

/// Looks a function up in this copy of the simulator.
pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
    address(name.to_str().ok().filter(|name| !monitor::is_missing(name))?)
}

/// Like [`find`], whatever the faults.
pub(crate) fn address(function: &str) -> Option<NonNull<c_void>> {
    let all = [ACL, COLLECTIVES, COMMUNICATORS, RUNTIME, PLATFORM, RDMA, OPERATORS, OPERANDS, CAST];
    NonNull::new(all.into_iter().flatten().find(|(name, _)| *name == function)?.1)
}

thread_local! {
    static RECENT_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
    static LENT_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
}

fn call(function: &'static str, body: impl FnOnce() -> Result) -> i32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| monitor::enter(function).and_then(|()| body())));
    match outcome.unwrap_or_else(|_| Err(misuse!(error::acl::INTERNAL, "the simulator panicked"))) {
        Ok(()) => 0,
        Err(error) => publish(function, &error),
    }
}

fn publish(function: &str, error: &error::Error) -> i32 {
    if error.is_misuse {
        monitor::report_for(function, &error.text);
    }
    let text = CString::new(format!("{function} (simulated): {}", error.text)).ok();
    // Fails only in a thread's destructors, where nobody can read the text.
    _ = RECENT_ERROR.try_with(|recent| recent.replace(text));
    if function.starts_with("Hccl") { error::hccl::from_runtime(error.code) } else { error.code }
}

/// `aclGetRecentErrMsg`: reading clears the text, and frees the one read before.
extern "C" fn recent_error() -> *const c_char {
    let text = RECENT_ERROR.try_with(RefCell::take).ok().flatten();
    let lend = |lent: &RefCell<Option<CString>>| {
        lent.replace(text);
        lent.borrow().as_deref().map_or(ptr::null(), CStr::as_ptr)
    };
    LENT_ERROR.try_with(lend).unwrap_or(ptr::null())
}
