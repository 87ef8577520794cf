//! Brings an object's segments from other hosts, so that its readers share the load.
//!
//! The datasystem takes each segment from any host that already has all of it. Hosts that asked for
//! everything at once would all find it only at the sender. So each asks for a few at a time, in an
//! order of its own, and finds many of the later ones at other readers.

use std::thread;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::Result;
use crate::handle::Packed;
use crate::store::{Buffer, Connection, STEP_BYTES};

/// One request's round trips and page faults pass while the other's bytes cross the link.
const AT_ONCE: usize = 2;

/// Gives each segment after its index, in no order.
pub(crate) fn get(
    connection: &Connection,
    packed: &Packed,
    sizes: &[usize],
    mut indices: Vec<usize>,
) -> Result<Vec<(usize, Buffer)>> {
    indices.sort_by_cached_key(|_| Uuid::new_v4());
    // Each request has one timeout, in which it shares the link with the others.
    let largest = indices.iter().map(|&index| sizes[index]).max().unwrap_or(0);
    let threads = (STEP_BYTES / largest.max(1)).clamp(1, AT_ONCE).min(indices.len());
    let (waiting, outcomes) = (Mutex::new(indices), Mutex::new(Vec::new()));
    let next = || waiting.lock().pop();
    let drain = || {
        while let Some(index) = next() {
            let outcome =
                connection.get(&[packed.key(index)]).inspect_err(|_| waiting.lock().clear());
            outcomes.lock().push(outcome.map(|mut buffers| (index, buffers.remove(0))));
        }
    };
    let span = tracing::Span::current();
    thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread can't be had, the others do its share.
            let helper = thread::Builder::new().name("yr-get".into());
            let _ = helper.spawn_scoped(scope, || span.in_scope(drain));
        }
        drain();
    });
    outcomes.into_inner().into_iter().collect()
}
