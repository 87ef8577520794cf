//! The transport against the real datasystem.

mod direct;
mod failures;
mod fan_out;
mod ipc;
mod lifetimes;
mod objects;
mod peer;
mod registered;
mod staged;
mod support;
mod workers;
mod writable;
