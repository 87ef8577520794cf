//! The caller's side of a result that holds tensors.

use std::sync::Arc;

use ray_actor::__private::{self, Cause, Object, Route};
use ray_actor::{ActorHandle, ObjectRef};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::held::release;
use super::two_sided::{accept, offer, receive, send};
use super::{Parcel, Transport};
use crate::Error;
use crate::collective::SUBMISSION_ORDER;

pub(super) const HCCL: &str = "HCCL";

/// Tells the sender how to send, and what to call the result.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) id: Uuid,
    pub(super) transport: Transport,
}

#[derive(Debug)]
pub(super) struct TensorRoute {
    ticket: Ticket,
    sender: ActorHandle,
}

impl TensorRoute {
    pub(super) fn new(sender: &ActorHandle) -> Self {
        let transport =
            if __private::preference(sender) == HCCL { Transport::Hccl } else { Transport::Yr };
        Self { ticket: Ticket { id: Uuid::new_v4(), transport }, sender: sender.clone() }
    }
}

impl Route for TensorRoute {
    fn ticket(&self) -> Vec<u8> {
        __private::encode(&self.ticket).unwrap_or_default()
    }

    fn deliver(
        &self,
        result: Arc<Object>,
        reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause> {
        if self.ticket.transport == Transport::Yr {
            return Ok(result);
        }
        let reader = reader.ok_or_else(only_to_actors)?;
        let parcel: ObjectRef<Parcel> = __private::typed(Ok(result));
        let _order = SUBMISSION_ORDER.lock();
        // Each step takes the one before, so nothing is posted unless both sides are ready.
        let offered = offer::remote(parcel, reader.id()).run_in(&self.sender);
        let accepted = accept::remote(offered).run_in(reader);
        let _ = send::remote(&accepted).run_in(&self.sender);
        Ok(__private::untyped(&receive::remote(accepted).run_in(reader))?)
    }
}

impl Drop for TensorRoute {
    fn drop(&mut self) {
        let _ = release::remote(self.ticket.id).run_in(&self.sender);
    }
}

pub(super) fn only_to_actors() -> Error {
    Error::invalid(
        "tensors that travel by HCCL can only be passed to a method of a group's actor. Use \
         `Transport::Yr` for other readers",
    )
}
