//! Each slot as an object in the store, its *bucket*. Workers that give the same order share their
//! buckets while they keep pace, and so can relay them to each other.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use ascend_tensor::DType;
use parking_lot::Mutex;
use yr_transport::{Client, Handle, Owner};

use super::{Inlet, LARGE_SLOT, Outlet, Pack, Route, Sides, Unpack};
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

/// The buckets of one call.
#[derive(Debug, Default)]
pub(in crate::send) struct Buckets(Mutex<HashMap<Series, Weak<Mutex<Shared>>>>);

/// What the lanes that take one series have between them.
#[derive(Debug, Default)]
struct Shared {
    by_number: HashMap<usize, Bucket>,
    /// The last that were made, one for each other lane, so that a worker may lag a little.
    latest: VecDeque<Arc<Owner>>,
}

struct Storing {
    client: Client,
    shared: Arc<Mutex<Shared>>,
    /// Those that the worker may be reading.
    held: Vec<Option<Arc<Owner>>>,
}

/// So that all the lanes of a host take at most half of its store.
pub(super) fn bucket_bytes(client: &Client, Sides { own, other }: Sides) -> usize {
    let capacity = client.worker().capacity_bytes().unwrap_or(USUAL_STORE) as usize;
    let buckets = other * own.min(MOST_RANKS_ON_A_HOST) * Route::Store.depth();
    1 << (capacity / 2 / buckets.max(1)).clamp(SMALLEST_BUCKET, LARGE_SLOT).ilog2()
}

pub(super) fn outlet(client: Client, buckets: &Buckets, series: Series) -> Box<dyn Outlet> {
    let mut all = buckets.0.lock();
    let shared = all.get(&series).and_then(Weak::upgrade).unwrap_or_default();
    all.insert(series, Arc::downgrade(&shared));
    Box::new(Storing { client, shared, held: vec![None; Route::Store.depth()] })
}

impl Outlet for Storing {
    fn fill(&mut self, number: usize, bytes: usize, pack: Pack) -> Result<Option<Handle>> {
        let held = &mut self.held[number % Route::Store.depth()];
        *held = None;
        let bucket = Arc::clone(self.shared.lock().by_number.entry(number).or_default());
        let mut bucket = bucket.lock();
        let put = || {
            let mut draft = self.client.allocate_apart([(NAME, DType::U8, [bytes])])?;
            pack(&mut draft.tensors_mut()[0])?;
            let (owner, mut shared) = (Arc::new(draft.publish()?), self.shared.lock());
            shared.latest.push_front(Arc::clone(&owner));
            shared.latest.truncate(Arc::strong_count(&self.shared) - 1);
            Ok(owner)
        };
        let owner = bucket.upgrade().map_or_else(put, Ok).map_err(|error| {
            self.shared.lock().latest.clear();
            if_full(error, NEED)
        })?;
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
