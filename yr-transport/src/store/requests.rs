//! Requests for any number of keys, in steps that each fit in the timeout.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use yr_datasystem_sys::yr_status;

use super::native::{Failure, MOST_KEYS, Outcome, Session};
use super::options::whole_seconds;
use super::{Buffer, Keys, Store, Unpublished};
use crate::{ErrorKind, Result};

/// About what one request allocates, or brings from another host.
pub(crate) const STEP_BYTES: usize = 512 << 20;
/// Keys in a get's first request, when no size is known yet.
pub(crate) const FIRST_STEP_KEYS: usize = 8;

impl Store {
    pub(crate) fn health_check(&self) -> Result<()> {
        self.request("checking the worker", None, |session| session.health_check())
    }

    /// Makes room for values of these sizes, none of them 0.
    pub(crate) fn create(&self, keys: &Keys, sizes: &[usize]) -> Result<Vec<Unpublished>> {
        let ttl = whole_seconds(self.connection.options.lease);
        let mut buffers = Vec::with_capacity(keys.len());
        for count in steps(sizes, STEP_BYTES) {
            let step = buffers.len()..buffers.len() + count;
            let sizes: Vec<u64> = sizes[step.clone()].iter().map(|&size| size as u64).collect();
            let all = Arc::clone(keys);
            buffers.extend(self.request("allocating", keys.get(step.start), move |session| {
                let created = session.create(&all[step.clone()], &sizes, ttl);
                created.map_err(|failure| blame_room(session, failure))
            })?);
        }
        Ok(buffers)
    }

    /// Publishes all that one [`Store::create`] gave, or leaves nothing behind.
    pub(crate) fn publish(&self, keys: Keys, buffers: Vec<Unpublished>) -> Result<Lease> {
        let sizes: Vec<usize> = buffers.iter().map(Unpublished::len).collect();
        let mut lease = Lease::new(self, keys, sizes.iter().sum());
        let mut buffers = buffers.into_iter();
        // The same steps as in `create`: the datasystem can't publish a mix of two.
        for count in steps(&sizes, STEP_BYTES) {
            let (step, key) = (buffers.by_ref().take(count).collect(), lease.keys.first().cloned());
            // The request holds the lease, so that one we abandon deletes what it published late.
            lease = self.request_once("publishing", key.as_ref(), move |session| {
                session.publish(step).map(|()| lease)
            })?;
        }
        Ok(lease)
    }

    /// Gives every value, or fails.
    pub(crate) fn get(&self, keys: &[String]) -> Result<Vec<Buffer>> {
        let mut buffers: Vec<Buffer> = Vec::new();
        let (mut rest, mut count, mut largest) = (keys, FIRST_STEP_KEYS, 1);
        while let Some(step) =
            rest.split_off(..count.min(rest.len())).filter(|step| !step.is_empty())
        {
            let owned = step.to_vec();
            let found =
                self.request("getting", step.first(), move |session| get(session, &owned))?;
            for (key, buffer) in step.iter().zip(found) {
                let buffer = buffer.ok_or_else(|| self.gone(key))?;
                largest = largest.max(buffer.as_ref().len());
                buffers.push(buffer);
            }
            count = (STEP_BYTES / largest).clamp(1, MOST_KEYS);
        }
        Ok(buffers)
    }

    pub(crate) fn exist(&self, keys: &[String]) -> Result<Vec<bool>> {
        let owned = keys.to_vec();
        self.request("looking for", keys.first(), move |session| session.exist(&owned))
    }

    pub(crate) fn delete(&self, keys: &Keys) -> Result<()> {
        for step in keys.chunks(MOST_KEYS) {
            let owned = step.to_vec();
            self.request("deleting", step.first(), move |session| session.delete(&owned))?;
        }
        Ok(())
    }

    /// Stores `key` for `time`, unless it is there. Of those who try, one gets `true`.
    pub(crate) fn claim(&self, key: String, time: Duration) -> Result<bool> {
        let (owned, mine) = (key.clone(), uuid::Uuid::new_v4().to_string());
        self.request("claiming", Some(&key), move |session| {
            session.claim(&owned, &mine, whole_seconds(time))
        })
    }

    pub(crate) fn gone(&self, key: &str) -> crate::Error {
        ErrorKind::Expired.because(format!(
            "{key} is not in the store at {}: the object was released, its lease or time to live \
             ran out, or its worker died. Keep its owner until every reader has it, and check \
             that both sides' workers are in one cluster",
            self.connection.options.address
        ))
    }
}

/// The number of values in each request.
pub(crate) fn steps(mut sizes: &[usize], most_bytes: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let mut bytes = 0usize;
        let fit = sizes.iter().take(MOST_KEYS).take_while(|&&size| {
            bytes = bytes.saturating_add(size);
            bytes <= most_bytes
        });
        sizes.split_off(..fit.count().max(1)).map(<[usize]>::len)
    })
}

/// A full worker waits for room for so long that its refusal often comes too late.
fn blame_room(session: &Session, failure: Failure) -> Failure {
    if failure.text.contains("RPC_RECV_TIMEOUT") && session.health_check().is_ok() {
        let text = "the worker is well, but found no room in time".to_owned();
        return Failure { status: yr_status::YR_OUT_OF_MEMORY, text };
    }
    failure
}

/// A get that finds one key hides why it has none for the others, so ask for those again.
fn get(session: &Arc<Session>, keys: &[String]) -> Outcome<Vec<Option<Buffer>>> {
    let mut found = session.get(keys, 0)?;
    let lacking = keys.iter().zip(&found).filter(|(_, buffer)| buffer.is_none());
    let lacking: Vec<String> = lacking.map(|(key, _)| key.clone()).collect();
    if (1..keys.len()).contains(&lacking.len()) {
        let gaps = found.iter_mut().filter(|buffer| buffer.is_none());
        gaps.zip(get(session, &lacking)?).for_each(|(gap, buffer)| *gap = buffer);
    }
    Ok(found)
}

/// Keeps keys in the store, and deletes them when dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    store: Store,
    /// Empty once they need no deleting.
    keys: Keys,
    /// What it adds to the statistics.
    objects: u64,
    bytes: u64,
}

impl Lease {
    fn new(store: &Store, keys: Keys, bytes: usize) -> Self {
        let (counters, bytes) = (store.counters(), bytes as u64);
        counters.objects_owned.fetch_add(1, Ordering::Relaxed);
        counters.bytes_owned.fetch_add(bytes, Ordering::Relaxed);
        store.connection.leases.held.add(&keys);
        Self { store: store.without_deadline(), keys, objects: 1, bytes }
    }

    /// Stops counting as an object of its own.
    pub(crate) fn into_part(mut self) -> Self {
        let objects = mem::take(&mut self.objects);
        self.store.counters().objects_owned.fetch_sub(objects, Ordering::Relaxed);
        self
    }

    pub(crate) fn release(mut self) -> Result<()> {
        self.store.connection.leases.held.remove(&self.keys);
        self.store.delete(&self.keys)?;
        self.keys = Keys::default();
        Ok(())
    }

    /// Leaves the keys of all in the store for `ttl` from now, or deletes them all.
    pub(crate) fn detach_all(mut leases: Vec<Self>, ttl: Duration) -> Result<()> {
        for Self { store, keys, .. } in &leases {
            let (held, owned) = (Arc::clone(&store.connection.leases.held), Arc::clone(keys));
            let set_ttl = move |session: &Arc<Session>| held.set_ttl(session, &owned, ttl);
            store.request("setting the time to live of", keys.first(), set_ttl)?;
        }
        leases.iter_mut().for_each(|lease| lease.keys = Keys::default());
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (leases, counters) = (&self.store.connection.leases, self.store.counters());
        counters.objects_owned.fetch_sub(self.objects, Ordering::Relaxed);
        counters.bytes_owned.fetch_sub(self.bytes, Ordering::Relaxed);
        if !self.keys.is_empty() {
            leases.held.remove(&self.keys);
            leases.delete_soon(mem::take(&mut self.keys));
        }
    }
}
