//! Tests of the public API, with each rank in a process of its own.
//!
//! `conformance` also runs on real NPUs: see `src/details.md`. The rest needs the simulator.

mod conformance;
mod disagreement;
mod failure;
mod field_cases;
mod job;
mod refusal;
mod rendezvous;
mod resources;
mod vendor_rules;
