//! Tensors that go from actor to actor, past Ray's store and the driver.

pub(crate) mod held;
mod route;
mod two_sided;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use ray_actor::__private::{self, Cause, Route};
use ray_actor::{ActorHandle, ObjectRef, TypedHandle, Value, remote};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::{Draft, Format, Owner, PutOptions, Source};

use self::held::Held;
use self::route::{TensorRoute, Ticket};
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
        let preference = if transport == Transport::Hccl { route::HCCL } else { "" };
        Self::from_untyped(__private::with_preference(self.untyped(), preference))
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
enum Parcel {
    Stored {
        handle: yr_transport::Handle,
        is_npu: bool,
    },
    /// With the sender, to be fetched by HCCL.
    Waiting(Uuid),
    /// With the reader.
    Delivered(Uuid),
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

    fn store(&self, id: Uuid) -> Result<Parcel> {
        let owner = match &self.published {
            Some(owner) => Arc::clone(owner),
            None => Arc::new(with_client(|client| client.put(self.iter()))?),
        };
        let handle = owner.handle().clone();
        held::keep(id, Held::Stored { _owner: owner });
        Ok(Parcel::Stored { handle, is_npu: self.as_slice().iter().any(|tensor| !tensor.is_cpu()) })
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
    fn encode(self, ticket: Option<&[u8]>) -> Result<Vec<u8>, Cause> {
        let Ticket { id, transport } = match ticket {
            None => return __private::encode(&self.store_for_python()?),
            Some([]) => {
                return Err("tensors need an owner. Return them from an actor's method".into());
            }
            Some(ticket) => __private::decode(ticket)?,
        };
        __private::encode(&match transport {
            Transport::Yr => self.store(id)?,
            Transport::Hccl => two_sided::snapshot(&self, id)?,
        })
    }

    fn decode(payload: &[u8]) -> Result<Self, Cause> {
        // Python passes on the bare handle that it was given.
        let from_python =
            |_| __private::decode(payload).map(|handle| Parcel::Stored { handle, is_npu: false });
        let tensors = match __private::decode(payload).or_else(from_python)? {
            Parcel::Stored { handle, is_npu } => {
                match if is_npu { job::assigned_device()? } else { None } {
                    Some(device) => with_client(|client| client.get_on(&handle, device))?,
                    None => with_client(|client| client.get(&handle))?,
                }
            }
            Parcel::Delivered(id) => two_sided::collect(id)?,
            Parcel::Waiting(_) => return Err(route::only_to_actors().into()),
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
