//! The simulator's rules, tested through its C functions.

#[macro_use]
mod client;
mod job;

mod collectives;
mod peers;
