//! The groups that this process has aborted or dropped, which their members may not know yet.
//!
//! An abort travels out of turn, and an actor that runs several calls at once keeps no order. So a
//! call that depends on a group's end carries that end with it.

use std::collections::VecDeque;

use parking_lot::Mutex;
use ray_actor::remote;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::member;
use crate::Result;

/// Only news that is still on its way matters, so older endings are forgotten.
const REMEMBERED: usize = 256;

/// Newest first.
static ENDINGS: Mutex<VecDeque<Ending>> = Mutex::new(VecDeque::new());

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ending {
    name: String,
    incarnation: Uuid,
    abort_reason: Option<String>,
}

impl Ending {
    /// A group ends once: a second call for it gives the first ending.
    pub(super) fn record(name: &str, incarnation: Uuid, abort_reason: Option<&str>) -> Self {
        let mut endings = ENDINGS.lock();
        if let Some(first) = endings.iter().find(|ending| ending.incarnation == incarnation) {
            return first.clone();
        }
        let abort_reason = abort_reason.map(str::to_owned);
        let ending = Self { name: name.to_owned(), incarnation, abort_reason };
        endings.push_front(ending.clone());
        endings.truncate(REMEMBERED);
        ending
    }

    pub(super) fn all_named(name: &str) -> Vec<Self> {
        ENDINGS.lock().iter().filter(|ending| ending.name == name).cloned().collect()
    }
}

/// In a member: fails the group's operations, if it was aborted.
#[remote]
pub(super) fn abort(ending: &Ending) {
    let joined = member::named(&ending.name).filter(|one| one.incarnation == ending.incarnation);
    if let (Some(joined), Some(reason)) = (joined, &ending.abort_reason) {
        joined.communicator.poison(&format!("the group was aborted: {reason}"));
    }
}

/// In a member: leaves the group, unless it has already.
#[remote]
pub(super) fn leave(ending: &Ending) -> Result<()> {
    abort(ending);
    member::leave(&ending.name, ending.incarnation)
}
