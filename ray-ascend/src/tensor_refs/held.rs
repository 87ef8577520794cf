//! The results that this process holds refs to, which it adopts if their sender dies.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use ray_actor::extension::{self, Encoded};
use ray_actor::{ActorHandle, ActorId, ActorState, ObjectRef};
use uuid::Uuid;
use yr_transport::Owner;

use super::stored::Stored;
use super::{Location, upkeep};
use crate::store::with_client;

/// The results that one request adopts.
const AT_ONCE: usize = 2000;

static HELD: LazyLock<Mutex<Held>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Held {
    /// The functions' results are under `None`.
    senders: HashMap<Option<ActorId>, Sender>,
    /// By their encoded handles.
    adopted: HashMap<Vec<u8>, Weak<Adopted>>,
}

struct Sender {
    actor: Option<ActorHandle>,
    /// The results of its earlier processes have been adopted.
    restarts: u64,
    results: HashMap<Uuid, Entry>,
}

enum Entry {
    Watched(ObjectRef<Encoded>),
    /// It is `None` if there was nothing to adopt.
    Settled {
        _adopted: Option<Arc<Adopted>>,
    },
}

struct Adopted {
    owner: Option<Owner>,
    is_shared: bool,
}

pub(super) fn hold(sender: Option<&ActorHandle>, id: Uuid, result: ObjectRef<Encoded>) {
    let new = || Sender { actor: sender.cloned(), restarts: 0, results: HashMap::new() };
    let mut held = HELD.lock();
    let sender = held.senders.entry(sender.map(ActorHandle::id)).or_insert_with(new);
    sender.results.insert(id, Entry::Watched(result));
    upkeep::start();
}

/// Forgets a result that is ready, and frees it unless its sender will. It does not block.
pub(super) fn let_go(sender: Option<ActorId>, id: Uuid) {
    let mut held = HELD.lock();
    let Some(results) = held.senders.get_mut(&sender).map(|one| &mut one.results) else { return };
    let entry = results.remove(&id);
    let emptied = results.is_empty().then(|| held.senders.remove(&sender));
    drop(held);
    drop(emptied);
    // Dropping the client with its last owner can block.
    match entry {
        Some(Entry::Watched(result)) if sender.is_none() => {
            blocking::unblock(move || drop(adopt(&[result]))).detach();
        }
        Some(settled @ Entry::Settled { .. }) => blocking::unblock(|| drop(settled)).detach(),
        _ => (),
    }
}

pub(super) fn adopt_from_the_dead() {
    let held = HELD.lock();
    let senders: Vec<_> =
        held.senders.values().map(|one| (one.actor.clone(), one.restarts)).collect();
    drop(held);
    for (actor, known) in senders {
        let (sender, status) = (actor.as_ref().map(ActorHandle::id), actor.map(|one| one.status()));
        let (restarts, has_ended) = match status {
            None => (0, true),
            Some(Ok(now)) if now.state == ActorState::Dead => (now.restarts, true),
            Some(Ok(now)) if now.restarts != known => (now.restarts, false),
            Some(_) => continue,
        };
        // If the store is out of reach, the next round tries again.
        if adopt_from(sender, has_ended).is_ok() {
            HELD.lock().senders.entry(sender).and_modify(|one| one.restarts = restarts);
        }
    }
    HELD.lock().adopted.retain(|_, adopted| adopted.strong_count() > 0);
}

fn adopt_from(sender: Option<ActorId>, has_ended: bool) -> crate::Result<()> {
    let ready = watched(sender).into_iter().filter(|(_, result)| result.is_ready());
    let (ids, results): (Vec<_>, Vec<_>) = ready.unzip();
    for (ids, results) in ids.chunks(AT_ONCE).zip(results.chunks(AT_ONCE)) {
        for (id, _adopted) in ids.iter().zip(adopt(results)?) {
            // A restarted actor may yet move a result from its NPU into the store.
            if _adopted.is_none() && !has_ended {
                continue;
            }
            let mut entry = Entry::Settled { _adopted };
            let mut held = HELD.lock();
            if let Some(old) = held.senders.get_mut(&sender).and_then(|one| one.results.get_mut(id))
            {
                std::mem::swap(old, &mut entry);
            }
            // Dropping an entry can block.
            drop(held);
        }
    }
    Ok(())
}

fn watched(sender: Option<ActorId>) -> Vec<(Uuid, ObjectRef<Encoded>)> {
    let held = HELD.lock();
    let results = held.senders.get(&sender).into_iter().flat_map(|sender| &sender.results);
    let watched = |(id, entry): (&Uuid, &Entry)| match entry {
        Entry::Watched(result) => Some((*id, result.clone())),
        Entry::Settled { .. } => None,
    };
    results.filter_map(watched).collect()
}

/// Gives `None` for a result that has nothing in the store, or no longer.
fn adopt(results: &[ObjectRef<Encoded>]) -> crate::Result<Vec<Option<Arc<Adopted>>>> {
    let stored = |result: &ObjectRef<Encoded>| match Location::of(&result.get().ok()?)? {
        Location::Stored(stored) => Some(stored),
        _ => None,
    };
    let keyed = |stored: Stored| Some((extension::encode(&stored.handle).ok()?, stored));
    let all: Vec<_> = results.iter().map(|result| keyed(stored(result)?)).collect();

    // An object gets one owner, however many refs stand for it.
    let (mut adopted, mut new) = (HashMap::new(), BTreeMap::new());
    for (key, stored) in all.iter().flatten() {
        let known = HELD.lock().adopted.get(key).and_then(Weak::upgrade);
        match known {
            Some(known) => drop(adopted.insert(key, known)),
            None => drop(new.insert(key, stored)),
        }
    }
    if !new.is_empty() {
        let handles: Vec<_> = new.values().map(|stored| &stored.handle).collect();
        let owners = with_client(|client| client.adopt(&handles))?;
        for ((key, stored), owner) in new.into_iter().zip(owners).filter(|(_, one)| one.is_some()) {
            let one = Arc::new(Adopted { owner, is_shared: stored.is_shared });
            HELD.lock().adopted.insert(key.clone(), Arc::downgrade(&one));
            adopted.insert(key, one);
        }
    }
    Ok(all.iter().map(|one| adopted.get(&one.as_ref()?.0).cloned()).collect())
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take().filter(|_| self.is_shared) {
            owner.abandon();
        }
    }
}
