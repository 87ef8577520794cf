//! Failures, and the vendor's numbers for them.

/// A failed call or a failed piece of queued work.
#[derive(Debug, Clone)]
pub(crate) struct Error {
    pub(crate) code: i32,
    pub(crate) text: String,
    /// The caller broke a rule, as opposed to meeting a timeout or a full device.
    pub(crate) is_misuse: bool,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

/// An error that a correct caller can meet.
macro_rules! failure {
    ($code:expr, $($text:tt)+) => {
        $crate::error::Error { code: $code, text: format!($($text)+), is_misuse: false }
    };
}

/// An error that shows a bug in the caller.
macro_rules! misuse {
    ($code:expr, $($text:tt)+) => {
        $crate::error::Error { code: $code, text: format!($($text)+), is_misuse: true }
    };
}

/// Returns a [`misuse!`] unless the rule holds.
macro_rules! require {
    ($rule:expr, $code:expr, $($text:tt)+) => {
        if !$rule {
            return Err(misuse!($code, $($text)+));
        }
    };
}

/// `aclError` values.
pub(crate) mod acl {
    pub(crate) const NULL_POINTER: i32 = 100_000;
    pub(crate) const UNINITIALIZED: i32 = 100_001;
    pub(crate) const REPEAT_INITIALIZE: i32 = 100_002;
    pub(crate) const INVALID_FILE: i32 = 100_003;
    pub(crate) const REPEAT_FINALIZE: i32 = 100_037;
    pub(crate) const BAD_PARAMETER: i32 = 107_000;
    pub(crate) const BAD_DEVICE: i32 = 107_001;
    pub(crate) const NO_CONTEXT: i32 = 107_002;
    pub(crate) const WRONG_CONTEXT: i32 = 107_003;
    pub(crate) const STREAM_SUBSCRIBE: i32 = 107_011;
    pub(crate) const THREAD_SUBSCRIBE: i32 = 107_012;
    pub(crate) const NO_SUBSCRIBER: i32 = 107_015;
    pub(crate) const ABORTED: i32 = 107_023;
    pub(crate) const NOT_SUPPORTED: i32 = 207_000;
    pub(crate) const OUT_OF_MEMORY: i32 = 207_001;
    pub(crate) const NO_DEVICE: i32 = 207_004;
    pub(crate) const NO_EVENT_LEFT: i32 = 207_007;
    pub(crate) const NO_STREAM_LEFT: i32 = 207_008;
    pub(crate) const INTERNAL: i32 = 507_000;
    pub(crate) const EVENT_NOT_COMPLETE: i32 = 507_006;
    pub(crate) const REPORT_TIMEOUT: i32 = 507_012;
    pub(crate) const DMA_FAULT: i32 = 507_013;
    pub(crate) const DEVICE_SETUP: i32 = 507_033;
    pub(crate) const STREAM_TIMEOUT: i32 = 507_046;
    pub(crate) const EVENT_TIMEOUT: i32 = 507_047;
    pub(crate) const EXECUTION_TIMEOUT: i32 = 507_048;
    pub(crate) const ALREADY_REGISTERED: i32 = 507_910;
    pub(crate) const NOT_REGISTERED: i32 = 507_911;
}

/// `aclnnStatus` values.
pub(crate) mod aclnn {
    pub(crate) const NULL_POINTER: i32 = 161_001;
    pub(crate) const INVALID: i32 = 161_002;
}

/// `HcclResult` values.
pub(crate) mod hccl {
    pub(crate) const PARA: i32 = 1;
    pub(crate) const PTR: i32 = 2;
    pub(crate) const INTERNAL: i32 = 4;
    pub(crate) const NOT_SUPPORT: i32 = 5;
    pub(crate) const NOT_FOUND: i32 = 6;
    pub(crate) const UNAVAIL: i32 = 7;
    pub(crate) const SYSCALL: i32 = 8;
    pub(crate) const TIMEOUT: i32 = 9;
    pub(crate) const OPEN_FILE: i32 = 10;
    pub(crate) const TCP_CONNECT: i32 = 11;
    pub(crate) const RUNTIME: i32 = 15;
    pub(crate) const AGAIN: i32 = 20;
    pub(crate) const REMOTE: i32 = 21;
    pub(crate) const OUT_OF_MEMORY: i32 = 24;

    /// What HCCL returns when the runtime beneath it fails with `code`.
    pub(crate) fn from_runtime(code: i32) -> i32 {
        match code {
            super::acl::NULL_POINTER => PTR,
            super::acl::BAD_PARAMETER => PARA,
            super::acl::OUT_OF_MEMORY => OUT_OF_MEMORY,
            ..100_000 => code,
            _ => RUNTIME,
        }
    }
}
