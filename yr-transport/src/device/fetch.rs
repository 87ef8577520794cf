//! The reader's side of the direct route.
//!
//! The datasystem doesn't tell a sender when it has finished sending. So readers and the sender's
//! withdrawal take turns, by a key that only one of them can hold. A turn can run out while a send
//! is pending, so a reader also leaves a mark, which only a finished fetch clears.

use std::thread;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Device, Tensor};
use uuid::Uuid;

use super::queue::{Queue, Span};
use super::session::Session;
use crate::format::packed::{Entry, Table};
use crate::handle::{Npu, Packed};
use crate::store::{STEP_BYTES, Store, steps};
use crate::{Client, ErrorKind, Result};

const POLL: Duration = Duration::from_millis(5);
/// The datasystem refuses more.
const LONGEST_WAIT: Duration = Duration::from_secs(1800);
/// Far beyond HCCL's own timeouts, and yet the mark of a killed reader goes in the end.
const MARK_SECONDS: u32 = 7 * 24 * 3600;
/// The device memory that a get needs beyond its targets, unless one tensor is larger.
const TURN_BYTES: usize = 320 << 20;

impl Client {
    /// Whether `device` may fetch from the sender's.
    pub(crate) fn can_fetch(&self, packed: &Packed, device: Device) -> bool {
        // HCCL can't link a device to itself.
        packed.npu.as_ref().is_some_and(|npu| *npu != Npu::of(&self.store, device))
            && self.sessions.can_serve(device)
    }

    /// Fills each target with its entry's tensor. Returns `false`, with perhaps some of them
    /// filled, if the caller should get the object through the host instead.
    pub(crate) fn fetch(
        &self,
        packed: &Packed,
        table: &Table,
        device: Device,
        mut targets: Vec<(&Entry, &mut Tensor)>,
    ) -> Result<bool> {
        targets.retain(|(entry, _)| entry.length > 0);
        targets.sort_by_key(|(entry, _)| entry.segment);
        let mut groups: Vec<_> = targets.chunk_by_mut(|a, b| a.0.segment == b.0.segment).collect();
        let sizes: Vec<usize> =
            groups.iter().map(|group| table.segments[group[0].0.segment]).collect();

        for count in steps(&sizes, TURN_BYTES) {
            let step: Vec<_> = groups.drain(..count).collect();
            let segments: Vec<usize> = step.iter().map(|group| group[0].0.segment).collect();
            let Some(buffers) = self.fetch_segments(packed, table, device, &segments)? else {
                return Ok(false);
            };
            let queue = Queue::new(device, self.store.deadline)?;
            for (buffer, group) in buffers.iter().zip(step) {
                queue.scatter(
                    buffer,
                    group.iter_mut().map(|(entry, target)| {
                        (
                            &mut **target,
                            Span { in_tensor: 0, in_buffer: entry.offset, length: entry.length },
                        )
                    }),
                )?;
            }
            queue.finish()?;
        }
        Ok(true)
    }

    fn fetch_segments(
        &self,
        packed: &Packed,
        table: &Table,
        device: Device,
        segments: &[usize],
    ) -> Result<Option<Vec<Tensor>>> {
        let buffers =
            segments.iter().map(|&index| device.empty(DType::U8, &[table.segments[index]]));
        let Ok(buffers) = buffers.collect::<Result<Vec<_>, _>>() else { return Ok(None) };
        let slot = self.sessions.fetching.slot(device);
        let Some(mut slot) = slot.try_lock_until(self.store.give_up_at(1)) else { return Ok(None) };
        let session = Session::reuse(&mut slot, &self.store, device)?;
        let Some(turn_ends) = self.take_turn(packed, device)? else { return Ok(None) };

        let (keys, turn) = (packed.device_keys(segments.iter().copied()), [packed.turn_key()]);
        let (mark, mine) = (packed.sending_key(), Uuid::new_v4().to_string());
        let wait_ms = self.store.timeout().min(LONGEST_WAIT).as_millis() as i32;
        let fetched = self.store.request_once("fetching", Some(&packed.key('*')), move |host| {
            if !host.claim(&mark, &mine, MARK_SECONDS)? {
                // An earlier fetch never finished, and its mark must stay.
                return host.delete(&turn).map(|()| None);
            }
            let buffers = session.fetch(&keys, buffers, wait_ms)?;
            host.delete(&[mark])?;
            // Past the turn, only the mark kept the snapshot, and a worker's death loses that.
            let is_in_time = Instant::now() < turn_ends;
            if is_in_time {
                host.delete(&turn)?;
            }
            Ok(is_in_time.then_some(buffers))
        });
        fetched.or_else(|error| {
            // Its link may be out of step with the sender's now.
            *slot = None;
            self.sessions.note_failure(&error);
            if error.kind() == ErrorKind::TimedOut { Err(error) } else { Ok(None) }
        })
    }

    /// Gives the turn's end, or `None` if the object is staged or others keep it busy.
    fn take_turn(&self, packed: &Packed, device: Device) -> Result<Option<Instant>> {
        let (give_up, length) = (self.store.give_up_at(1), self.store.timeout() * 2);
        while !is_staged(&self.store, packed)?
            && !super::has_communicator(device)
            && Instant::now() < give_up
        {
            let ends = Instant::now() + length;
            if self.store.claim(packed.turn_key(), length)? {
                return Ok(Some(ends));
            }
            thread::sleep(POLL);
        }
        Ok(None)
    }
}

/// Fails if the object is gone.
fn is_staged(store: &Store, packed: &Packed) -> Result<bool> {
    // The segments of one request appear in any order.
    let keys = packed.keys();
    match store.exist(&keys)?.split_first() {
        Some((true, payloads)) => Ok(!payloads.contains(&false)),
        _ => Err(store.gone(&keys[0])),
    }
}

/// Asks the sender to put the segments in the host store, and waits until it has.
pub(crate) fn request_staging(store: &Store, packed: &Packed, table: &Table) -> Result<()> {
    let steps = 1 + table.segments.iter().sum::<usize>() / STEP_BYTES;
    let (give_up, mut asked_until) = (store.give_up_at(steps), Instant::now());
    while !is_staged(store, packed)? {
        if Instant::now() >= give_up {
            return Err(ErrorKind::TimedOut.because(format!(
                "{} is on its sender's NPU, and the sender did not stage it in time. Check that \
                 the sender runs and that its store has room, or put with `through_host`",
                packed.key('*')
            )));
        }
        if Instant::now() >= asked_until {
            store.claim(packed.request_key(), store.timeout())?;
            asked_until = Instant::now() + store.timeout() / 8;
        }
        thread::sleep(POLL);
    }
    Ok(())
}
