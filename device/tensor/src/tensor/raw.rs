//! Lending a tensor's memory to foreign code, and borrowing foreign memory.

use std::ptr::NonNull;
use std::sync::Arc;

use super::{Layout, Tensor};
use crate::memory::{Memory, Place};
use crate::{DType, Device, Error, Result};

impl Tensor {
    /// A writable tensor over foreign memory on `device`, or on the host if that is `None`.
    ///
    /// `owner` is dropped, on any thread, once no tensor and no queued work uses the memory.
    ///
    /// # Safety
    /// - `data` points to the whole tensor, and stays valid until `owner` is dropped. It may be
    ///   null only for an empty tensor. Host memory is initialised.
    /// - It is writable, unless [`into_read_only`](Self::into_read_only) is called first.
    /// - Nothing else writes to it while this tensor reads or writes it, or reads it while this
    ///   tensor writes. That covers borrowed slices, and work that is still queued.
    pub unsafe fn from_raw_parts(
        data: *mut u8,
        dtype: DType,
        shape: &[usize],
        device: Option<Device>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        let base = match NonNull::new(data) {
            Some(base) if data.addr().checked_add(layout.byte_len).is_some() => base,
            None if layout.byte_len == 0 => NonNull::dangling(),
            _ => {
                let problem = format!("{layout} cannot lie at {data:p}");
                return Err(Error::invalid("from_raw_parts", problem));
            }
        };
        let bytes = NonNull::slice_from_raw_parts(base, layout.byte_len);
        let place = device.map_or(Place::Host, Place::Npu);
        // SAFETY: the caller's promise.
        Ok(Self::over(unsafe { Memory::new(bytes, place, Arc::new(owner)) }, layout))
    }

    /// A number that two live tensors share exactly if they were cut from one allocation.
    ///
    /// Tensors can be neighbours in memory by chance. One raw copy may span them only if this is
    /// the same for both.
    pub fn allocation_id(&self) -> usize {
        Arc::as_ptr(self.memory()).addr()
    }

    /// The tensor's address, once queued work has finished writing it.
    ///
    /// Foreign code may read there while this tensor is borrowed, or while a clone of it is kept.
    #[inline]
    pub fn ptr_for_reading(&self) -> Result<*const u8> {
        if !self.is_empty() {
            let usage = &self.memory().usage;
            usage.wait_for_conflicts(false);
            usage.check_readable(&self.addresses())?;
        }
        Ok(self.address())
    }

    /// The address of a [writable](Self::is_writable) tensor, once no queued work uses it.
    ///
    /// Foreign code may write there, and must finish before the tensor is used or dropped.
    #[inline]
    pub fn ptr_for_writing(&mut self) -> Result<*mut u8> {
        self.check_writable()?;
        if !self.is_empty() {
            let usage = &self.memory().usage;
            usage.wait_for_conflicts(true);
            usage.check_writable()?;
            usage.overwrite(&self.addresses());
        }
        Ok(self.address())
    }
}
