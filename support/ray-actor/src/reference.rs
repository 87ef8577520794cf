//! One count in Ray's table of references to objects.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::error::{ErrorKind, Result};
use crate::ids::{Id, hex};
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
    /// The value's size if this process put it, and 0 for a call's result.
    pub(crate) stored_bytes: usize,
}

impl Reference {
    /// Takes over the count that a submitted call's result starts with.
    pub(crate) fn to_result(native: &Arc<Native>, id: Id) -> Arc<Self> {
        Arc::new(Self { native: Arc::clone(native), id, stored_bytes: 0 })
    }

    pub(crate) fn put(native: &Arc<Native>, node_address: &str, value: &[u8]) -> Result<Arc<Self>> {
        let held = native.stored_bytes.fetch_add(value.len(), Ordering::Relaxed);
        let mut reference =
            Self { native: Arc::clone(native), id: Id::new(), stored_bytes: value.len() };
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
        reference.id = native.put(value)?;
        Ok(Arc::new(reference))
    }

    /// The object's bytes, or `None` if they are not there after `timeout`.
    pub(crate) fn get(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        for slice in slices(timeout) {
            match self.native.get(&self.id, slice) {
                Err(error) if error.kind() == ErrorKind::TimedOut => (),
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }

    /// Also true once the connection is closed, since a get would then fail at once.
    pub(crate) fn is_ready(&self) -> bool {
        self.native.wait(&[&self.id], 1, Duration::ZERO).map_or(true, |ready| !ready.is_empty())
    }
}

/// At least one slice, and as many as fit in `timeout`.
pub(crate) fn slices(timeout: Duration) -> impl Iterator<Item = Duration> {
    let (start, mut is_first) = (Instant::now(), true);
    std::iter::from_fn(move || {
        let left = timeout.saturating_sub(start.elapsed());
        let goes_on = std::mem::take(&mut is_first) || !left.is_zero();
        goes_on.then(|| left.min((start.elapsed() / 2).clamp(SHORTEST_SLICE, LONGEST_SLICE)))
    })
}

impl Drop for Reference {
    fn drop(&mut self) {
        if !self.id.is_empty() {
            self.native.release(&self.id);
        }
        self.native.stored_bytes.fetch_sub(self.stored_bytes, Ordering::Relaxed);
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(&self.id))
    }
}
