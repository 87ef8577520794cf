//! Code that the release allowed users to write. It is only compiled, never run.
//!
//! If this crate does not compile, mend the library and not this crate.

#![allow(warnings, clippy::all)]

#[rustfmt::skip]
mod api;

use std::time::Duration;

use hccl::{Rendezvous, RendezvousError};
use ray_actor::{ActorHandle, TypedHandle};

/// Implements the traits that users may implement, so that none gains a required item or a bound.
/// It is neither `Send` nor `Sync`, and has no `Debug`.
#[derive(Clone)]
struct UsersType(ActorHandle, *const ());

impl Rendezvous for UsersType {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn all_gather(&mut self, own: &[u8], _: Duration) -> Result<Vec<Vec<u8>>, RendezvousError> {
        Ok(vec![own.to_vec()])
    }
}

impl TypedHandle for UsersType {
    fn from_untyped(actor: ActorHandle) -> Self {
        Self(actor, std::ptr::null())
    }

    fn untyped(&self) -> &ActorHandle {
        &self.0
    }
}

fn as_object(rendezvous: &mut UsersType) -> &mut dyn Rendezvous {
    rendezvous
}
