//! The transport against the real datasystem.

mod failures;
mod lifetimes;
mod objects;
mod peer;
mod support;
mod workers;
