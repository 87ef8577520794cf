//! Finds missing waits without relying on timing.
//!
//! Work counts as finished only once the host has *seen* it finish, by a synchronisation or a
//! query, whether or not it has run. Until then, a conflicting access must be ordered after it by
//! its stream or by an event. Vector clocks carry that order.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::block::{Span, overlap};
use crate::abi::OpaqueId;
use crate::monitor;
use crate::state::State;

/// For each stream, how many of its tasks come before.
pub(crate) type Clock = BTreeMap<OpaqueId, u64>;

/// The point at which a stream has finished `tasks` tasks.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) stream: OpaqueId,
    pub(crate) tasks: u64,
}

/// A position, and all that reaching it proves about other streams.
#[derive(Clone)]
pub(crate) struct Mark {
    pub(crate) position: Position,
    pub(crate) clock: Clock,
}

/// The memory that a task uses.
#[derive(Default, Clone)]
pub(crate) struct Uses {
    pub(crate) reads: Vec<Span>,
    pub(crate) writes: Vec<Span>,
}

impl Uses {
    pub(crate) fn new(reads: &[&Span], writes: &[&Span]) -> Self {
        let own = |spans: &[&Span]| spans.iter().copied().cloned().collect();
        Self { reads: own(reads), writes: own(writes) }
    }

    /// Each span, and whether it is written.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Span, bool)> {
        let reads = self.reads.iter().map(|span| (span, false));
        reads.chain(self.writes.iter().map(|span| (span, true)))
    }
}

/// An allocation's queued accesses by stream, oldest first.
#[derive(Default)]
pub(crate) struct History(BTreeMap<OpaqueId, VecDeque<Access>>);

struct Access {
    task: u64,
    range: Range<usize>,
    writes: bool,
    function: &'static str,
}

impl State {
    /// How many of a stream's tasks the host has seen finish.
    fn seen(&self, stream: OpaqueId) -> u64 {
        self.streams.get(&stream).map_or(u64::MAX, |stream| stream.seen)
    }

    /// Notes that the host has seen `mark` reached.
    pub(crate) fn observe(&mut self, mark: &Mark) {
        for (stream, &tasks) in &mark.clock {
            if let Some(stream) = self.streams.get_mut(stream) {
                stream.seen = stream.seen.max(tasks);
            }
        }
    }

    /// Orders the stream's later tasks after `mark`.
    pub(crate) fn order_after(&mut self, stream: OpaqueId, mark: &Mark) {
        let mut clock = self.mark(stream).clock;
        for (&other, &tasks) in &mark.clock {
            let known = clock.entry(other).or_default();
            *known = tasks.max(*known);
        }
        clock.retain(|&other, tasks| *tasks > self.seen(other));
        if let Some(stream) = self.streams.get_mut(&stream) {
            stream.clock = clock;
        }
    }

    /// Whether `position` is known to come before the next task of `stream`, or before now.
    pub(crate) fn precedes(&self, position: Position, stream: Option<OpaqueId>) -> bool {
        position.tasks <= self.tasks_before(position.stream, stream)
    }

    fn tasks_before(&self, other: OpaqueId, stream: Option<OpaqueId>) -> u64 {
        if stream == Some(other) {
            return u64::MAX;
        }
        let waited = stream.and_then(|stream| self.streams.get(&stream)?.clock.get(&other));
        self.seen(other).max(waited.copied().unwrap_or(0))
    }

    /// Reports, and returns true, if the host's own access conflicts with queued work.
    pub(crate) fn check_host_access(&self, span: &Span, verb: &str, writes: bool) -> bool {
        self.check(span, verb, writes, None)
    }

    fn check(&self, span: &Span, verb: &str, writes: bool, stream: Option<OpaqueId>) -> bool {
        let Some(allocation) = self.allocations.get(&span.block.address) else { return false };
        let range = span.range();
        let conflict = allocation.history.0.iter().find_map(|(&other, accesses)| {
            let ordered = self.tasks_before(other, stream);
            let mut unordered = accesses.iter().rev().take_while(|access| access.task > ordered);
            unordered.find(|access| (writes || access.writes) && overlap(&access.range, &range))
        });
        let Some(Access { function, writes, .. }) = conflict else { return false };
        let uses = if *writes { "writes" } else { "reads" };
        let missing = match stream {
            Some(_) => "on another stream, and no event orders the two",
            None => "and nothing has waited for that",
        };
        monitor::report(&format!("{verb} memory that a queued {function} {uses} {missing}"));
        true
    }

    /// Checks a new task's accesses against other streams, and remembers them.
    pub(crate) fn note_uses(&mut self, Position { stream, tasks: task }: Position, uses: &Uses) {
        let verb = |writes| if writes { "writes" } else { "reads" };
        _ = uses.iter().any(|(span, writes)| self.check(span, verb(writes), writes, Some(stream)));
        let function = monitor::current_call().function;
        for (span, writes) in uses.iter() {
            let Some(allocation) = self.allocations.get_mut(&span.block.address) else { continue };
            let History(history) = &mut allocation.history;
            history.retain(|other, accesses| {
                let seen = self.streams.get(other).map_or(u64::MAX, |other| other.seen);
                accesses.drain(..accesses.partition_point(|access| access.task <= seen));
                !accesses.is_empty()
            });
            let access = Access { task, range: span.range(), writes, function };
            history.entry(stream).or_default().push_back(access);
        }
    }
}
