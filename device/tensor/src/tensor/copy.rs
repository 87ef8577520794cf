//! Blocking copies.

use ascend_acl_sys::aclrtMemcpyKind as Kind;

use super::Tensor;
use crate::runtime::call;
use crate::usage::{OVERLAP, overlap};
use crate::{Device, Error, Result};

impl Tensor {
    /// A writable copy with memory of its own, on the same device.
    pub fn duplicate(&self) -> Result<Self> {
        self.device().map_or_else(|| self.to_cpu(), |device| device.upload(self))
    }

    /// A writable copy in host memory.
    pub fn to_cpu(&self) -> Result<Self> {
        let mut copy = Self::zeros(self.dtype(), self.shape())?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    /// Overwrites this tensor with `source`, which has the same dtype and shape, on any device.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.check_same_layout("copy_from", source)?;
        if self.device() == source.device() && overlap(&self.addresses(), &source.addresses()) {
            return Err(Error::invalid("copy_from", OVERLAP));
        }
        match (self.device(), source.device()) {
            (_, None) => self.write_bytes(source.as_bytes()?),
            (None, Some(_)) => {
                // A source that cannot be read must leave the target as it is.
                source.ptr_for_reading()?;
                source.read_bytes(self.as_bytes_mut()?).inspect_err(|_| self.make_undefined())
            }
            // Go through the host, because not every device can reach every other's memory.
            (Some(to), Some(from)) if to != from => self.write_bytes(&source.to_bytes()?),
            (Some(device), Some(_)) => {
                let (from, to) = (source.ptr_for_reading()?, self.ptr_for_writing()?);
                // SAFETY: both are idle, disjoint tensors of this size on this device.
                unsafe {
                    copy(device, to, from, self.byte_len(), Kind::ACL_MEMCPY_DEVICE_TO_DEVICE)
                }
                .inspect_err(|_| self.make_undefined())
            }
        }
    }

    /// Copies this tensor, on any device, into `target`, which has the same size.
    pub fn read_bytes(&self, target: &mut [u8]) -> Result<()> {
        self.check_byte_len("read_bytes", target.len())?;
        let Some(device) = self.device() else {
            target.copy_from_slice(self.as_bytes()?);
            return Ok(());
        };
        let (from, to) = (self.ptr_for_reading()?, target.as_mut_ptr());
        // SAFETY: the tensor and the slice both have this size.
        unsafe { copy(device, to, from, target.len(), Kind::ACL_MEMCPY_DEVICE_TO_HOST) }
    }

    /// Overwrites this tensor, on any device, with `source`, which has the same size.
    pub fn write_bytes(&mut self, source: &[u8]) -> Result<()> {
        self.check_byte_len("write_bytes", source.len())?;
        let Some(device) = self.device() else {
            self.as_bytes_mut()?.copy_from_slice(source);
            return Ok(());
        };
        let (from, to) = (source.as_ptr(), self.ptr_for_writing()?);
        // SAFETY: the tensor and the slice both have this size.
        unsafe { copy(device, to, from, source.len(), Kind::ACL_MEMCPY_HOST_TO_DEVICE) }
            .inspect_err(|_| self.make_undefined())
    }

    /// For a copy that failed, and may have written any part of this tensor.
    #[doc(hidden)]
    pub fn make_undefined(&mut self) {
        self.memory().usage.make_undefined(self.addresses());
    }

    pub(crate) fn check_same_layout(&self, operation: &'static str, source: &Self) -> Result<()> {
        if self.dtype() == source.dtype() && self.shape() == source.shape() {
            return Ok(());
        }
        let problem = format!(
            "the source is {} but the target is {}: they must match",
            source.layout, self.layout
        );
        Err(Error::invalid(operation, problem))
    }

    fn check_byte_len(&self, operation: &'static str, given: usize) -> Result<()> {
        if given == self.byte_len() {
            return Ok(());
        }
        let problem =
            format!("{} takes {} bytes, but the buffer has {given}", self.layout, self.byte_len());
        Err(Error::invalid(operation, problem))
    }
}

/// # Safety
/// `from` is readable and `to` is writable for `len` bytes, each on the side that `kind` says.
unsafe fn copy(device: Device, to: *mut u8, from: *const u8, len: usize, kind: Kind) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    let _context = device.bind()?;
    // SAFETY: the caller's promise.
    unsafe { call!(device.acl(), aclrtMemcpy(to.cast(), len, from.cast(), len, kind)) }
}
