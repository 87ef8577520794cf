//! The transport against the real datasystem.

mod direct;
mod errors;
mod failures;
mod fan_out;
mod freezing;
mod ipc;
mod lifetimes;
mod lost_hosts;
mod objects;
mod peer;
mod registered;
mod relays;
mod rows;
mod spares;
mod staged;
mod support;
mod values;
mod workers;
mod writable;
