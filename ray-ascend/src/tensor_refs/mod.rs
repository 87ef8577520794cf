//! Results that hold tensors. Ray carries only their [`Location`], and the bytes go from actor to
//! actor without passing Ray's store or the driver.
//!
//! # How a tensor ref is freed
//!
//! The *caller* is the process that calls the method and holds the ref. The *sender* is the actor
//! that runs the method, and a *reader* is a call that takes the ref as an argument.
//!
//! 1. The caller picks a random id for the result. It keeps that in the ref's [`TensorRoute`], and
//!    sends it with the call.
//! 2. When the method returns, the sender copies the tensors into the store or into one device
//!    buffer, and [keeps](kept) that copy under the id. Tensors that are [in the store
//!    already](Tensors::publish) are not copied, and it keeps a share of their owner instead.
//! 3. Each time that the caller passes the ref on, `ray-actor` notes the reader's own result.
//! 4. When the last clone of the ref is dropped, `ray-actor`'s reactor thread waits until the
//!    sender's result and every reader's are ready, failed or not. Then it drops the route.
//! 5. The route's drop calls [`release`](kept::release) in the sender, in turn with the sender's
//!    other calls. That drops the copy, which deletes it from the store unless it is shared.
//!
//! These always hold:
//!
//! - A release never comes before its copy is made, nor before a reader has read it, because step 4
//!   waits for both. A ref can't be put inside another value, so the caller knows every reader.
//! - A reader may keep the tensors after its call. The store reuses their memory only once the last
//!   view of it is dropped, and a reader by HCCL has a buffer of its own.
//! - If the sender dies, its lease runs out and the store deletes the copy. If the caller dies,
//!   nobody releases it, and it stays until the sender ends.
//!
//! A Python caller has no route. Its result stays in the store for [`PYTHON_LEASE`].

pub(crate) mod kept;
mod route;
mod two_sided;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ray_actor::extension::{self, Cause, Route};
use ray_actor::{ActorHandle, ObjectRef, TypedHandle, Value, remote};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::{Draft, Format, Owner, PutOptions, Source};

use self::kept::Kept;
use self::route::{Instructions, TensorRoute};
use crate::store::with_client;
use crate::{Error, Result, Tensor, job};

/// Python can't tell us when it is done with a result.
const PYTHON_LEASE: Duration = Duration::from_secs(600);

/// How [`Tensors`] travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// Through the datasystem, which needs a [`Store`](crate::Store). It takes CPU or NPU tensors,
    /// and the sender is not involved in a read.
    #[default]
    Yr,
    /// By HCCL, between two actors of one [group](crate::collective) that run one call at a time.
    /// It takes NPU tensors, and the sender takes part in each read, in turn with its calls.
    Hccl,
}

/// Picks the [`Transport`] of an actor's results.
pub trait Via: TypedHandle {
    /// A handle whose calls return their [`Tensors`] by `transport`.
    #[must_use]
    fn via(&self, transport: Transport) -> Self {
        Self::from_untyped(extension::with_route_options(self.untyped(), transport))
    }
}

impl<H: TypedHandle> Via for H {}

/// Named tensors that an actor's method returns, and that another's takes as a parameter.
///
/// The result is a snapshot. It stays with the sender until the caller has dropped the last ref
/// and every call that took the ref has ended, or until the sender dies. CPU tensors arrive as
/// read-only views of shared memory. NPU tensors arrive on the reader's NPU, if it has one.
#[derive(Clone, Debug)]
pub struct Tensors {
    tensors: yr_transport::Tensors,
    /// Set if they are in the store already.
    published: Option<Arc<Owner>>,
}

/// What Ray carries in place of the tensors.
#[derive(Debug, Serialize, Deserialize)]
enum Location {
    Stored {
        handle: yr_transport::Handle,
        is_npu: bool,
    },
    /// On the sender's device, to be fetched by HCCL.
    WithSender(Uuid),
    /// On the reader's device, where they have been received for the call that follows.
    WithReader(Uuid),
}

impl Tensors {
    /// Collects a borrowed list or named map of tensors. Nothing is copied until they are returned.
    pub fn new<'a>(tensors: impl IntoIterator<Item: Source<'a>>) -> Result<Self> {
        Ok(yr_transport::Tensors::new(tensors)?.into())
    }

    /// Publishes tensors that were [allocated](yr_transport::Client::allocate) in the store of
    /// [`store_client`](crate::store_client). Returning these copies nothing, however often.
    pub fn publish(draft: Draft) -> Result<Self> {
        let (owner, tensors) = draft.publish_and_keep()?;
        Ok(Self { tensors, published: Some(Arc::new(owner)) })
    }

    /// The tensors without their names.
    pub fn into_vec(self) -> Vec<Tensor> {
        self.tensors.into_vec()
    }

    /// The tensors with their names, as a `Vec` of pairs or any map.
    pub fn into_named<C: FromIterator<(String, Tensor)>>(self) -> C {
        self.tensors.into_named()
    }

    fn store(&self, id: Uuid) -> Result<Location> {
        let owner = match &self.published {
            Some(owner) => Arc::clone(owner),
            None => Arc::new(with_client(|client| client.put(self.iter()))?),
        };
        let handle = owner.handle().clone();
        kept::keep(id, Kept::Stored { _owner: owner });
        Ok(Location::Stored {
            handle,
            is_npu: self.as_slice().iter().any(|tensor| !tensor.is_cpu()),
        })
    }

    fn store_for_python(&self) -> Result<yr_transport::Handle> {
        let options = PutOptions::new().format(Format::Upstream);
        with_client(|client| client.put_with(self.iter(), &options)?.detach(PYTHON_LEASE))
    }
}

impl From<yr_transport::Tensors> for Tensors {
    fn from(tensors: yr_transport::Tensors) -> Self {
        Self { tensors, published: None }
    }
}

impl Deref for Tensors {
    type Target = yr_transport::Tensors;

    fn deref(&self) -> &Self::Target {
        &self.tensors
    }
}

impl Value for Tensors {
    fn encode(self, instructions: Option<&[u8]>) -> Result<Vec<u8>, Cause> {
        let Instructions { id, transport } = match instructions {
            None => return extension::encode(&self.store_for_python()?),
            Some([]) => {
                return Err("tensors need an owner. Return them from an actor's method".into());
            }
            Some(instructions) => extension::decode(instructions)?,
        };
        extension::encode(&match transport {
            Transport::Yr => self.store(id)?,
            Transport::Hccl => two_sided::snapshot(&self, id)?,
        })
    }

    fn decode(payload: &[u8]) -> Result<Self, Cause> {
        // Python passes on the bare handle that it was given.
        let from_python =
            |_| extension::decode(payload).map(|handle| Location::Stored { handle, is_npu: false });
        let tensors = match extension::decode(payload).or_else(from_python)? {
            Location::Stored { handle, is_npu } => {
                match if is_npu { job::assigned_device()? } else { None } {
                    Some(device) => with_client(|client| client.get_on(&handle, device))?,
                    None => with_client(|client| client.get(&handle))?,
                }
            }
            Location::WithReader(id) => two_sided::collect(id)?,
            Location::WithSender(_) => return Err(route::only_to_actors().into()),
        };
        Ok(tensors.into())
    }

    fn route(producer: &ActorHandle) -> Option<Box<dyn Route>> {
        Some(Box::new(TensorRoute::new(producer)))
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
