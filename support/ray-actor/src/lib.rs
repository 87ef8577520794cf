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

// Generated code names the crate, also inside it.
extern crate self as ray_actor;

mod actor;
mod call;
mod cards;
mod cluster;
mod config;
mod connect;
mod context;
mod envelope;
mod error;
mod exit;
mod failure;
mod future;
mod launch;
mod native;
mod object;
mod placement;
mod python;
mod reactor;
mod remote;
mod resources;
mod session;
mod value;
mod worker;

pub use actor::{ActorHandle, TypedHandle};
pub use cluster::{ActorId, ActorState, ActorStatus, Node};
pub use config::Config;
#[doc(hidden)]
pub use connect::{Probe, probe};
pub use context::Context;
pub use error::{Error, ErrorKind, Result};
pub use future::GetFuture;
pub use object::ObjectRef;
pub use placement::{PlacementGroup, Reservation, Strategy};
pub use python::{PythonActor, PythonArgs, PythonRef};
/// Makes an `impl` block an actor.
///
/// For `impl Name`, it generates `Name::remote(..)`, which takes the arguments of `new`, and a
/// `NameHandle` with every method of the block that takes `self`. Arguments and results are any
/// serde types; a `&str`, `&[T]` or `&T` travels as its owned form. A method that returns a
/// type written `Result<T, ..>` gives an [`ObjectRef<T>`], which fails with the error's text.
///
/// Each caller's calls run in order, one at a time. With `#[actor(concurrency = 4)]`, up to four
/// run at once and in any order, and one that takes `&mut self` runs alone.
///
/// An actor's process is killed when it ends, so its `Drop` does not run.
pub use ray_actor_macros::actor;
/// Makes a function remote: `name::remote(..)` takes its arguments, by the rules of [`macro@actor`].
pub use ray_actor_macros::remote;
pub use remote::Remote;
pub use session::Ray;
pub use value::{Arg, Value};

/// Installs Ray unless it is there, and compiles the bridge to it. It is safe to repeat, and tells
/// `progress` each step. Nothing else in this crate installs anything.
pub fn setup(progress: impl Fn(&str)) -> Result<()> {
    ray_sys::setup(&progress)?;
    Ok(())
}

/// For generated code and for `ray-ascend`. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use linkme;
    pub use parking_lot::{Mutex, RwLock};
    pub use serde;

    pub use crate::actor::{method, preference, with_preference};
    pub use crate::envelope::{decode, encode};
    pub use crate::object::{Object, typed, untyped};
    pub use crate::remote::{actor, function};
    pub use crate::value::{Argument, Cause, Route};
    pub use crate::worker::invocation::{Entry, Invocation, Kind, REGISTRY};
}
