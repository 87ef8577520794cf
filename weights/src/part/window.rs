//! Bounds what a reader holds of other hosts' chunks, and overlaps their fetching and writing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{iter, thread};

use parking_lot::Mutex;
use yr_transport::Client;

use super::packing::CHUNK_BYTES;
use crate::{ErrorKind, Result};

const MOST_BYTES_AHEAD: usize = 96 << 20;
/// A host's workers share its store.
const PART_OF_STORE: u64 = 8;
/// One request's round trips and copies pass while the others' bytes cross the link.
const MOST_FETCHERS: usize = 3;
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// The bytes to fetch before the first is written.
    bytes_ahead: usize,
    /// How many chunks to fetch at once.
    pub(super) fetchers: usize,
}

impl Window {
    pub(super) fn of(client: &Client) -> Self {
        let room = client.worker().capacity_bytes().unwrap_or(u64::MAX) / PART_OF_STORE;
        let bytes_ahead = room.min(MOST_BYTES_AHEAD as u64) as usize;
        Self { bytes_ahead, fetchers: (bytes_ahead / CHUNK_BYTES).clamp(1, MOST_FETCHERS) }
    }

    /// How many of the first chunks, which have these sizes, to fetch before any is written.
    pub(super) fn fits(self, sizes: impl Iterator<Item = usize>) -> usize {
        let within = |left: &mut usize, size| left.checked_sub(size).map(|rest| *left = rest);
        sizes.scan(self.bytes_ahead, within).count()
    }

    /// Writes `first` and then each of the `later` items on this thread, while others fetch those.
    pub(super) fn slide<T: Send, Got: Send>(
        self,
        first: Vec<Got>,
        later: Vec<T>,
        fetch: impl Fn(T) -> Result<Got> + Sync,
        mut write: impl FnMut(Vec<Got>) -> Result<()>,
    ) -> Result<()> {
        let (fetchers, queue) = (self.fetchers.min(later.len()), Mutex::new(later.into_iter()));
        let (next, fetch, span) = (|| queue.lock().next(), &fetch, &tracing::Span::current());
        let failed = |error: &dyn ToString| ErrorKind::Other.because(error.to_string());
        thread::scope(|scope| {
            // A fetcher waits until its item is taken, and ends once the receiver is gone.
            let (sender, fetched) = mpsc::sync_channel(0);
            for sender in iter::repeat_n(sender, fetchers) {
                let work = move || {
                    let _span = span.enter();
                    iter::from_fn(next).try_for_each(|item| sender.send(fetch(item)).ok())
                };
                let fetcher = thread::Builder::new().name("weights-fetch".into());
                fetcher.spawn_scoped(scope, work).map_err(|error| failed(&error))?;
            }
            write(first)?;
            loop {
                match fetched.recv_timeout(INTERRUPT_PERIOD) {
                    Ok(got) => write(vec![got?])?,
                    Err(RecvTimeoutError::Timeout) => (),
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
                deadline::interrupt::check().map_err(|error| failed(&error))?;
            }
        })
    }
}
