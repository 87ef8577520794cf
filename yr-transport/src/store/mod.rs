//! Keys and bytes in the datasystem. Nothing here knows of tensors.

mod connection;
mod leases;
pub(crate) mod native;
pub(crate) mod options;
mod requests;

pub(crate) use connection::{Store, no_thread};
pub(crate) use leases::Keys;
pub(crate) use native::{Buffer, Unpublished};
pub(crate) use requests::{FIRST_STEP_KEYS, Lease, STEP_BYTES, steps};

/// How long a destructor waits for its last request. That is ample if the worker is healthy.
const DROP_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(250);
