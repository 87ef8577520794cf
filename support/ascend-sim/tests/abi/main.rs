//! The simulator's rules, tested through its C functions.

#[macro_use]
mod client;
mod job;

mod collectives;
mod communicators;
mod controls;
mod devices;
mod memory;
mod peers;
mod streams;
