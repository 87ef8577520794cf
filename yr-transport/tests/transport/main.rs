//! The transport against the real datasystem.

mod direct;
mod failures;
mod lifetimes;
mod objects;
mod peer;
mod staged;
mod support;
mod workers;
mod writable;
