//! Typed [Ray](https://docs.ray.io) actors for Rust.
//!
//! One program is both the driver and its actors. Ray starts copies of it, and those serve calls
//! without ever entering `main`.
//!
//! ```no_run
//! use ray_actor::{Ray, actor};
//!
//! struct Counter(i64);
//!
//! #[actor]
//! impl Counter {
//!     fn new(start: i64) -> Self {
//!         Self(start)
//!     }
//!
//!     fn add(&mut self, amount: i64) -> i64 {
//!         self.0 += amount;
//!         self.0
//!     }
//! }
//!
//! let ray = Ray::init()?;
//! let counter = Counter::remote(40).spawn(&ray)?;
//! let first = counter.add(1);
//! assert_eq!(counter.add(&first).get()?, 82);
//! # Ok::<(), ray_actor::Error>(())
//! ```
//!
//! Ray itself ends a process that has lost its cluster's head for a minute.
//!
#![doc = include_str!("details.md")]

// Generated code names the crate, also inside it.
extern crate self as ray_actor;

// The modules stand in layers, from the bottom up. None uses a later layer, or another that uses it.

// Values and errors.
mod envelope;
mod error;
mod failure;
mod ids;
mod shape;

// Ray's library, and what the cluster knows.
mod line;
mod native;
mod reactor;
mod records;
mod reference;

// The connection, and where this program may run.
mod connection;
mod launch;
mod ray;
mod scheduling;

// Calls.
mod at_once;
mod call;
mod carrier;
mod future;
mod handle;
#[allow(missing_docs, reason = "only generated code uses its public items")]
mod invocation;
mod object;
mod object_ref;
mod placement;
mod python;
mod recovery;
mod remote;
#[allow(missing_docs, reason = "only generated code uses its public items")]
mod returned;
mod value;

// The two roles of a process.
mod config;
mod connect;
mod worker;

pub use at_once::Waiting;
pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use future::GetFuture;
pub use handle::{ActorHandle, TypedHandle};
pub use ids::ActorId;
pub use object_ref::ObjectRef;
pub use placement::{PlacementGroup, Reservation};
pub use python::{FromPython, PythonActor, PythonArgs, PythonRef, ToPython};
pub use ray::Ray;
/// Makes an `impl` block an actor.
///
/// For `impl Name`, it generates `Name::remote(..)`, which takes the arguments of `new`, and a
/// `NameHandle` with every method of the block that takes `self`. Arguments and results are any
/// serde types; a `&str`, `&[T]` or `&T` travels as its owned form. A method that returns a
/// type written `Result<T, ..>` gives an [`ObjectRef<T>`], which fails with that error.
///
/// A parameter written `Vec<ObjectRef<T>>` takes any number of refs. The call starts once all are
/// ready, and one that has failed fails only its own `get`.
///
/// Each caller's calls run in order, one at a time. With `#[actor(concurrency = 4)]`, up to four
/// run at once and in any order, and one that takes `&mut self` runs alone.
///
/// An actor's process is killed when it ends, so its `Drop` does not run.
///
/// Where this crate goes by another path than `ray_actor`, give that as `crate = path`.
pub use ray_actor_macros::actor;
/// Makes a function remote: `name::remote(..)` takes its arguments, by the rules of [`macro@actor`].
pub use ray_actor_macros::remote;
pub use records::{ActorState, ActorStatus, Node};
pub use remote::Remote;
pub use scheduling::Strategy;
pub use value::{Arg, Value};
pub use worker::context::Context;

/// Installs Ray unless it is there, and compiles the bridge to it. It is safe to repeat, and tells
/// `progress` each step. Nothing else in this crate installs anything.
pub fn setup(progress: impl Fn(&str)) -> Result<()> {
    ray_sys::setup(&progress)?;
    Ok(())
}

/// For the other ray-ascend crates: values that travel outside Ray, and checks on a cluster. It may
/// change in any release.
#[doc(hidden)]
pub mod extension {
    pub use crate::at_once::{run_at_once, run_soon};
    pub use crate::carrier::{CARRIER, Carrier};
    pub use crate::connect::probe::{Probe, probe, reach};
    pub use crate::envelope::{Cargo, Encoded, Load, decode, encode};
    pub use crate::error::{Cause, root_cause};
    pub use crate::handle::{route_options, with_route_options};
    pub use crate::line::Caller;
    pub use crate::object::{Object, Route};
    pub use crate::object_ref::{typed, untyped};
    pub use crate::scheduling::Obstacle;
    pub use crate::value::Argument;
}

/// For the code that the attributes generate, and nothing else.
#[doc(hidden)]
pub mod __private {
    pub use linkme;
    pub use parking_lot::{Mutex, RwLock};
    pub use serde;

    pub use crate::call::method;
    pub use crate::invocation::{Entry, Invocation, Kind, REGISTRY};
    pub use crate::object_ref::refs;
    pub use crate::remote::{actor, function};
    pub use crate::returned::{Report, Returned};
    pub use crate::value::Argument;
}
