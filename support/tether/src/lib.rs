//! Server processes that end with their owner.
//!
//! A [`Tether`] holds a scratch folder and one server, with all that the server starts. A small
//! shell watchdog removes both when the tether is dropped or its process dies, even by `kill -9`.
//!
//! This crate serves the other ray-ascend crates. It promises no stable API.

mod ports;
mod server;
mod watchdog;

pub use ports::{ReservedPort, check_port};
pub use server::Tether;
