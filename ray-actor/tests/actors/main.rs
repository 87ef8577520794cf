//! Actors on a real Ray cluster. This test program is also their code.

mod awaiting;
mod busy_actors;
mod calls;
mod compile_errors;
mod drivers;
mod failures;
mod lifetimes;
mod placement;
mod python;
mod shared_clusters;
mod support;
