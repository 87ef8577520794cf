//! What an actor keeps for others, until it is told to release it or they die.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use ray_actor::extension::Caller;
use ray_actor::{Ray, remote};
use uuid::Uuid;
use yr_transport::Owner;

use super::two_sided::Packed;
use super::{stored, upkeep};

/// By the id that the caller chose.
static KEPT: Mutex<BTreeMap<Uuid, Entry>> = Mutex::new(BTreeMap::new());

pub(crate) enum Kept {
    Stored { _owner: Arc<Owner> },
    OnDevice(Packed),
}

struct Entry {
    kept: Kept,
    holder: Option<Arc<Caller>>,
}

pub(super) fn keep(id: Uuid, kept: Kept, holder: Option<Arc<Caller>>) {
    KEPT.lock().insert(id, Entry { kept, holder });
    upkeep::start();
}

pub(super) fn take(id: Uuid) -> Option<Kept> {
    KEPT.lock().remove(&id).map(|entry| entry.kept)
}

pub(super) fn on_device(id: Uuid) -> Option<Packed> {
    match &KEPT.lock().get(&id)?.kept {
        Kept::OnDevice(packed) => Some(packed.clone()),
        Kept::Stored { .. } => None,
    }
}

#[remote]
pub(super) fn release(id: Uuid) {
    take(id).inspect(|_| stored::note_room());
}

pub(super) fn release_for_the_dead() {
    let mut holders = HashMap::<_, (Arc<Caller>, Vec<Uuid>)>::new();
    for (id, entry) in &*KEPT.lock() {
        let Some(holder) = &entry.holder else { continue };
        let new = || (Arc::clone(holder), Vec::new());
        holders.entry(Arc::as_ptr(holder)).or_insert_with(new).1.push(*id);
    }
    if holders.is_empty() {
        return;
    }
    let Some(Ok(nodes)) = Ray::current().map(|ray| ray.nodes()) else { return };
    let dead = holders.into_values().filter(|(holder, _)| holder.is_gone(&nodes));
    dead.flat_map(|(_, ids)| ids).for_each(release);
}
