//! Slots on the trainer's NPU, which a worker of the same host copies from.

use std::ffi::CStr;

use ascend_tensor::bulk::{self, Rows};
use ascend_tensor::{DType, Device, PhysicalId, Stream, Tensor, ipc};
use yr_transport::Handle;

use super::{Access, Inlet, Outlet, Pack, Route, Unpack};
use crate::Result;

struct Imported {
    slots: Tensor,
    /// Another device's memory allows only plain copies, so each slot first comes here.
    landing: Tensor,
    stream: Stream,
}

pub(super) fn outlet(
    device: Device,
    slot_bytes: usize,
    kept: &mut Vec<Tensor>,
) -> Result<(Access, Box<dyn Outlet + '_>)> {
    let depth = Route::Ipc.depth();
    kept.clear();
    let (whole, key) = ipc::export_writable(device, depth * slot_bytes)?;
    *kept = whole.split((0..depth).map(|slot| (slot * slot_bytes, DType::U8, [slot_bytes])))?;
    Ok((Access::Ipc(device.physical_id().0, key), Box::new(kept)))
}

pub(super) fn inlet(
    device: Device,
    slot_bytes: usize,
    export: (PhysicalId, &CStr),
) -> Result<Box<dyn Inlet>> {
    // SAFETY: the key came by a Unix socket, so from this host, and is for that many slots.
    let slots = unsafe { ipc::import(device, export, Route::Ipc.depth() * slot_bytes, None) }?;
    let (landing, stream) = (device.empty(DType::U8, &[slot_bytes])?, Stream::new(device)?);
    Ok(Box::new(Imported { slots, landing, stream }))
}

impl Outlet for &mut Vec<Tensor> {
    fn fill(&mut self, number: usize, _: usize, pack: Pack) -> Result<Option<Handle>> {
        let slot = &mut self[number % Route::Ipc.depth()];
        pack(slot)?;
        // This waits for any work that still writes it.
        slot.ptr_for_reading()?;
        Ok(None)
    }
}

impl Inlet for Imported {
    fn take(&mut self, number: usize, bytes: usize, _: Option<Handle>, then: Unpack) -> Result<()> {
        let start = number % Route::Ipc.depth() * self.landing.byte_len();
        let copy = [Rows::one((0, start), (0, 0), bytes)];
        bulk::queue(&self.stream, &[&self.slots], &mut [&mut self.landing], &copy, None)?.wait()?;
        then(&self.landing)
    }
}
