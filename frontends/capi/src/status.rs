//! The boundary: errors and panics become a status and a text.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

/// `RAY_ASCEND_OK` or a `RAY_ASCEND_ERROR_`. Later versions may add errors.
pub type ray_ascend_status = i32;

pub const RAY_ASCEND_OK: ray_ascend_status = 0;
/// The call was refused, and changed nothing.
pub const RAY_ASCEND_ERROR_INVALID_ARGUMENT: ray_ascend_status = 1;
/// CANN, the device, the datasystem or a setting is missing, or this chip or version cannot do it.
pub const RAY_ASCEND_ERROR_UNSUPPORTED: ray_ascend_status = 2;
/// The host or the device has too little memory.
pub const RAY_ASCEND_ERROR_OUT_OF_MEMORY: ray_ascend_status = 3;
/// A deadline passed.
pub const RAY_ASCEND_ERROR_TIMEOUT: ray_ascend_status = 4;
/// CANN, the datasystem or the operating system reported a failure.
pub const RAY_ASCEND_ERROR_RUNTIME: ray_ascend_status = 5;
/// A bug in this library.
pub const RAY_ASCEND_ERROR_INTERNAL: ray_ascend_status = 6;
/// The ranks did not all meet.
pub const RAY_ASCEND_ERROR_RENDEZVOUS: ray_ascend_status = 7;
/// Two ranks disagree about a call.
pub const RAY_ASCEND_ERROR_MISMATCH: ray_ascend_status = 8;
/// The group failed earlier, or a `ray_ascend_tensor_` call found that failed work was writing its
/// tensor.
pub const RAY_ASCEND_ERROR_POISONED: ray_ascend_status = 9;
/// The datasystem worker is dead, frozen or out of reach.
pub const RAY_ASCEND_ERROR_WORKER_UNAVAILABLE: ray_ascend_status = 10;
/// The worker refused the token or keys.
pub const RAY_ASCEND_ERROR_NOT_AUTHORIZED: ray_ascend_status = 11;
/// The store has no room for the object.
pub const RAY_ASCEND_ERROR_STORE_FULL: ray_ascend_status = 12;
/// The object was released, outlived its lease, or was lost with its worker.
pub const RAY_ASCEND_ERROR_EXPIRED: ray_ascend_status = 13;
/// An object or its handle is damaged, or comes from a later version.
pub const RAY_ASCEND_ERROR_MALFORMED: ray_ascend_status = 14;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The cause and the fix of this thread's latest failure. Never NULL, and valid until its next one.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_last_error() -> *const c_char {
    // A C++ destructor may run after this thread's Rust storage is gone.
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"the thread is ending".as_ptr())
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug)]
pub(crate) struct Error {
    status: ray_ascend_status,
    text: String,
}

impl Error {
    pub(crate) fn new(status: ray_ascend_status, text: impl Display) -> Self {
        Self { status, text: text.to_string() }
    }

    pub(crate) fn invalid(text: impl Display) -> Self {
        Self::new(RAY_ASCEND_ERROR_INVALID_ARGUMENT, text)
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let cause = owned.or(payload.downcast_ref().copied()).unwrap_or("a panic");
        Self::new(
            RAY_ASCEND_ERROR_INTERNAL,
            format!("bug in ray-ascend: {cause}. Please report it"),
        )
    }
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result) -> ray_ascend_status {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let Err(error) = outcome.unwrap_or_else(|payload| Err(Error::from_panic(payload))) else {
        return RAY_ASCEND_OK;
    };
    let text = CString::new(error.text.replace('\0', "\\0")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    error.status
}

/// Runs the body of a `_free` function.
pub(crate) fn free<T>(value: Option<Box<T>>) {
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(value)));
}

impl From<ascend_tensor::Error> for Error {
    fn from(error: ascend_tensor::Error) -> Self {
        use ascend_tensor::Error as Cause;
        let status = match error {
            Cause::Invalid { .. } | Cause::TooLarge { .. } => RAY_ASCEND_ERROR_INVALID_ARGUMENT,
            Cause::ReadOnly => {
                return Self::invalid(
                    "the tensor is read-only: write to a copy, from `ray_ascend_tensor_copy`",
                );
            }
            Cause::Unavailable(_) | Cause::MissingSymbol(_) | Cause::VisibleDevices { .. } => {
                RAY_ASCEND_ERROR_UNSUPPORTED
            }
            Cause::OutOfMemory { .. } => RAY_ASCEND_ERROR_OUT_OF_MEMORY,
            Cause::TimedOut { .. } => RAY_ASCEND_ERROR_TIMEOUT,
            Cause::Rejected(_) => RAY_ASCEND_ERROR_MISMATCH,
            Cause::Aborted(_) | Cause::Undefined | Cause::Leaked => RAY_ASCEND_ERROR_POISONED,
            _ => RAY_ASCEND_ERROR_RUNTIME,
        };
        Self::new(status, error)
    }
}

impl From<hccl::Error> for Error {
    fn from(error: hccl::Error) -> Self {
        use hccl::ErrorKind as Kind;
        let status = match error.kind() {
            Kind::InvalidInput => RAY_ASCEND_ERROR_INVALID_ARGUMENT,
            Kind::Unsupported => RAY_ASCEND_ERROR_UNSUPPORTED,
            Kind::OutOfMemory => RAY_ASCEND_ERROR_OUT_OF_MEMORY,
            Kind::TimedOut => RAY_ASCEND_ERROR_TIMEOUT,
            Kind::Rendezvous => RAY_ASCEND_ERROR_RENDEZVOUS,
            Kind::Mismatch => RAY_ASCEND_ERROR_MISMATCH,
            Kind::Poisoned => RAY_ASCEND_ERROR_POISONED,
            _ => RAY_ASCEND_ERROR_RUNTIME,
        };
        Self::new(status, error)
    }
}

impl From<yr_transport::Error> for Error {
    fn from(error: yr_transport::Error) -> Self {
        use yr_transport::ErrorKind as Kind;
        let status = match error.kind() {
            Kind::InvalidInput => RAY_ASCEND_ERROR_INVALID_ARGUMENT,
            Kind::Setup => RAY_ASCEND_ERROR_UNSUPPORTED,
            Kind::OutOfMemory => RAY_ASCEND_ERROR_OUT_OF_MEMORY,
            Kind::TimedOut => RAY_ASCEND_ERROR_TIMEOUT,
            Kind::WorkerUnavailable => RAY_ASCEND_ERROR_WORKER_UNAVAILABLE,
            Kind::NotAuthorized => RAY_ASCEND_ERROR_NOT_AUTHORIZED,
            Kind::StoreFull => RAY_ASCEND_ERROR_STORE_FULL,
            Kind::Expired => RAY_ASCEND_ERROR_EXPIRED,
            Kind::Malformed => RAY_ASCEND_ERROR_MALFORMED,
            _ => RAY_ASCEND_ERROR_RUNTIME,
        };
        Self::new(status, error)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn last_error() -> String {
        LAST_ERROR.with_borrow(|text| text.to_str().unwrap().to_owned())
    }

    #[test]
    fn a_panic_becomes_a_status_with_its_text() {
        assert_eq!(guard(|| panic!("fixed text")), RAY_ASCEND_ERROR_INTERNAL);
        assert!(last_error().contains("fixed text"));
        assert_eq!(guard(|| panic::panic_any("a\0b".to_owned())), RAY_ASCEND_ERROR_INTERNAL);
        assert!(last_error().contains("a\\0b"));
    }

    #[test]
    fn the_text_outlasts_successes_and_other_threads_failures() {
        guard(|| Err(Error::invalid("here")));
        thread::spawn(|| guard(|| Err(Error::invalid("there")))).join().unwrap();
        assert_eq!(guard(|| Ok(())), RAY_ASCEND_OK);
        assert_eq!(last_error(), "here");
    }
}
