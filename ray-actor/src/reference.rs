//! One count in Ray's table of references to objects.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::envelope::Encoded;
use crate::error::{ErrorKind, Result};
use crate::ids::Id;
use crate::native::Native;
use crate::records;

/// Waits are cut into slices, so that the connection can close between two. The slices grow with
/// the wait, because each new one starts a download from another node afresh.
const SHORTEST_SLICE: Duration = Duration::from_millis(200);
const LONGEST_SLICE: Duration = Duration::from_secs(30);

/// Keeps an object alive in Ray, until it is dropped.
pub(crate) struct Reference {
    pub(crate) native: Arc<Native>,
    pub(crate) id: Id,
    /// If not, the id is made up, and only [`Reference::settle`] gives it a value.
    pub(crate) is_in_ray: bool,
    /// The value's size if this process put it, and 0 for a call's result.
    pub(crate) stored_bytes: usize,
    was_seen_ready: AtomicBool,
    /// An outcome that this process knows without Ray.
    pub(crate) settled: OnceLock<Result<Encoded>>,
}

impl Reference {
    fn new(native: &Arc<Native>, id: Id, is_in_ray: bool) -> Self {
        let (native, was_seen_ready, settled) = (Arc::clone(native), false.into(), OnceLock::new());
        Self { native, id, is_in_ray, stored_bytes: 0, was_seen_ready, settled }
    }

    /// Takes over the count that a submitted call's result starts with.
    pub(crate) fn to_result(native: &Arc<Native>, id: Id) -> Arc<Self> {
        Arc::new(Self::new(native, id, true))
    }

    pub(crate) fn outside_ray(native: &Arc<Native>) -> Arc<Self> {
        Arc::new(Self::new(native, uuid::Uuid::new_v4().into(), false))
    }

    pub(crate) fn put(native: &Arc<Native>, node_address: &str, value: &[u8]) -> Result<Arc<Self>> {
        let held = native.stored_bytes.fetch_add(value.len(), Ordering::Relaxed);
        let mut reference = Self::new(native, Id::new(), false);
        reference.stored_bytes = value.len();
        // A put into a full store would never return.
        if held + value.len() > 1 << 20 {
            let nodes = records::nodes(native)?;
            let node = nodes.iter().find(|node| node.address == node_address);
            let capacity = node.and_then(|node| node.resources.get("object_store_memory"));
            if let Some(capacity) = capacity.filter(|&all| (held + value.len()) as f64 > all * 0.8)
            {
                return Err(ErrorKind::StoreFull.because(format!(
                    "cannot put {} bytes beside the {held} that this process holds in Ray's store \
                     of {capacity}. Drop refs, or send tensors by a tensor transport",
                    value.len()
                )));
            }
        }
        (reference.id, reference.is_in_ray) = (native.put(value)?, true);
        Ok(Arc::new(reference))
    }

    /// Gives it an outcome, and wakes those who wait for it.
    pub(crate) fn settle(&self, outcome: Result<Encoded>) {
        let _ = self.settled.set(outcome);
        self.note_ready();
        let _ = self.native.news.send(Some(self.id.clone()));
    }

    /// The bytes that Ray has, or `None` if it has none after `timeout` or once this is settled.
    pub(crate) fn get(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        for slice in slices(timeout).take_while(|_| self.settled.get().is_none()) {
            match self.native.get(&self.id, slice) {
                Err(error) if error.kind() == ErrorKind::TimedOut => (),
                outcome => {
                    self.note_ready();
                    return outcome.map(Some);
                }
            }
        }
        Ok(None)
    }

    /// Also true once the connection is closed, since a get would then fail at once.
    pub(crate) fn is_ready(&self) -> bool {
        self.was_seen_ready() || self.is_ready_in_ray()
    }

    pub(crate) fn is_ready_in_ray(&self) -> bool {
        self.is_in_ray && self.native.ready(vec![&self.id]).map_or(true, |ready| !ready.is_empty())
    }

    /// Like [`Reference::is_ready`], but without asking Ray, so it may lag behind.
    pub(crate) fn was_seen_ready(&self) -> bool {
        self.was_seen_ready.load(Ordering::SeqCst)
    }

    pub(crate) fn note_ready(&self) {
        self.was_seen_ready.store(true, Ordering::SeqCst);
    }
}

/// At least one slice, and as many as fit in `timeout`.
fn slices(timeout: Duration) -> impl Iterator<Item = Duration> {
    let (start, mut is_first) = (Instant::now(), true);
    std::iter::from_fn(move || {
        let left = timeout.saturating_sub(start.elapsed());
        let goes_on = std::mem::take(&mut is_first) || !left.is_zero();
        goes_on.then(|| left.min((start.elapsed() / 2).clamp(SHORTEST_SLICE, LONGEST_SLICE)))
    })
}

impl Drop for Reference {
    fn drop(&mut self) {
        if self.is_in_ray {
            self.native.release(&self.id);
        }
        self.native.stored_bytes.fetch_sub(self.stored_bytes, Ordering::Relaxed);
    }
}
