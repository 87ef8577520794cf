//! Requests for any number of keys, in steps that each fit in the timeout.

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use yr_datasystem_sys::yr_status;

use super::anchor::{self, Anchor};
use super::connection::GETTING;
use super::leases::Deletion;
use super::native::{Ask, Failure, HostClient, MOST_KEYS, Outcome};
use super::options::whole_seconds;
use super::{Buffer, Connection, Keys, Unpublished};
use crate::greeting::greet;
use crate::{ErrorKind, Result};

/// Roughly the most bytes that one request allocates, or brings from another host.
pub(crate) const STEP_BYTES: usize = 512 << 20;
/// Keys in a get's first request, when no size is known yet.
pub(crate) const FIRST_STEP_KEYS: usize = 8;
/// The client makes a smaller buffer in its own memory, without asking the worker for room.
const SHARED_FROM: usize = 512_000;

impl Connection {
    /// Makes room for values of these sizes, none of them 0.
    pub(crate) fn create(&self, keys: &Keys, sizes: &[usize]) -> Result<Vec<Unpublished>> {
        let total = sizes.iter().fold(0u64, |total, &size| total.saturating_add(size as u64));
        // No store is smaller than 1 MiB, so a small put need not look its size up.
        let capacity = (total > 1 << 20).then(|| self.worker().capacity_bytes).flatten();
        if let Some(capacity) = capacity.filter(|&capacity| total > capacity) {
            let error = ErrorKind::StoreFull.because(format!(
                "({} MiB can never fit in the store at {}, which is full at {} MiB)",
                total.div_ceil(1 << 20),
                self.address(),
                capacity >> 20
            ));
            return Err(error.with_shortfall(total, capacity).at_worker(self.address()).advising(
                "the store is too small. Send the tensors in parts, or set a larger size with \
                 `YR_DS_WORKER_ARGS=--shared_memory_size_mb=N`",
            ));
        }
        let mut buffers = Vec::with_capacity(keys.len());
        for count in steps(sizes, STEP_BYTES) {
            let step = buffers.len()..buffers.len() + count;
            buffers.extend(self.create_step(&keys[step.clone()], &sizes[step], keys.len())?);
        }
        Ok(buffers)
    }

    /// Makes room for some of an object's `count` keys.
    fn create_step(
        &self,
        keys: &[String],
        sizes: &[usize],
        count: usize,
    ) -> Result<Vec<Unpublished>> {
        let create = |ttl: Option<u32>| {
            let held = Arc::clone(&self.shared.leases.held);
            let (sizes, detect_full) = (sizes.to_vec(), self.detect_full_store());
            self.request_for("allocating", keys, move |client, keys| {
                let leased = held.first_ttl(client, count)?;
                client.create(keys, &sizes, ttl.unwrap_or(leased)).map_err(detect_full)
            })
        };
        if self.worker().waits_for_frozen_clients {
            return create(None);
        }
        let buffers = create(Some(anchor::TTL_SECONDS))?;
        if !buffers.iter().all(Unpublished::is_in_store) {
            return create(None);
        }
        let deletions = self.shared.leases.deletions.clone();
        let anchor = Arc::new(Anchor::new(self.address(), keys.into(), deletions));
        buffers.iter().for_each(|buffer| drop(buffer.anchor().set(Arc::clone(&anchor))));
        self.request_once("anchoring", Some(&keys[0]), move |client| {
            client.publish(&buffers).map(|()| buffers)
        })
    }

    /// For values whose keys others know already. If their room will be [anchored](anchor), and so
    /// appear before it is filled, this sets `flag`. Delete what it gives once they are published.
    pub(crate) fn flag_as_unfilled(&self, flag: String) -> Result<Keys> {
        if self.worker().waits_for_frozen_clients {
            return Ok(Keys::default());
        }
        self.claim(flag.clone(), Duration::from_secs(anchor::TTL_SECONDS.into()))?;
        Ok([flag].into())
    }

    /// Publishes all that one [`Connection::create`] gave, or leaves nothing behind.
    pub(crate) fn publish(&self, keys: Keys, buffers: Vec<Unpublished>) -> Result<Lease> {
        let sizes: Vec<usize> = buffers.iter().map(Unpublished::len).collect();
        let mut lease = Lease::new(self, keys, sizes.iter().sum());
        let mut buffers = buffers.into_iter();
        // Use the same steps as `create`. The datasystem can't publish buffers together that
        // were allocated by different requests.
        for count in steps(&sizes, STEP_BYTES) {
            let step: Vec<_> = buffers.by_ref().take(count).collect();
            let key = lease.keys.first().cloned();
            if let Some(anchor) = step[0].anchor().get() {
                self.shorten_to_lease(&anchor.take_keys(), lease.keys.len())?;
                continue;
            }
            // Move the lease into the request. If we abandon the request and it succeeds later, its
            // thread drops the lease, which deletes what was published.
            lease = self.request_once("publishing", key.as_deref(), move |client| {
                client.publish(&step).map(|()| lease)
            })?;
        }
        Ok(lease)
    }

    pub(crate) fn renews(&self, key: &str) -> bool {
        self.shared.leases.held.contains(key)
    }

    /// The time to live that these keys must have, to last until they are renewed.
    pub(super) fn first_ttl(&self, keys: &[String]) -> Result<Duration> {
        let (held, count) = (Arc::clone(&self.shared.leases.held), keys.len());
        let ttl = move |client: &Arc<HostClient>| held.first_ttl(client, count);
        let seconds = self.request("leasing", keys.first().map(String::as_str), ttl)?;
        Ok(Duration::from_secs(seconds.into()))
    }

    /// Starts to renew the keys of these objects, which are in the store already.
    pub(crate) fn adopt(&self, objects: Vec<Keys>) -> Result<Vec<Lease>> {
        let keys = objects.concat();
        self.first_ttl(&keys)?;
        self.shorten_to_lease(&keys, keys.len())?;
        Ok(objects.into_iter().map(|keys| Lease::new(self, keys, 0)).collect())
    }

    /// Gives some of `count` keys a time to live that lasts only until they are renewed.
    fn shorten_to_lease(&self, keys: &[String], count: usize) -> Result<()> {
        let held = &self.shared.leases.held;
        for step in keys.chunks(held.keys_per_request()) {
            let (held, ttl) = (Arc::clone(held), held.ttl(count));
            self.request_for("leasing", step, move |client, keys| held.expire(client, keys, ttl))?;
        }
        Ok(())
    }

    /// Gives every value, or fails.
    pub(crate) fn get(&self, keys: &[String]) -> Result<Vec<Buffer>> {
        self.get_in_steps(keys, FIRST_STEP_KEYS)
    }

    /// The same for values that are known to make one of the [`steps`].
    pub(crate) fn get_step(&self, keys: &[String]) -> Result<Vec<Buffer>> {
        self.get_in_steps(keys, MOST_KEYS)
    }

    fn get_in_steps(&self, keys: &[String], first_step: usize) -> Result<Vec<Buffer>> {
        let mut buffers = Vec::with_capacity(keys.len());
        let (mut count, mut largest) = (first_step, 1);
        while buffers.len() < keys.len() {
            let step = &keys[buffers.len()..keys.len().min(buffers.len() + count)];
            let found = self.ask(step, Ask::AT_ONCE)?;
            for (key, buffer) in step.iter().zip(found) {
                let buffer = buffer.ok_or_else(|| self.gone(key))?;
                largest = largest.max(buffer.as_ref().len());
                buffers.push(buffer);
            }
            count = (STEP_BYTES / largest).clamp(1, MOST_KEYS);
        }
        Ok(buffers)
    }

    /// A copy of part of a value. Only that crosses from another host. It is shorter than `range`
    /// if the value ends within it.
    pub(crate) fn get_range(&self, key: &str, range: Range<usize>) -> Result<Buffer> {
        self.ask(&[key.to_owned()], Ask::Part(range))?.remove(0).ok_or_else(|| self.gone(key))
    }

    fn ask(&self, keys: &[String], ask: Ask) -> Result<Vec<Option<Buffer>>> {
        self.request_for(GETTING, keys, move |client, keys| get(client, keys, &ask))
    }

    pub(crate) fn size(&self, key: &str) -> Result<usize> {
        let owned = key.to_owned();
        let size = self.request(GETTING, Some(key), move |client| client.size(&owned))?;
        if size == 0 { Err(self.gone(key)) } else { Ok(size) }
    }

    /// Fails if this host's store can't take in another host's value of `size` bytes.
    pub(crate) fn check_room_for_copy(&self, key: &str, size: usize) -> Result<()> {
        let spare = [format!("ra-{}-room", uuid::Uuid::new_v4().simple())];
        let detect_full = self.detect_full_store();
        self.request(GETTING, Some(key), move |client| {
            client.create(&spare, &[size], 1).map(drop).map_err(detect_full)
        })
    }

    pub(crate) fn exist(&self, keys: &[String]) -> Result<Vec<bool>> {
        self.request_for("looking for", keys, |client, keys| client.exist(keys))
    }

    pub(crate) fn delete(&self, keys: &[String]) -> Result<()> {
        let delete = |step| self.request_for("deleting", step, |client, keys| client.delete(keys));
        keys.chunks(MOST_KEYS).try_for_each(delete)
    }

    /// Deletes the keys on another thread. If that fails, it is tried again for some minutes.
    pub(crate) fn delete_soon(&self, keys: Keys) {
        let _ = self.shared.leases.deletions.send(Deletion::Keys(keys));
    }

    /// Stores `key` for `time`, unless it is there. Of those who try, one gets `true`.
    pub(crate) fn claim(&self, key: String, time: Duration) -> Result<bool> {
        self.claim_as(key, uuid::Uuid::new_v4().to_string(), time)
    }

    /// Stores `value` for `time`, unless `key` is there. It says whether `key` now has `value`.
    pub(crate) fn claim_as(&self, key: String, value: String, time: Duration) -> Result<bool> {
        let (owned, size) = (key.clone(), value.len());
        let claim = move |client: &HostClient| client.claim(&owned, &value, whole_seconds(time));
        match self.write_value("claiming", &key, size, claim) {
            // The key stands until its time is over, though its value was lost with its host.
            Err(error) if error.kind() == ErrorKind::Expired => Ok(false),
            claimed => claimed,
        }
    }

    /// Makes a request that stores `size` bytes and tells the head. One that times out on a healthy
    /// worker has found no room, or has waited for another host.
    pub(super) fn write_value<T: Send + 'static>(
        &self,
        operation: &str,
        key: &str,
        size: usize,
        write: impl Fn(&HostClient) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        let detect_full = self.detect_full_store();
        match self.request(operation, Some(key), move |client| write(client).map_err(detect_full)) {
            Err(error) if error.kind() != ErrorKind::StoreFull => Err(error),
            Err(_) if self.check_room_for_copy(key, size.max(SHARED_FROM)).is_ok() => {
                let facts = format!("({operation} {key} at {}: no answer in time)", self.address());
                Err(self.blame_head(ErrorKind::WorkerUnavailable.because(facts).of_key(Some(key)).advising(
                    "a host that had stored this key is dead, frozen or out of reach. Try again, \
                     since the store gives up on it within a minute",
                )))
            }
            outcome => outcome.map_err(|error| {
                error.advising(
                    "this host's store is full. Release objects or withdraw weights that are done \
                     with, or set a larger size with `YR_DS_WORKER_ARGS=--shared_memory_size_mb=N`",
                )
            }),
        }
    }

    /// A full worker waits for room before it refuses, often for longer than the request's timeout.
    /// So an allocation that timed out on a live worker means that the store is full. The sign of
    /// life comes by a connection of its own, since the client's health check can fail on a live one.
    fn detect_full_store(&self) -> impl Fn(Failure) -> Failure + Copy + use<> {
        let (worker, patience) = (self.address(), self.timeout() / 5);
        move |failure| {
            if !failure.text.contains("RPC_RECV_TIMEOUT") || greet(worker, patience).is_err() {
                return failure;
            }
            let text = "the worker is well, but found no room in time".to_owned();
            Failure { status: yr_status::YR_OUT_OF_MEMORY, text }
        }
    }

    pub(crate) fn gone(&self, key: &str) -> crate::Error {
        ErrorKind::Expired.because(format!(
            "{key} is not in the store at {}: the object was released, its lease or time to live \
             ran out, or its worker died. Keep its owner until every reader has it, and check \
             that both sides' workers are in one cluster",
            self.shared.options.address
        ))
        .of_key(Some(key))
    }
}

/// Splits values of these sizes into requests of at most `most_bytes`, and gives the number of
/// values in each. A larger value gets a request of its own.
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

/// If the datasystem finds any of the keys, it reports success and drops the errors of the others.
/// So ask for those again, to learn whether they are missing or out of reach.
pub(super) fn get(
    client: &Arc<HostClient>,
    keys: &[String],
    ask: &Ask,
) -> Outcome<Vec<Option<Buffer>>> {
    let mut found = client.get(keys, ask)?;
    let lacking = keys.iter().zip(&found).filter(|(_, buffer)| buffer.is_none());
    let lacking: Vec<String> = lacking.map(|(key, _)| key.clone()).collect();
    if (1..keys.len()).contains(&lacking.len()) {
        let gaps = found.iter_mut().filter(|buffer| buffer.is_none());
        gaps.zip(get(client, &lacking, &ask.without_wait())?)
            .for_each(|(gap, buffer)| *gap = buffer);
    }
    Ok(found)
}

/// Keeps keys in the store, and deletes them when dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) connection: Connection,
    /// Empty once they need no deleting.
    keys: Keys,
    /// What it adds to `Stats::objects_owned`, and below to `bytes_owned`.
    objects: u64,
    bytes: u64,
}

impl Lease {
    pub(super) fn new(connection: &Connection, keys: Keys, bytes: usize) -> Self {
        let (counters, bytes) = (connection.counters(), bytes as u64);
        counters.objects_owned.fetch_add(1, Ordering::Relaxed);
        counters.bytes_owned.fetch_add(bytes, Ordering::Relaxed);
        connection.shared.leases.held.add(&keys);
        Self { connection: connection.without_deadline(), keys, objects: 1, bytes }
    }

    /// Stops counting it as an object, for keys that belong to one that is already counted.
    pub(crate) fn into_part(mut self) -> Self {
        let objects = mem::take(&mut self.objects);
        self.connection.counters().objects_owned.fetch_sub(objects, Ordering::Relaxed);
        self
    }

    pub(crate) fn release(mut self) -> Result<()> {
        self.connection.shared.leases.held.remove(&self.keys);
        self.connection.delete(&self.keys)?;
        self.keys = Keys::default();
        Ok(())
    }

    /// Stops renewing the keys, and gives them.
    pub(crate) fn abandon(mut self) -> Keys {
        self.connection.shared.leases.held.remove(&self.keys);
        mem::take(&mut self.keys)
    }

    /// Leaves all the leases' keys in the store for `ttl` from now. If that fails, all are deleted.
    pub(crate) fn detach_all(mut leases: Vec<Self>, ttl: Duration) -> Result<()> {
        for Self { connection, keys, .. } in &leases {
            let held = &connection.shared.leases.held;
            for step in keys.chunks(held.keys_per_request()) {
                let held = Arc::clone(held);
                let set_ttl = move |client: &Arc<HostClient>, keys: &[String]| {
                    held.set_ttl(client, keys, ttl)
                };
                connection.request_for("setting the time to live of", step, set_ttl)?;
            }
        }
        leases.iter_mut().for_each(|lease| lease.keys = Keys::default());
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (leases, counters) = (&self.connection.shared.leases, self.connection.counters());
        counters.objects_owned.fetch_sub(self.objects, Ordering::Relaxed);
        counters.bytes_owned.fetch_sub(self.bytes, Ordering::Relaxed);
        if !self.keys.is_empty() {
            leases.held.remove(&self.keys);
            self.connection.delete_soon(mem::take(&mut self.keys));
            // Others take a value for a sign of life, and its key may soon be used again.
            if self.objects == 0 {
                leases.hurry_deletions();
            }
        }
    }
}
