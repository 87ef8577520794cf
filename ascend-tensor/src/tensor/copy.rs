//! Blocking copies.

use super::Tensor;
use crate::{Error, Result};

impl Tensor {
    /// A writable copy with memory of its own, on the same device.
    pub fn duplicate(&self) -> Result<Self> {
        self.to_cpu()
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
        self.write_bytes(source.as_bytes()?)
    }

    /// Copies this tensor, on any device, into `target`, which has the same size.
    pub fn read_bytes(&self, target: &mut [u8]) -> Result<()> {
        self.check_byte_len("read_bytes", target.len())?;
        target.copy_from_slice(self.as_bytes()?);
        Ok(())
    }

    /// Overwrites this tensor, on any device, with `source`, which has the same size.
    pub fn write_bytes(&mut self, source: &[u8]) -> Result<()> {
        self.check_byte_len("write_bytes", source.len())?;
        self.as_bytes_mut()?.copy_from_slice(source);
        Ok(())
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
