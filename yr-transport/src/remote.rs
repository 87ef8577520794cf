//! Brings an object's segments from another host, however slow the link is.
//!
//! A request that ends at its timeout is costly: the datasystem has asked for its bytes about four
//! times by then, and they all still cross the link. So we measure each link, and take a segment that
//! might not fit in the timeout in ranges. A timeout looks the same with a link that has just become
//! slow as with a dead host, so we then ask the sender's worker for a sign of life.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ascend_tensor::cpu::try_in_parallel;
use ascend_tensor::{DType, Tensor};
use uuid::Uuid;

use crate::format::malformed;
use crate::format::packed::SEGMENT_BYTES;
use crate::greeting::greet;
use crate::handle::Packed;
use crate::relay::Relay;
use crate::store::{Buffer, Connection, STEP_BYTES};
use crate::{Error, ErrorKind, Result};

/// One request's round trips and page faults pass while the other's bytes cross the link.
const AT_ONCE: usize = 2;
/// From this size, a get of a segment looks for other readers.
pub(crate) const RELAYED_FROM: usize = 4 << 20;
/// The same for a segment that is known to have them.
const SHARED_FROM: usize = 256 << 10;
/// Up to this size, the segment itself measures a link, and no sample is wasted on that.
const MEASURES_ITSELF: usize = 16 << 20;
const SMALLEST_RANGE: usize = 1 << 20;
/// What a link is first measured with. It is more than a traffic shaper lets through at once.
const SAMPLE: usize = 4 << 20;
const MEASURE_LASTS: Duration = Duration::from_secs(60);
/// The bytes of requests that have timed out come ahead of the next range's.
const MOST_SILENT_RANGES: u32 = 32;

/// The worker on another host that holds an object.
#[derive(Debug)]
pub(crate) struct Source<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) packed: &'a Packed,
    address: SocketAddr,
}

impl<'a> Source<'a> {
    /// `None` if the object is in this host's store, or its handle does not say where it is.
    pub(crate) fn of(connection: &'a Connection, packed: &'a Packed) -> Option<Self> {
        let address = packed.worker?;
        (address != connection.address()).then_some(Self { connection, packed, address })
    }

    /// Gives each segment after its index, in no order. `sizes` has those of all segments.
    pub(crate) fn segments(
        &self,
        sizes: &[usize],
        mut indices: Vec<usize>,
    ) -> Result<Vec<(usize, Tensor)>> {
        // Where workers replicate, hosts that ask in different orders can serve each other. Where
        // they don't, this host's readers share only the transfers that they ask for together.
        if !self.connection.worker().keeps_no_replicas {
            indices.sort_by_cached_key(|_| Uuid::new_v4());
        }
        // Each request has one timeout, in which it shares the link with the others.
        let largest = indices.iter().map(|&index| sizes[index]).max().unwrap_or(0);
        let threads = (STEP_BYTES / largest.max(1)).clamp(1, AT_ONCE);
        let span = tracing::Span::current();
        try_in_parallel(threads, indices, |index| {
            Ok((index, span.in_scope(|| self.segment(index, Some(sizes[index])))?))
        })
    }

    pub(crate) fn segment(&self, index: usize, size: Option<usize>) -> Result<Tensor> {
        let large = size.or(self.packed.bytes).filter(|&bytes| bytes >= RELAYED_FROM);
        let relay = large.and_then(|bytes| self.relay(bytes));
        self.by_way_of(relay.filter(|relay| relay.has_company(self.packed)), index, size)
    }

    /// For a segment that other readers are likely to want.
    pub(crate) fn shared_segment(&self, index: usize, size: usize) -> Result<Tensor> {
        self.by_way_of(self.relay(size).filter(|_| size >= SHARED_FROM), index, Some(size))
    }

    /// A relay's segment comes in one request, which a slow link has no time for.
    fn relay(&self, bytes: usize) -> Option<Relay<'a>> {
        let is_quick = self.affordable().is_none_or(|most| bytes <= most);
        Relay::for_segment(self.connection, bytes).filter(|_| is_quick)
    }

    fn by_way_of(&self, relay: Option<Relay>, index: usize, size: Option<usize>) -> Result<Tensor> {
        match relay {
            Some(relay) => relay.get(&self.packed.key(index), || self.direct(index, size)),
            None => self.direct(index, size),
        }
    }

    fn direct(&self, index: usize, size: Option<usize>) -> Result<Tensor> {
        let (key, began) = (self.packed.key(index), Instant::now());
        let size_of = || size.map_or_else(|| self.connection.size(&key), Ok);
        let error = match self.in_one_request(&key, size) {
            Ok(Some(segment)) => return Ok(Tensor::from_owner(segment)),
            Ok(None) => return self.in_ranges(index, size_of()?),
            Err(error) => self.unless_slow(error, began)?,
        };
        // With no head, or no room here, the request was silent for another reason.
        let size = size_of()?;
        if size <= SMALLEST_RANGE {
            return Err(error);
        }
        self.connection.check_room_for_copy(&key, size)?;
        self.in_ranges(index, size)
    }

    /// `None` if the link is too slow for that.
    fn in_one_request(&self, key: &str, size: Option<usize>) -> Result<Option<Buffer>> {
        let most = size.unwrap_or(SEGMENT_BYTES);
        if most > MEASURES_ITSELF && self.affordable().is_none() {
            let sample = self.measure(|| self.connection.get_range(key, 0..SAMPLE))?;
            if sample.as_ref().len() < SAMPLE {
                return Ok(Some(sample));
            }
        }
        if most > self.affordable().unwrap_or(0).max(SAMPLE) {
            return Ok(None);
        }
        self.measure(|| Ok(self.connection.get(&[key.to_owned()])?.remove(0))).map(Some)
    }

    fn in_ranges(&self, index: usize, size: usize) -> Result<Tensor> {
        let mut segment = Tensor::zeros(DType::U8, &[size])?;
        self.fill(index, size, 0, segment.as_bytes_mut()?)?;
        Ok(segment.into_read_only())
    }

    /// Overwrites `bytes` with those from `start` on, of a segment of this size.
    pub(crate) fn fill(
        &self,
        index: usize,
        size: usize,
        start: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let (key, mut done, mut silent) = (self.packed.key(index), 0, 0);
        while done < bytes.len() {
            // Half, since other transfers may begin meanwhile.
            let length = self.affordable().filter(|_| silent == 0).map_or(0, |bytes| bytes / 2);
            let end = bytes.len().min(done + length.max(SMALLEST_RANGE));
            let began = Instant::now();
            match self.measure(|| self.connection.get_range(&key, start + done..start + end)) {
                Ok(got) if got.as_ref().len() != end - done => {
                    return Err(malformed("a segment is not of its stated size"));
                }
                Ok(got) => {
                    bytes[done..end].copy_from_slice(got.as_ref());
                    (done, silent) = (end, 0);
                }
                Err(error) => {
                    let error = self.unless_slow(error, began)?;
                    silent += 1;
                    match silent {
                        // Even for a range, the worker takes room for the whole segment.
                        1 => self.connection.check_room_for_copy(&key, size)?,
                        MOST_SILENT_RANGES => return Err(error),
                        _ => (),
                    }
                }
            }
        }
        Ok(())
    }

    /// The bytes that cross in a quarter of the timeout, if the link has been measured lately.
    fn affordable(&self) -> Option<usize> {
        let (rate, taken) = *self.connection.shared.links.lock().get(&self.address)?;
        let bytes = rate * self.connection.timeout().as_secs_f64() / 4.0;
        (taken.elapsed() < MEASURE_LASTS).then_some(bytes as usize)
    }

    fn measure(&self, transfer: impl FnOnce() -> Result<Buffer>) -> Result<Buffer> {
        let began = Instant::now();
        let buffer = transfer()?;
        let (bytes, seconds) = (buffer.as_ref().len(), began.elapsed().as_secs_f64());
        // The time of a small transfer is mostly round trips.
        if bytes >= SMALLEST_RANGE {
            let measured = (bytes as f64 / seconds, Instant::now());
            self.connection.shared.links.lock().insert(self.address, measured);
        }
        Ok(buffer)
    }

    /// Gives `error` back as `Ok` if the request that `began` then may only have been slow. Otherwise
    /// it fails with the true cause.
    fn unless_slow(&self, error: Error, began: Instant) -> Result<Error> {
        let kind = error.kind();
        let patience = self.connection.timeout() / 5;
        let has_timed_out = began.elapsed() > self.connection.timeout() / 2;
        if ![ErrorKind::Expired, ErrorKind::WorkerUnavailable].contains(&kind)
            || greet(self.connection.address(), patience).is_err()
        {
            return Err(error);
        }
        if let Err(cause) = greet(self.address, patience) {
            return Err(self.unavailable(&format!(
                "is dead, frozen or out of reach: {cause}. Check that host. If its worker has \
                 died, put or publish again"
            )));
        }
        if error.holder_has_left() && self.has_object() != Some(false) {
            let head = self.connection.head().map(|head| format!(" at {head}")).unwrap_or_default();
            return Err(self.unavailable(&format!(
                "has lost touch with the store's head{head}, and has not yet rejoined. Try again \
                 in some seconds"
            )));
        }
        // Without our mends, a worker that can't reach a key's index reports the key as missing.
        let is_in_doubt =
            kind == ErrorKind::Expired && !self.connection.worker().waits_for_frozen_clients;
        if is_in_doubt && self.has_object() == Some(true) {
            return Err(self.unavailable(
                "still has it, but the host with its index is out of reach or was restarted. Try \
                 again when that is back, or put or publish again",
            ));
        }
        if has_timed_out { Ok(error) } else { Err(error) }
    }

    fn unavailable(&self, state: &str) -> Error {
        let (address, key) = (self.address, self.packed.key('*'));
        let message = format!("the datasystem worker at {address}, which holds {key}, {state}");
        ErrorKind::WorkerUnavailable.because(message).at_worker(address).of_key(Some(&key))
    }

    /// Asks the worker itself, which says no only if it is in the cluster and lacks the object.
    fn has_object(&self) -> Option<bool> {
        let holder = self.connection.to_other(self.address, self.connection.timeout() / 2);
        let exists = holder.and_then(|holder| holder.exist(&[self.packed.key(0)]));
        exists.ok()?.pop()
    }
}
