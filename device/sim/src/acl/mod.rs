//! The simulated runtime: devices, streams, events, memory and casts.

pub(crate) mod batch;
pub(crate) mod block;
pub(crate) mod callback;
pub(crate) mod cast;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod ffts;
pub(crate) mod ipc;
pub(crate) mod memory;
pub(crate) mod notify;
pub(crate) mod ordering;
pub(crate) mod queue;
pub(crate) mod registration;
pub(crate) mod stream;
