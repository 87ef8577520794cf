//! The simulator's rules, tested through its C functions.

#[macro_use]
mod client;
mod job;

mod bulk_copies;
mod casts;
mod collectives;
mod communicators;
mod controls;
mod devices;
mod ipc;
mod memory;
mod peers;
mod streams;
