//! The direct route within one host, by device IPC. It makes no HCCL call, so it works beside a
//! communicator, and between two processes on one device.
//!
//! The sender exports its snapshot, and the handle carries the key. A reader imports it and copies
//! straight into its own tensors. That copy would fault if the sender closed the export meanwhile,
//! so each reader first takes a *lane*: a key in the store, one for each reading device.
//!
//! A reader:
//! 1. Waits until its tensors are idle, so that it will need its lane only briefly.
//! 2. Takes its lane, which expires in twice the time that it gives its copy.
//! 3. Gives up if the object is staged or gone.
//! 4. Imports, copies and closes. It gives up if that fails, and leaves its lane to expire.
//! 5. Imports once more. If it cannot, the export may have ended during the copy, so it marks its
//!    tensors as undefined and gives up.
//!
//! The sender closes the export once it has seen that the object is staged or gone, and after that
//! that no lane is taken. So either it sees a reader's lane, or that reader gives up at step 3.
//! Only a sender's death, a lost lane or a reader that is frozen past its lane's end can break
//! this, and step 5 then keeps wrong bytes from the caller.

use std::ffi::{CStr, CString};
use std::sync::LazyLock;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ascend_tensor::ipc::{self, Export};
use ascend_tensor::{Device, PhysicalId, Tensor};

use super::fetch::{POLL, is_staged};
use super::stream::{CopyStream, Span};
use crate::handle::Packed;
use crate::read::Opened;
use crate::store::Connection;
use crate::{Client, Error, ErrorKind, Result};

/// As many as the largest servers have devices. Readers that share a lane take turns.
const LANES: u32 = 16;
/// A copy gets another timeout for each of these.
const BYTES_PER_TIMEOUT: usize = 4 << 30;

/// Another machine's driver gives the same keys to other memory. A worker's address does not tell
/// machines apart, since it may be loopback. The suffix is for exports that end with a sample.
static MACHINE: LazyLock<Option<String>> = LazyLock::new(|| {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned() + "/2")
});

/// What a handle carries of `export`.
pub(super) fn address_of(export: &Export) -> Option<String> {
    Some(format!("{} {}", MACHINE.as_ref()?, export.key().to_str().ok()?))
}

/// Whether no reader is copying, or will begin to.
pub(super) fn can_close(connection: &Connection, packed: &Packed) -> Result<bool> {
    match is_staged(connection, packed) {
        Ok(false) => Ok(false),
        Err(error) if error.kind() != ErrorKind::Expired => Err(error),
        Ok(true) | Err(_) => {
            let lanes: Vec<_> = (0..LANES).map(|lane| packed.lane_key(lane)).collect();
            Ok(!connection.exist(&lanes)?.contains(&true))
        }
    }
}

impl Client {
    pub(crate) fn can_import(&self, packed: &Packed) -> bool {
        self.ipc_key(packed).is_some()
    }

    fn ipc_key(&self, packed: &Packed) -> Option<(PhysicalId, CString)> {
        let npu = packed.npu.as_ref().filter(|npu| npu.is_beside(&self.connection))?;
        let (machine, key) = npu.ipc.as_ref()?.split_once(' ')?;
        let key = CString::new(key).ok().filter(|_| MACHINE.as_deref() == Some(machine))?;
        Some((PhysicalId(npu.id), key))
    }

    /// Fills each target with its entry's tensor. Returns `false`, with perhaps some of them filled
    /// or undefined, if the caller should try another route.
    pub(crate) fn import(
        &self,
        opened: &Opened,
        device: Device,
        targets: &mut [&mut Tensor],
    ) -> Result<bool> {
        let (connection, packed) = (&self.connection, opened.packed);
        let Some((exporter, key)) = self.ipc_key(packed) else { return Ok(false) };
        let mut stream = CopyStream::new(device, connection.deadline)?;
        stream.wait_for(targets.iter_mut().map(|target| &mut **target))?;

        let timeouts = 1 + opened.table.payload_bytes() / BYTES_PER_TIMEOUT;
        let lane = packed.lane_key(device.physical_id().0 % LANES);
        if !take_lane(connection, packed, &lane, connection.timeout() * 2 * timeouts as u32)? {
            return Ok(false);
        }
        stream.deadline = Some(connection.give_up_at(timeouts));
        let outcome = is_staged(connection, packed).map(|is_staged| {
            if is_staged {
                Ok(false)
            } else {
                copy(stream, opened, device, (exporter, &key), targets).map(|()| true)
            }
        });
        // A key that this process has open already is no fault of the machine.
        if let Ok(Err(Miss::Refused(error) | Miss::Failed(error))) = &outcome
            && error.kind() != ErrorKind::InvalidInput
        {
            let next = if self.can_fetch(packed, device) { "by HCCL" } else { "through the host" };
            let subject = format!("objects go {next}, since IPC from NPU {exporter} has failed");
            deadline::log::warn_once(&subject, error);
        }
        if matches!(outcome, Ok(Err(Miss::Failed(_)))) {
            return Ok(false);
        }
        // If this fails, the lane expires.
        let _ = connection.delete(&[lane]);
        let has_copied = outcome?.unwrap_or(false);
        connection.counters().ipc_gets.fetch_add(has_copied.into(), Ordering::Relaxed);
        Ok(has_copied)
    }
}

/// Gives `false` if others had it until the object was staged, or for a whole timeout.
fn take_lane(connection: &Connection, packed: &Packed, lane: &str, time: Duration) -> Result<bool> {
    let give_up = connection.give_up_at(1);
    while !connection.claim(lane.to_owned(), time)? {
        if is_staged(connection, packed)? || Instant::now() >= give_up {
            return Ok(false);
        }
        thread::sleep(POLL);
    }
    Ok(true)
}

/// Why nothing has come by IPC.
enum Miss {
    /// This process cannot import, as from another container. No copy has begun.
    Refused(Error),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Miss {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Steps 4 and 5.
fn copy(
    stream: CopyStream,
    opened: &Opened,
    device: Device,
    export: (PhysicalId, &CStr),
    targets: &mut [&mut Tensor],
) -> Result<(), Miss> {
    let (bytes, deadline) = (opened.table.payload_bytes(), stream.deadline);
    // SAFETY: the key is this machine's, and the sender exported every payload of the table.
    let import = || unsafe { ipc::import(device, export, bytes, deadline) };
    let snapshot = import().map_err(|error| Miss::Refused(error.into()))?;
    let spans = opened.positions().zip(opened.entries()).map(|(position, entry)| Span {
        in_tensor: 0,
        // A table of ours has its segment to itself. With any other, the copy is refused.
        in_buffer: position.wrapping_sub(opened.table.segments[0]),
        length: entry.length,
    });
    stream.scatter(&snapshot, targets.iter_mut().map(|target| &mut **target).zip(spans))?;
    stream.finish()?;
    drop(snapshot);
    import().inspect_err(|_| targets.iter_mut().for_each(|target| target.make_undefined()))?;
    Ok(())
}
