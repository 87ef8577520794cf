//! The tensor type and its sharing rule.

#[cfg(feature = "candle")]
pub(crate) mod candle;
mod convert;
mod copy;
mod host;
#[cfg(feature = "ndarray")]
mod ndarray;
mod raw;
mod view;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

pub use view::SliceMut;

use crate::memory::{Memory, Place, Share};
use crate::{DType, Device, Error, Result};

/// Contiguous, row-major elements on the CPU or on an NPU.
///
/// # Sharing
/// [`clone`](Clone::clone), [`slice`](Self::slice) and [`view`](Self::view) share memory: they
/// copy no data, and allocate nothing for shapes of up to six dimensions. Shared memory is frozen.
/// A write takes `&mut Tensor`, and fails with [`Error::Shared`] until the other tensors are
/// dropped. So a tensor never changes behind its holder's back, and there is no hidden copy.
///
/// | To get | Call |
/// |---|---|
/// | An independent copy | [`duplicate`](Self::duplicate) |
/// | Some rows to write to, for a while | [`slice_mut`](Self::slice_mut) |
/// | Many writable tensors in one buffer | [`split`](Self::split) |
///
/// Work queued on a stream does not count as sharing. It keeps the memory alive, and later reads
/// and writes wait for it.
///
/// The borrow checker refuses a write while a read is in progress:
///
/// ```compile_fail,E0502
/// # use ascend_tensor::{DType, Tensor};
/// let mut tensor = Tensor::zeros(DType::U8, &[4])?;
/// let before = tensor.as_bytes()?;
/// tensor.as_bytes_mut()?[0] = 1;
/// assert_eq!(before[0], 0);
/// # Ok::<(), ascend_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    share: Share,
    layout: Layout,
    writable: bool,
    /// A copy of what `memory().place` says, which saves a cache miss for each tensor of a long
    /// list.
    is_cpu: bool,
}

/// Where a tensor lies in its memory. It is always inside the region of the tensor's share.
#[derive(Clone, Debug)]
struct Layout {
    offset: usize,
    byte_len: usize,
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
}

impl Layout {
    #[inline]
    fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let byte_len = dtype.byte_len(shape)?;
        Ok(Self { offset: 0, byte_len, dtype, shape: SmallVec::from_slice(shape) })
    }

    /// A layout that must cover exactly `byte_len` bytes.
    fn filling(
        operation: &'static str,
        dtype: DType,
        shape: &[usize],
        byte_len: usize,
    ) -> Result<Self> {
        let layout = Self::new(dtype, shape)?;
        if layout.byte_len != byte_len {
            let needed = layout.byte_len;
            let problem = format!("{layout} takes {needed} bytes, but the data has {byte_len}");
            return Err(Error::invalid(operation, problem));
        }
        Ok(layout)
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl Tensor {
    /// The first tensor over `memory`, which must hold all of `layout`.
    fn over(memory: Memory, layout: Layout) -> Self {
        let is_cpu = !matches!(memory.place, Place::Npu(_));
        Self { share: Share::new(memory), layout, writable: true, is_cpu }
    }

    /// A `uint8` tensor over all of `memory`.
    pub(crate) fn from_memory(memory: Memory) -> Self {
        let (byte_len, shape) = (memory.len, SmallVec::from_slice(&[memory.len]));
        Self::over(memory, Layout { offset: 0, byte_len, dtype: DType::U8, shape })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The size of each dimension. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.layout.byte_len == 0
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        self.layout.byte_len
    }

    /// Whether the elements are in host memory.
    pub fn is_cpu(&self) -> bool {
        self.is_cpu
    }

    /// The NPU that holds the elements, or `None` for a CPU tensor.
    #[inline]
    pub fn device(&self) -> Option<Device> {
        if self.is_cpu {
            return None;
        }
        match self.memory().place {
            Place::Npu(device) => Some(device),
            Place::Host | Place::Pinned(_) => None,
        }
    }

    /// Whether a write would be accepted now: the tensor is neither read-only nor shared.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.check_writable().is_ok()
    }

    /// Makes this tensor, and all that is later cloned or sliced from it, read-only for good.
    #[must_use]
    pub fn into_read_only(mut self) -> Self {
        self.writable = false;
        self
    }

    /// The address of the first element, on the tensor's device. This waits for no queued work.
    pub fn as_ptr(&self) -> *const u8 {
        self.address()
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.share.memory().at(self.layout.offset)
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.address().addr();
        start..start + self.byte_len()
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        self.share.memory()
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_empty() {
            Ok(())
        } else if !self.writable {
            Err(Error::ReadOnly)
        } else if !self.share.is_exclusive() {
            Err(Error::Shared)
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device() {
            Some(device) => write!(f, "Tensor({} on {device})", self.layout),
            None => write!(f, "Tensor({} on the CPU)", self.layout),
        }
    }
}
