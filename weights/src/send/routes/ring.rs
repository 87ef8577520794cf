//! A few slots of shared memory. The trainer casts into them, and the worker copies out while they are
//! still in the cache, so the weights cross the memory bus once.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ascend_tensor::{DType, Tensor};
use memmap2::MmapOptions;
use rustix::fs::{self, MemfdFlags, SealFlags};
use uuid::Uuid;
use yr_transport::Handle;

use super::{Access, Inlet, Outlet, Pack, Route, Unpack};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Ring {
    id: Uuid,
    /// It has no name, so it ends with the last of its two processes.
    file: OwnedFd,
    slots: Vec<Tensor>,
}

pub(super) fn outlet(
    slot_bytes: usize,
    kept: &mut Option<Ring>,
) -> Result<(Access, Box<dyn Outlet + '_>)> {
    let create = || -> io::Result<OwnedFd> {
        let bytes = slot_bytes * Route::Ring.depth();
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("ray-ascend-ring", flags)?;
        fs::fallocate(&file, fs::FallocateFlags::empty(), 0, bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok(file)
    };
    let ring = match kept.take().filter(|ring| ring.slots[0].byte_len() == slot_bytes) {
        Some(ring) => ring,
        None => Ring::map(Uuid::new_v4(), create().map_err(failure)?, slot_bytes)?,
    };
    Ok((Access::Ring(ring.id), Box::new(kept.insert(ring))))
}

pub(super) fn inlet(
    slot_bytes: usize,
    id: Uuid,
    file: Option<OwnedFd>,
    kept: &mut Option<Ring>,
) -> Result<Box<dyn Inlet + '_>> {
    let ring = match (kept.take().filter(|ring| ring.id == id), file) {
        (Some(ring), _) => ring,
        (None, Some(file)) => Ring::map(id, file, slot_bytes)?,
        (None, None) => return Err(failure("its file did not arrive")),
    };
    Ok(Box::new(kept.insert(ring)))
}

impl Ring {
    fn map(id: Uuid, file: OwnedFd, slot_bytes: usize) -> Result<Self> {
        let mapping = MmapOptions::new().populate().map_raw(&file).map_err(failure)?;
        let (start, bytes) = (mapping.as_mut_ptr(), mapping.len());
        // SAFETY: the mapping has that many bytes, and its file can't shrink. The other process
        // takes turns with this one at each slot, as the comment of `send` tells.
        let whole = unsafe { Tensor::from_raw_parts(start, DType::U8, &[bytes], None, mapping) }?;
        let slots =
            (0..Route::Ring.depth()).map(|slot| (slot * slot_bytes, DType::U8, [slot_bytes]));
        Ok(Self { id, file, slots: whole.split(slots)? })
    }
}

impl Outlet for &mut Ring {
    fn file(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }

    fn fill(&mut self, number: usize, _: usize, pack: Pack) -> Result<Option<Handle>> {
        pack(&mut self.slots[number % Route::Ring.depth()]).map(|()| None)
    }
}

impl Inlet for &mut Ring {
    fn take(&mut self, number: usize, _: usize, _: Option<Handle>, unpack: Unpack) -> Result<()> {
        unpack(&self.slots[number % Route::Ring.depth()])
    }
}

fn failure(cause: impl std::fmt::Display) -> Error {
    let advice = "Check the limits on memory and on open files";
    ErrorKind::Other.because(format!("cannot share a ring of memory: {cause}. {advice}"))
}
