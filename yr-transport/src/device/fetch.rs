//! The reader's side of the direct route by HCCL. The [parent module](super) explains the protocol.

use std::thread;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Device, Tensor};
use cann::HcclUse;

use super::client::DeviceClient;
use super::stream::{CopyStream, Span};
use crate::format::packed::{Entry, Table};
use crate::handle::{Npu, Packed};
use crate::read::Opened;
use crate::store::{Connection, STEP_BYTES, steps};
use crate::{Client, ErrorKind, Result};

pub(super) const POLL: Duration = Duration::from_millis(5);
/// The most that one fetch brings, unless one tensor is larger. A get needs this much device memory
/// beyond its targets.
const FETCH_BYTES: usize = 320 << 20;

impl Client {
    /// Whether `device` may fetch from the sender's.
    pub(crate) fn can_fetch(&self, packed: &Packed, device: Device) -> bool {
        // HCCL can't link a device to itself.
        let is_elsewhere =
            |npu: &Npu| !npu.is_beside(&self.connection) || npu.id != device.physical_id().0;
        packed.npu.as_ref().is_some_and(|npu| !npu.ipc_only && is_elsewhere(npu))
            && self.device_clients.can_serve(device)
    }

    /// Fills each target with its entry's tensor. Returns `false`, with perhaps some of them
    /// filled, if the caller should get the object through the host instead.
    pub(crate) fn fetch(
        &self,
        opened: &Opened,
        device: Device,
        targets: &mut [&mut Tensor],
    ) -> Result<bool> {
        let Opened { packed, table, .. } = opened;
        if !self.can_fetch(packed, device) {
            return Ok(false);
        }
        let targets = targets.iter_mut().map(|target| &mut **target);
        let mut targets: Vec<_> = opened.entries().zip(targets).collect();
        targets.retain(|(entry, _)| entry.length > 0);
        targets.sort_by_key(|(entry, _)| entry.segment);
        let mut by_segment: Vec<_> =
            targets.chunk_by_mut(|a, b| a.0.segment == b.0.segment).collect();
        let sizes: Vec<usize> =
            by_segment.iter().map(|in_segment| table.segments[in_segment[0].0.segment]).collect();

        for count in steps(&sizes, FETCH_BYTES) {
            let step: Vec<_> = by_segment.drain(..count).collect();
            let segments: Vec<usize> =
                step.iter().map(|in_segment| in_segment[0].0.segment).collect();
            let Some(buffers) = self.fetch_segments(packed, table, device, &segments)? else {
                return Ok(false);
            };
            let stream = CopyStream::new(device, self.connection.deadline)?;
            for (buffer, in_segment) in buffers.iter().zip(step) {
                let spans = in_segment.iter_mut().map(|(Entry { offset, length, .. }, target)| {
                    (&mut **target, Span { in_tensor: 0, in_buffer: *offset, length: *length })
                });
                stream.scatter(buffer, spans)?;
            }
            stream.finish()?;
        }
        Ok(true)
    }

    /// The reader's steps. Gives a device buffer for each segment, or `None` if it gave up.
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
        let slot = self.device_clients.fetching.slot(device);
        let Some(mut slot) = slot.try_lock_until(self.connection.give_up_at(1)) else {
            return Ok(None);
        };
        let device_client = DeviceClient::reuse(&mut slot, &self.connection, device)?;
        let Some(lock_expires) = self.take_read_lock(packed, device)? else { return Ok(None) };
        let read_lock = [packed.read_lock_key()];
        let Some(in_use) = HcclUse::begin(device.index().0) else {
            return self.connection.delete(&read_lock).map(|()| None);
        };

        let (keys, timeout) =
            (packed.device_keys(segments.iter().copied()), self.connection.timeout());
        let fetched =
            self.connection.request_once("fetching", Some(&packed.key('*')), move |host| {
                let buffers = device_client.fetch(&keys, buffers, timeout)?;
                drop(in_use);
                // A lock that has expired may be someone else's by now, so leave it.
                if Instant::now() < lock_expires {
                    host.delete(&read_lock)?;
                }
                Ok(Some(buffers))
            });
        fetched.or_else(|error| {
            // Stop using this device client, which would go on with the link that failed.
            *slot = None;
            self.device_clients.note_failure(device, &error);
            if error.kind() == ErrorKind::TimedOut { Err(error) } else { Ok(None) }
        })
    }

    /// Gives the time at which the lock expires. `None` means that the object is staged, that this
    /// device has got a communicator, or that others held the lock for a whole timeout.
    fn take_read_lock(&self, packed: &Packed, device: Device) -> Result<Option<Instant>> {
        let (give_up, length) = (self.connection.give_up_at(1), self.connection.timeout() * 2);
        while !is_staged(&self.connection, packed)?
            && !super::has_communicator(device)
            && Instant::now() < give_up
        {
            let ends = Instant::now() + length;
            if self.connection.claim(packed.read_lock_key(), length)? {
                return Ok(Some(ends));
            }
            thread::sleep(POLL);
        }
        Ok(None)
    }
}

/// Whether all the payloads are in the store. It fails if the table is not, since the object is
/// then gone.
pub(super) fn is_staged(connection: &Connection, packed: &Packed) -> Result<bool> {
    // Look for every segment: those that are published together appear in any order.
    let keys = packed.keys();
    match connection.exist(&keys)?.split_first() {
        Some((true, payloads)) if payloads.contains(&false) => Ok(false),
        // Only now, since the flag is set before any of them appears.
        Some((true, _)) => Ok(connection.exist(&[packed.filling_key()])? == [false]),
        _ => Err(connection.gone(&keys[0])),
    }
}

/// Asks the sender to put the segments in the store, and waits until it has.
pub(crate) fn request_staging(
    connection: &Connection,
    packed: &Packed,
    table: &Table,
) -> Result<()> {
    let steps = 1 + table.segments.iter().sum::<usize>() / STEP_BYTES;
    let (give_up, mut asked_until) = (connection.give_up_at(steps), Instant::now());
    while !is_staged(connection, packed)? {
        if Instant::now() >= give_up {
            return Err(ErrorKind::TimedOut.because(format!(
                "{} is on its sender's NPU, and the sender did not stage it in time. Check that \
                 the sender runs and that its store has room, or put with `through_host`",
                packed.key('*')
            )));
        }
        if Instant::now() >= asked_until {
            connection.claim(packed.request_key(), connection.timeout())?;
            asked_until = Instant::now() + connection.timeout() / 8;
        }
        thread::sleep(POLL);
    }
    Ok(())
}
