//! Making tensors on a device.

use std::sync::atomic::Ordering;

use ascend_acl_sys as sys;

use super::Device;
use super::pool::Kind;
use crate::runtime::call;
use crate::{DType, Error, Result, Tensor};

/// What `aclrtMalloc` promises, and so what each tensor of a shared buffer gets.
const ALIGNMENT: usize = 64;

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// All that the device has.
    pub total: usize,
    /// What no process has allocated.
    pub free: usize,
    /// What this process keeps for reuse. [`Device::release_cached_memory`] frees it.
    pub cached: usize,
    /// What is never freed, because failed work could not be proven to have stopped using it.
    pub leaked: usize,
}

impl Device {
    /// A tensor on this device, with arbitrary contents.
    pub fn empty(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.tensor(Kind::Npu, dtype, shape)
    }

    /// A tensor of zeros on this device.
    pub fn zeros(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let mut tensor = self.empty(dtype, shape)?;
        let (address, len) = (tensor.ptr_for_writing()?, tensor.byte_len());
        if len > 0 {
            let _context = self.bind()?;
            // SAFETY: the tensor is idle and has `len` bytes.
            unsafe { call!(self.acl(), aclrtMemset(address.cast(), len, 0, len)) }?;
        }
        Ok(tensor)
    }

    /// A CPU tensor in pinned memory, with arbitrary contents.
    ///
    /// This device's [streams](crate::Stream::copy) can copy to and from it without blocking.
    pub fn pinned(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.tensor(Kind::Pinned, dtype, shape)
    }

    /// A copy of `source`, from any device, on this one.
    pub fn upload(self, source: &Tensor) -> Result<Tensor> {
        let mut tensor = self.empty(source.dtype(), source.shape())?;
        tensor.copy_from(source)?;
        Ok(tensor)
    }

    /// Like [`empty`](Self::empty) for each dtype and shape, with one allocation for them all.
    ///
    /// Each tensor is writable on its own. The memory is freed when the last is dropped.
    pub fn empty_all<S: AsRef<[usize]>>(
        self,
        layouts: impl IntoIterator<Item = (DType, S)>,
    ) -> Result<Vec<Tensor>> {
        let mut parts = Vec::new();
        let mut end = 0usize;
        for (dtype, shape) in layouts {
            let offset = end.next_multiple_of(ALIGNMENT);
            end = offset.saturating_add(dtype.byte_len(shape.as_ref())?);
            if isize::try_from(end).is_err() {
                return Err(Error::TooLarge { dtype: DType::U8, shape: vec![end] });
            }
            parts.push((offset, dtype, shape));
        }
        self.empty(DType::U8, &[end])?.split(parts)
    }

    /// Like [`upload`](Self::upload) for each tensor, in the memory of
    /// [`empty_all`](Self::empty_all).
    pub fn upload_all<'a>(
        self,
        sources: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Vec<Tensor>> {
        let sources = Vec::from_iter(sources);
        let mut tensors =
            self.empty_all(sources.iter().map(|source| (source.dtype(), source.shape())))?;
        for (tensor, source) in tensors.iter_mut().zip(sources) {
            tensor.copy_from(source)?;
        }
        Ok(tensors)
    }

    /// How much memory the device has, and where it went.
    pub fn memory_info(self) -> Result<MemoryInfo> {
        let _context = self.bind()?;
        let (kind, mut free, mut total) = (sys::aclrtMemAttr::ACL_HBM_MEM, 0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(self.acl(), aclrtGetMemInfo(kind, &mut free, &mut total)) }?;
        let (cached, leaked) =
            (self.0.npu_pool.idle_bytes(), self.0.leaked_bytes.load(Ordering::Relaxed));
        Ok(MemoryInfo { total, free, cached, leaked })
    }

    /// Gives the device and pinned memory that is kept for reuse back to the driver.
    ///
    /// An allocation here does so before it fails. Call it to make room for another allocator.
    pub fn release_cached_memory(self) {
        self.collect_finished();
        self.empty_pool(Kind::Npu);
        self.empty_pool(Kind::Pinned);
    }

    fn tensor(self, kind: Kind, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        Tensor::from_memory(self.allocate(kind, dtype.byte_len(shape)?)?).view(0, dtype, shape)
    }
}
