//! Which queued work uses a block of memory, and what failed work left in it.

use std::ops::Range;
use std::sync::OnceLock;

use smallvec::SmallVec;

use crate::sync::Mutex;
use crate::{Error, Event, Result};

pub(crate) const OVERLAP: &str =
    "two buffers overlap and one of them is written: use separate memory, or an in-place form";

pub(crate) fn overlap(left: &Range<usize>, right: &Range<usize>) -> bool {
    left.start.max(right.start) < left.end.min(right.end)
}

/// One for each allocation. A stream's lock may be held while these locks are taken, never the
/// other way round.
#[derive(Default)]
pub(crate) struct Usage {
    /// For each stream, its last work that only reads the memory and its last that writes it.
    /// Unset until some work is queued, so that most host memory is used without a lock.
    users: OnceLock<Mutex<SmallVec<[User; 2]>>>,
    /// Unset until some work fails, so that checking undamaged memory takes no lock.
    damage: OnceLock<Mutex<Damage>>,
}

#[derive(Default)]
struct Damage {
    /// The addresses that failed work was going to write.
    undefined: Vec<Range<usize>>,
    /// Failed work may still use the memory, so it must never be written again.
    leaked: bool,
}

struct User {
    event: Event,
    writes: bool,
}

impl Usage {
    /// Visits the work that must end before a read, or before a write.
    pub(crate) fn conflicts(&self, writing: bool, visit: impl FnMut(&Event)) {
        let Some(mut users) = self.users.get().map(Mutex::lock) else { return };
        users.retain(|user| !user.event.is_settled());
        let conflicting = users.iter().filter(|user| writing || user.writes);
        conflicting.map(|user| &user.event).for_each(visit);
    }

    #[inline]
    pub(crate) fn wait_for_conflicts(&self, writing: bool) {
        let mut events = SmallVec::<[Event; 2]>::new();
        self.conflicts(writing, |event| events.push(event.clone()));
        for event in events {
            // A failure matters only if it damaged the caller's bytes. The caller finds that out
            // from `check_readable` or `check_writable`.
            let _ = event.wait();
        }
    }

    /// Notes that the work which ends at `event` uses this memory.
    pub(crate) fn add(&self, event: &Event, writes: bool) {
        let mut users = self.users.get_or_init(Mutex::default).lock();
        match users.iter_mut().find(|user| user.writes == writes && user.event.same_stream(event)) {
            Some(user) => user.event.advance_to(event),
            None => users.push(User { event: event.clone(), writes }),
        }
    }

    #[inline]
    pub(crate) fn check_readable(&self, addresses: &Range<usize>) -> Result<()> {
        let Some(damage) = self.damage.get() else { return Ok(()) };
        let undefined = damage.lock().undefined.iter().any(|range| overlap(range, addresses));
        if undefined { Err(Error::Undefined) } else { Ok(()) }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        let leaked = self.damage.get().is_some_and(|damage| damage.lock().leaked);
        if leaked { Err(Error::Leaked) } else { Ok(()) }
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.damage.get().is_some()
    }

    /// Notes that these addresses are being given defined contents.
    pub(crate) fn overwrite(&self, addresses: &Range<usize>) {
        let Some(damage) = self.damage.get() else { return };
        let undefined = &mut damage.lock().undefined;
        if undefined.iter().any(|range| overlap(range, addresses)) {
            let remains = undefined.iter().flat_map(|range| {
                [
                    range.start..range.end.min(addresses.start),
                    range.start.max(addresses.end)..range.end,
                ]
            });
            *undefined = remains.filter(|range| !range.is_empty()).collect();
        }
    }

    pub(crate) fn make_undefined(&self, addresses: Range<usize>) {
        self.damage.get_or_init(Mutex::default).lock().undefined.push(addresses);
    }

    /// Marks the memory as leaked, and returns `false` if it already was.
    pub(crate) fn leak(&self) -> bool {
        !std::mem::replace(&mut self.damage.get_or_init(Mutex::default).lock().leaked, true)
    }
}
