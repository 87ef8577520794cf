//! Keys and bytes in the datasystem. Nothing here knows of tensors.

mod connection;
mod helpers;
mod leases;
pub(crate) mod native;
pub(crate) mod options;
mod requests;

pub(crate) use connection::{Store, no_thread};
pub(crate) use helpers::in_background;
pub(crate) use leases::Keys;
pub(crate) use native::{Buffer, Unpublished};
pub(crate) use requests::{FIRST_STEP_KEYS, Lease, STEP_BYTES, steps};
