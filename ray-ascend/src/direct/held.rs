//! What an actor keeps for others, until it is told to let go.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use ray_actor::remote;
use uuid::Uuid;
use yr_transport::Owner;

use super::two_sided::Packed;

static HELD: Mutex<BTreeMap<Uuid, Held>> = Mutex::new(BTreeMap::new());

pub(crate) enum Held {
    Stored { _owner: Arc<Owner> },
    OnDevice(Packed),
}

pub(crate) fn keep(id: Uuid, held: Held) {
    HELD.lock().insert(id, held);
}

pub(super) fn take(id: Uuid) -> Option<Held> {
    HELD.lock().remove(&id)
}

pub(super) fn on_device(id: Uuid) -> Option<Packed> {
    match HELD.lock().get(&id)? {
        Held::OnDevice(packed) => Some(packed.clone()),
        Held::Stored { .. } => None,
    }
}

#[remote]
pub(crate) fn release(id: Uuid) {
    take(id);
}
