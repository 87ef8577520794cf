//! The C boundary: argument types, the wrapper around every call, and the symbol tables.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use crate::error::{self, Result};
use crate::monitor;

/// Defines a table of C functions that return a status. Functions with another return type come
/// after `also`.
macro_rules! exports {
    (
        $table:ident {
            $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*
        }
        $(also { $($raw_name:literal => $raw:path;)* })?
    ) => {
        pub(super) const $table: &[$crate::abi::Export] = &[
            $((stringify!($name), {
                extern "C" fn entry($($argument: $type),*) -> i32 {
                    $crate::abi::call(stringify!($name), || $body)
                }
                entry as *mut std::ffi::c_void
            }),)*
            $($(($raw_name, $raw as *mut std::ffi::c_void),)*)?
        ];
    };
}

mod acl;
mod aclnn;
mod arguments;
mod hccl;
mod operators;
mod plugin;

pub(crate) use arguments::{In, OpaqueId, Out, Text};

type Export = (&'static str, *mut c_void);

/// The sets of functions that CANN keeps together in one library.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FunctionSet {
    /// `aclInit`, `aclrt*` and the simulator's own control function.
    Acl,
    /// HCCL's operations.
    Collectives,
    /// What CANN 8.5 moved from `libhccl` to `libhcomm`.
    Communicators,
    /// `rt*`.
    Runtime,
    /// HCCL's internals.
    Platform,
    /// `Ra*`.
    Rdma,
    /// What frameworks run operators with.
    Operators,
    /// The tensor descriptions and executors that `aclnn*` takes.
    Operands,
    /// `aclnnCast`, in its two phases.
    Cast,
}

impl FunctionSet {
    const ALL: [Self; 9] = [
        Self::Acl,
        Self::Collectives,
        Self::Communicators,
        Self::Runtime,
        Self::Platform,
        Self::Rdma,
        Self::Operators,
        Self::Operands,
        Self::Cast,
    ];

    /// The names of the set's functions.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.table().iter().map(|(name, _)| *name)
    }

    fn table(self) -> &'static [Export] {
        match self {
            Self::Acl => acl::ACL,
            Self::Collectives => hccl::COLLECTIVES,
            Self::Communicators => hccl::COMMUNICATORS,
            Self::Runtime => plugin::RUNTIME,
            Self::Platform => plugin::PLATFORM,
            Self::Rdma => plugin::RDMA,
            Self::Operators => operators::OPERATORS,
            Self::Operands => aclnn::OPERANDS,
            Self::Cast => aclnn::CAST,
        }
    }
}

/// Looks a function up in this copy of the simulator.
pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
    let name = name.to_str().ok().filter(|name| !monitor::is_missing(name))?;
    let mut exports = FunctionSet::ALL.into_iter().flat_map(FunctionSet::table);
    NonNull::new(exports.find(|(exported, _)| *exported == name)?.1)
}

pub(crate) fn exists(function: &str) -> bool {
    FunctionSet::ALL.into_iter().flat_map(FunctionSet::names).any(|name| name == function)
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
