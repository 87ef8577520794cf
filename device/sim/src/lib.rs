//! Simulated Ascend NPUs behind CANN's C ABI.
//!
//! [`symbol`] stands in for `dlsym` on CANN's libraries. What it returns is stricter than
//! hardware: queued work waits until somebody asks for its result, device addresses fault on the
//! host, fresh memory holds garbage, and every broken rule is recorded for [`take_misuse`], even
//! if the caller ignores the return code. Ranks may be threads or processes of one machine.
//!
//! `RAY_ASCEND_SIM` gives the number of devices. The rest of this page has the other settings and
//! the rules.
//!
//! ```
//! type SetDevice = unsafe extern "C" fn(i32) -> i32;
//!
//! let address = ascend_sim::symbol(c"aclrtSetDevice").unwrap();
//! // SAFETY: this is the function's prototype in CANN.
//! let code = unsafe { std::mem::transmute::<_, SetDevice>(address)(0) };
//!
//! assert_eq!(code, 100_001);
//! assert_eq!(ascend_sim::take_misuse(), ["aclrtSetDevice: aclInit has not been called"]);
//! ```
//!
#![doc = include_str!("rules.md")]

#[macro_use]
mod error;

mod abi;
mod acl;
mod chip;
mod control;
mod hccl;
mod instance;
mod monitor;
mod settings;
mod state;

pub use control::{
    BadFault, Copied, Limit, Live, calls, clear_faults, copied, inject, live, reset_counts,
    set_limit, take_misuse,
};
pub use instance::{is_shared, symbol};

/// What `ascend-sim-cdylib` builds on. Not a stable interface.
#[doc(hidden)]
pub mod export {
    pub use crate::abi::*;
    pub use crate::instance::SHARED_LIBRARY;
}
