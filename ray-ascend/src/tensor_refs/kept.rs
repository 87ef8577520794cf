//! What an actor keeps for others, until it is told to release it.

use std::sync::Arc;

use ray_actor::remote;
use uuid::Uuid;
use yr_transport::Owner;

use super::two_sided::Packed;
use crate::process::PROCESS;

pub(crate) enum Kept {
    Stored { _owner: Arc<Owner> },
    OnDevice(Packed),
}

pub(crate) fn keep(id: Uuid, kept: Kept) {
    PROCESS.kept.lock().insert(id, kept);
}

pub(super) fn take(id: Uuid) -> Option<Kept> {
    PROCESS.kept.lock().remove(&id)
}

pub(super) fn on_device(id: Uuid) -> Option<Packed> {
    match PROCESS.kept.lock().get(&id)? {
        Kept::OnDevice(packed) => Some(packed.clone()),
        Kept::Stored { .. } => None,
    }
}

#[remote]
pub(crate) fn release(id: Uuid) {
    take(id);
}
