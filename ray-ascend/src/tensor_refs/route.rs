//! The caller's side of a result that holds tensors.

use std::sync::Arc;

use ray_actor::extension::{self, Cause, Object, Route};
use ray_actor::{ActorHandle, ObjectRef};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::kept::release;
use super::two_sided::{accept, offer, receive, send};
use super::{Location, Transport};
use crate::Error;
use crate::process::PROCESS;

/// Tells the sender how to send, and what to call the result.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Instructions {
    pub(super) id: Uuid,
    pub(super) transport: Transport,
}

#[derive(Debug)]
pub(super) struct TensorRoute {
    instructions: Instructions,
    sender: ActorHandle,
}

impl TensorRoute {
    pub(super) fn new(sender: &ActorHandle) -> Self {
        let transport = extension::route_options(sender).copied().unwrap_or_default();
        Self {
            instructions: Instructions { id: Uuid::new_v4(), transport },
            sender: sender.clone(),
        }
    }
}

impl Route for TensorRoute {
    fn instructions(&self) -> Vec<u8> {
        extension::encode(&self.instructions).unwrap_or_default()
    }

    fn deliver(
        &self,
        result: Arc<Object>,
        reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause> {
        if self.instructions.transport == Transport::Yr {
            return Ok(result);
        }
        let reader = reader.ok_or_else(only_to_actors)?;
        let location: ObjectRef<Location> = extension::typed(Ok(result));
        let _order = PROCESS.submission_order.lock();
        // Each step takes the result of the one before, and fails if that did. So neither side
        // calls HCCL, where it would wait for the other, unless both are ready.
        let offered = offer::remote(location, reader.id()).run_in(&self.sender);
        let accepted = accept::remote(offered).run_in(reader);
        let _ = send::remote(&accepted).run_in(&self.sender);
        Ok(extension::untyped(&receive::remote(accepted).run_in(reader))?)
    }
}

impl Drop for TensorRoute {
    fn drop(&mut self) {
        let _ = release::remote(self.instructions.id).run_in(&self.sender);
    }
}

pub(super) fn only_to_actors() -> Error {
    Error::invalid(
        "tensors that travel by HCCL can only be passed to a method of a group's actor. Use \
         `Transport::Yr` for other readers",
    )
}
