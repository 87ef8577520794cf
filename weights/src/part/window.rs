//! Bounds what a reader holds of other hosts' chunks, and overlaps their fetching and writing.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{iter, thread};

use parking_lot::Mutex;
use yr_transport::Client;

use super::fetch::Got;
use crate::Result;

/// What is fetched before the first byte is written.
const BYTES_AHEAD: usize = 96 << 20;
/// A store of this size has room for those of all its host's workers.
const ROOMY_STORE: u64 = 8 << 30;
/// One request's round trips and copies pass while the others' bytes cross the link.
const MOST_FETCHERS: u64 = 3;
/// For a chunk in each of a host's eight workers.
const ROOM_FOR_FETCHER: u64 = 128 << 20;
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// How many chunks to fetch at once.
    pub(super) fetchers: usize,
    has_room: bool,
}

impl Window {
    pub(super) fn of(client: &Client) -> Self {
        let capacity = client.worker().capacity_bytes();
        let fetchers = capacity.map_or(MOST_FETCHERS, |bytes| bytes / ROOM_FOR_FETCHER);
        let has_room = capacity.is_some_and(|bytes| bytes >= ROOMY_STORE);
        Self { fetchers: fetchers.clamp(1, MOST_FETCHERS) as usize, has_room }
    }

    /// How many of the first chunks, which have these sizes, to fetch before any is written.
    pub(super) fn fits(sizes: impl Iterator<Item = usize>) -> usize {
        let within = |left: &mut usize, size| left.checked_sub(size).map(|rest| *left = rest);
        sizes.scan(BYTES_AHEAD, within).count()
    }

    /// Takes one of those out of a small store. A team whose workers filled that while they wait for
    /// each other could never go on.
    pub(super) fn hold(self, got: Got<'_>) -> Result<Got<'_>> {
        Ok(if self.has_room { got } else { Got { bytes: got.bytes.duplicate()?, ..got } })
    }

    /// Writes `first` and then each of the `later` items on this thread, while others fetch those.
    pub(super) fn slide<'a, T: Send>(
        self,
        first: Vec<Got<'a>>,
        later: Vec<T>,
        fetch: impl Fn(T) -> Result<Got<'a>> + Sync,
        mut write: impl FnMut(Vec<Got<'a>>) -> Result<()>,
    ) -> Result<()> {
        let (fetchers, queue) = (self.fetchers.min(later.len()), Mutex::new(later.into_iter()));
        let (next, fetch, span) = (|| queue.lock().next(), &fetch, &tracing::Span::current());
        thread::scope(|scope| {
            // A fetcher waits until its item is taken, and ends once the receiver is gone.
            let (sender, fetched) = mpsc::sync_channel(0);
            for sender in iter::repeat_n(sender, fetchers) {
                let work = move || {
                    let _span = span.enter();
                    iter::from_fn(next).try_for_each(|item| sender.send(fetch(item)).ok())
                };
                let fetcher = thread::Builder::new().name("weights-fetch".into());
                fetcher.spawn_scoped(scope, work).map_err(deadline::Error::NoThread)?;
            }
            write(first)?;
            loop {
                match fetched.recv_timeout(INTERRUPT_PERIOD) {
                    Ok(got) => write(vec![got?])?,
                    Err(RecvTimeoutError::Timeout) => (),
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
                deadline::interrupt::check()?;
            }
        })
    }
}
