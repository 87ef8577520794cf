//! What streams synchronise with. Unit tests swap in a model checker's, to control every switch.

#[cfg(not(test))]
pub(crate) use {
    parking_lot::Mutex,
    std::sync::atomic::{AtomicBool, AtomicU64},
    std::thread,
};

#[cfg(test)]
pub(crate) use testkit::model::{AtomicBool, AtomicU64, Mutex, thread};
