//! The holder's side of a value that may hold tensors.

use std::sync::Arc;

use ray_actor::extension::{self, Cause, Encoded, Object, Route};
use ray_actor::{ActorHandle, ObjectRef};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Owner;

use super::kept::release;
use super::two_sided::{accept, offer, receive, send};
use super::{Location, Transport, held};
use crate::Error;
use crate::collective::SUBMISSION_ORDER;

/// Tells the sender what to do with a result's tensors.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Instructions {
    /// Keep them under this id, for this transport.
    Keep(Uuid, Transport),
    /// Leave them in the store, for the holder to adopt.
    HandOver,
}

pub(super) struct ResultRoute {
    id: Uuid,
    /// A function has none.
    sender: Option<ActorHandle>,
    transport: Transport,
}

/// For a value of this process's own, which it keeps in the store.
pub(super) struct SharedRoute {
    pub(super) _owner: Arc<Owner>,
}

impl Route for SharedRoute {}

impl ResultRoute {
    pub(super) fn new(sender: Option<&ActorHandle>) -> Self {
        let transport = sender.and_then(extension::route_options).copied().unwrap_or_default();
        Self { id: Uuid::new_v4(), sender: sender.cloned(), transport }
    }
}

impl Route for ResultRoute {
    fn instructions(&self) -> Vec<u8> {
        let keep = self.sender.as_ref().map(|_| Instructions::Keep(self.id, self.transport));
        extension::encode(&keep.unwrap_or(Instructions::HandOver)).unwrap_or_default()
    }

    fn attach(&self, result: Arc<Object>) {
        if self.transport == Transport::Yr {
            held::hold(self.sender.as_ref(), self.id, extension::typed(Ok(result)));
        }
    }

    fn deliver(
        &self,
        result: Arc<Object>,
        reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause> {
        let Some(sender) = self.sender.as_ref().filter(|_| self.transport == Transport::Hccl)
        else {
            return Ok(result);
        };
        let (whole, result): (_, ObjectRef<Encoded>) =
            (Arc::clone(&result), extension::typed(Ok(result)));
        // Any other reader is refused when it fetches, if the result turns out to have tensors.
        let Some(reader) = reader else { return Ok(whole) };
        if result.is_ready() && result.get().is_ok_and(|value| Location::of(&value).is_none()) {
            return Ok(whole);
        }
        let _order = SUBMISSION_ORDER.lock();
        // Each step takes the result of the one before, and fails if that did. So neither side
        // calls HCCL, where it would wait for the other, unless both are ready.
        let offered = offer::remote(result, reader.id()).run_in(sender);
        let accepted = accept::remote(offered).run_in(reader);
        let _ = send::remote(&accepted).run_in(sender);
        Ok(extension::untyped(&receive::remote(accepted).run_in(reader))?)
    }
}

impl Drop for ResultRoute {
    fn drop(&mut self) {
        held::let_go(self.sender.as_ref().map(ActorHandle::id), self.id);
        if let Some(sender) = &self.sender {
            extension::run_soon(release::remote(self.id), sender);
        }
    }
}

pub(super) fn only_to_actors() -> Error {
    Error::invalid(
        "tensors that travel by HCCL can only be passed to a method of a group's actor. Use \
         `Transport::Yr` for other readers",
    )
}
