//! Values that hold tensors. Ray carries the rest of the value and the tensors' [`Location`], and
//! their bytes go from actor to actor without passing Ray's store or the driver.
//!
//! # How a tensor ref is freed
//!
//! The *holder* is the process that calls the method and has the ref. The *sender* is the actor
//! that runs the method, and a *reader* is a call that takes the ref as an argument.
//!
//! 1. If the result's type may hold tensors, the holder picks a random id for it. It keeps that in
//!    the ref's [`route`], and sends it with the call.
//! 2. When the method returns, the sender copies the tensors into the store or into one device
//!    buffer, and [keeps](kept) that copy under the id. Tensors that are [in the store
//!    already](Tensors::publish) are not copied, and it keeps a share of their owner instead.
//! 3. Each time that the holder passes the ref on, `ray-actor` notes the reader's own result.
//! 4. When the last clone of the ref is dropped, `ray-actor` waits until the sender's result and
//!    every reader's are ready, failed or not. Then it drops the route.
//! 5. The route's drop runs [`release`](kept::release) in the sender, without waiting for its turn.
//!    That drops the copy, which deletes it from the store unless it is shared.
//!
//! In each process, [`upkeep`] looks for deaths. A sender drops what it kept for a holder that has
//! died. A holder [adopts](held) the results of a sender that has died, before their lease runs
//! out. A function's process may end at any time, so its results are always adopted.
//!
//! These always hold:
//!
//! - A release never comes before its copy is made, nor before a reader has read it, because step 4
//!   waits for both. A reader fetches all its arguments before it runs, and a ref can't be put
//!   inside another value. So the holder knows every reader.
//! - A reader may keep the tensors after its call. The store reuses their memory only once the last
//!   view of it is dropped, and a reader by HCCL has a buffer of its own.
//! - If both the sender and the holder die, the lease runs out and the store deletes the copy.
//!
//! An argument that is given by value is kept by the caller, until its call has ended. Between
//! Rust and Python a result is left in the store for a fixed time, and its holder adopts it.

mod carrier;
mod held;
mod kept;
mod route;
mod stored;
mod tensors;
mod two_sided;
mod upkeep;

use ray_actor::{ObjectRef, TypedHandle, extension, remote};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::tensors::Tensors;
use crate::store::with_client;
use crate::{Error, Result, job};

/// How the tensors of a result travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// Through the datasystem, which needs a [`Store`](crate::Store). It takes CPU or NPU tensors,
    /// and a read does not wait for the sender's calls.
    #[default]
    Yr,
    /// By HCCL, between two actors of one [group](crate::collective) that run one call at a time.
    /// A result needs at least one NPU tensor, and the sender takes part in each read, in turn
    /// with its calls.
    Hccl,
}

/// Picks the [`Transport`] of an actor's results.
pub trait Via: TypedHandle {
    /// A handle whose calls return their tensors by `transport`.
    #[must_use]
    fn via(&self, transport: Transport) -> Self {
        Self::from_untyped(extension::with_route_options(self.untyped(), transport))
    }
}

impl<H: TypedHandle> Via for H {}

/// What Ray carries in place of the tensors.
#[derive(Debug, Serialize, Deserialize)]
enum Location {
    Stored(stored::Stored),
    /// On the sender's device, to be fetched by HCCL.
    WithSender(Uuid),
    /// On the reader's device, where they have been received for the call that follows.
    WithReader(Uuid),
}

impl Location {
    fn of(encoded: &extension::Encoded) -> Option<Self> {
        let extension::Cargo::At(location) = &encoded.cargo else { return None };
        extension::decode(location).ok()
    }
}

/// Whether an actor can send and receive by `transport` now: its node's datasystem worker answers,
/// or it is in a working HCCL group. Ordinary calls make no such check.
pub fn actor_has_tensor_transport(
    actor: &impl TypedHandle,
    transport: Transport,
) -> ObjectRef<bool> {
    has_transport::remote(transport).run_in(actor)
}

#[remote]
fn has_transport(transport: Transport) -> Result<bool, Error> {
    Ok(match transport {
        Transport::Yr => with_client(yr_transport::Client::health_check).is_ok(),
        Transport::Hccl => !crate::collective::groups_with(job::own_actor()?).is_empty(),
    })
}
