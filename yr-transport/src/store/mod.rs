//! Keys and bytes in a datasystem worker's store.
//!
//! [`native`] wraps the datasystem's calls, which block for as long as they like. [`connection`]
//! runs one such call as a request with a deadline. [`requests`] splits large jobs into requests,
//! and [`leases`] keeps what was stored alive. With [`spares`] and [`marks`], small objects
//! need no requests at all.

mod anchor;
mod connection;
mod freezing;
mod leases;
pub(crate) mod local;
pub(crate) mod marks;
pub(crate) mod native;
pub(crate) mod options;
pub(crate) mod private;
mod requests;
pub(crate) mod shared;
mod spares;
pub(crate) mod values;
pub(crate) mod worker_info;

pub(crate) use connection::Connection;
pub(crate) use leases::Keys;
pub(crate) use native::{Buffer, Unpublished};
pub(crate) use requests::{FIRST_STEP_KEYS, Lease, STEP_BYTES, steps};

/// How long a destructor waits for its last request. That is ample if the worker is healthy.
const DROP_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(250);
