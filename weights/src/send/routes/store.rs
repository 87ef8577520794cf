//! Each slot as an object in the store, its *bucket*. Workers that give the same order share their
//! buckets while they keep pace, and so can relay them to each other.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ascend_tensor::DType;
use parking_lot::Mutex;
use yr_transport::{Client, Handle, Owner};

use super::{Inlet, LARGE_SLOT, Outlet, Pack, Route, Unpack};
use crate::{Result, if_full, malformed};

/// A store without room for these is reported as full.
pub(in crate::send) const SMALLEST_BUCKET: usize = 256 << 10;
/// For a store whose size can't be seen from here.
const USUAL_STORE: u64 = 1 << 30;
/// As many as the largest servers have devices.
const MOST_RANKS_ON_A_HOST: usize = 16;
const NAME: &str = "slot";
const NEED: &str = "two buckets for each pair of a trainer and a worker";

/// The hash of an order, and the size of its slots.
type Series = (u64, usize);
/// It is locked while it is made.
type Bucket = Arc<Mutex<Weak<Owner>>>;

/// The buckets of one call, by their series and numbers.
#[derive(Debug, Default)]
pub(in crate::send) struct Buckets(Mutex<HashMap<(Series, usize), Bucket>>);

struct Storing<'k> {
    client: Client,
    buckets: &'k Buckets,
    series: Series,
    /// Those that the worker may be reading.
    held: Vec<Option<Arc<Owner>>>,
}

/// So that all the lanes of a host take at most half of its store.
pub(super) fn bucket_bytes(client: &Client, peers: usize) -> usize {
    let capacity = client.worker().capacity_bytes().unwrap_or(USUAL_STORE) as usize;
    let buckets = peers * peers.min(MOST_RANKS_ON_A_HOST) * Route::Store.depth();
    1 << (capacity / 2 / buckets).clamp(SMALLEST_BUCKET, LARGE_SLOT).ilog2()
}

pub(super) fn outlet(client: Client, buckets: &Buckets, series: Series) -> Box<dyn Outlet + '_> {
    Box::new(Storing { client, buckets, series, held: vec![None; Route::Store.depth()] })
}

impl Outlet for Storing<'_> {
    fn fill(&mut self, number: usize, bytes: usize, pack: Pack) -> Result<Option<Handle>> {
        let held = &mut self.held[number % Route::Store.depth()];
        *held = None;
        let bucket = Arc::clone(self.buckets.0.lock().entry((self.series, number)).or_default());
        let mut bucket = bucket.lock();
        let put = || {
            let mut draft = self.client.allocate_apart([(NAME, DType::U8, [bytes])])?;
            pack(&mut draft.tensors_mut()[0])?;
            draft.publish().map(Arc::new)
        };
        let owner = bucket.upgrade().map_or_else(put, Ok).map_err(|error| if_full(error, NEED))?;
        *bucket = Arc::downgrade(&owner);
        Ok(Some(held.insert(owner).handle().clone()))
    }
}

impl Inlet for Client {
    fn take(&mut self, _: usize, _: usize, at: Option<Handle>, unpack: Unpack) -> Result<()> {
        let handle = at.ok_or_else(|| malformed("a bucket has no handle"))?;
        let taken = self.without_pause(|| unpack(&self.open(&handle)?.bytes(NAME)?));
        taken.map_err(|error| if_full(error, NEED))
    }
}
