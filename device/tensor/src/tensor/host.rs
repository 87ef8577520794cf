//! Making CPU tensors, and borrowing their elements.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::{Layout, Tensor};
use crate::memory::{Memory, Place};
use crate::{DType, Element, Error, Result};

/// A cache line, which is also more than any dtype needs.
const ALIGNMENT: usize = 64;

impl Tensor {
    /// A CPU tensor of zeros, aligned to 64 bytes.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut layout = Layout::new(dtype, shape)?;
        // Padding instead of an aligned allocation lets the kernel zero the pages lazily.
        let bytes = zeroed_vec::<u8>(layout.byte_len + ALIGNMENT)?;
        layout.offset = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self::over(vec_memory(bytes), layout))
    }

    /// A CPU tensor that takes over `elements` without a copy.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = Layout::filling("from_vec", T::DTYPE, shape, size_of_val(&*elements))?;
        Ok(Self::over(vec_memory(elements), layout))
    }

    /// A CPU tensor with a copy of `elements`.
    pub fn from_slice<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(bytemuck::cast_slice(elements), T::DTYPE, shape)
    }

    /// A CPU tensor with a copy of `bytes`, which need no alignment.
    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        Layout::filling("from_bytes", dtype, shape, bytes.len())?;
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.as_bytes_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A read-only `uint8` tensor over the bytes of `owner`, such as a mapped file.
    ///
    /// Cut typed tensors from it with [`view`](Self::view). The last of them drops `owner`.
    ///
    /// ```
    /// # use ascend_tensor::{DType, Tensor};
    /// let file = Tensor::from_owner(vec![9u8, 9, 1, 0, 2, 0]);
    /// let weights = file.view(2, DType::U16, &[2])?;
    /// assert_eq!(weights.to_vec::<u16>()?, [1, 2]);
    /// # Ok::<(), ascend_tensor::Error>(())
    /// ```
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        let bytes = NonNull::from((*owner).as_ref());
        // SAFETY: the owner lent the bytes, and is never moved or borrowed again. Nothing writes.
        Self::from_memory(unsafe { Memory::new(bytes, Place::Host, owner) }).into_read_only()
    }

    /// A writable `uint8` tensor over the bytes of `owner`, such as a buffer in the store.
    ///
    /// Cut writable tensors from it with [`split`](Self::split). The last of them drops `owner`.
    pub fn from_owner_mut(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> Self {
        let mut owner = Arc::new(owner);
        // A new `Arc` is always unique.
        let bytes = NonNull::from(Arc::get_mut(&mut owner).map_or(&mut [][..], AsMut::as_mut));
        // SAFETY: the owner lent the bytes mutably, and is never moved or borrowed again.
        Self::from_memory(unsafe { Memory::new(bytes, Place::Host, owner) })
    }

    /// The bytes of a CPU tensor, once queued work has finished writing them.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8]> {
        self.check_cpu()?;
        let address = self.ptr_for_reading()?;
        // SAFETY: the layout lies in live, initialised host memory that no queued work writes. A new
        // write needs `&mut` to the region's only holder, which this borrow rules out.
        Ok(unsafe { slice::from_raw_parts(address, self.byte_len()) })
    }

    /// The bytes of a [writable](Self::is_writable) CPU tensor, once no queued work uses them.
    #[inline]
    pub fn as_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_cpu()?;
        let address = self.ptr_for_writing()?;
        // SAFETY: the layout lies in live, initialised, writable host memory that no queued work
        // uses, and this tensor is the only holder of its region.
        Ok(unsafe { slice::from_raw_parts_mut(address, self.byte_len()) })
    }

    /// The elements of a CPU tensor. `T` must match the dtype, and the data must be aligned for it.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_element::<T>("as_slice")?;
        let bits = match self.as_bytes()? {
            [] => &[],
            bytes => bytemuck::try_cast_slice(bytes).map_err(|_| misaligned("as_slice"))?,
        };
        T::cast(bits).map_err(|_| not_bool("as_slice"))
    }

    /// Like [`as_slice`](Self::as_slice), for a [writable](Self::is_writable) tensor.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_element::<T>("as_slice_mut")?;
        let bits = match self.as_bytes_mut()? {
            [] => &mut [],
            bytes => bytemuck::try_cast_slice_mut(bytes).map_err(|_| misaligned("as_slice_mut"))?,
        };
        T::cast_mut(bits).map_err(|_| not_bool("as_slice_mut"))
    }

    /// A copy of the elements, from any device and at any alignment. `T` must match the dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_element::<T>("to_vec")?;
        let mut bits = zeroed_vec::<T::Bits>(self.len())?;
        self.read_bytes(bytemuck::cast_slice_mut(&mut bits))?;
        T::cast_vec(bits).map_err(|_| not_bool("to_vec"))
    }

    /// A copy of the bytes, from any device.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.view(0, DType::U8, &[self.byte_len()])?.to_vec()
    }

    #[inline]
    fn check_cpu(&self) -> Result<()> {
        let Some(device) = self.device() else { return Ok(()) };
        let problem = format!("the tensor is on {device}: copy it with `to_vec` or `to_cpu`");
        Err(Error::invalid("borrowing a tensor's elements", problem))
    }

    fn check_element<T: Element>(&self, operation: &'static str) -> Result<()> {
        if T::DTYPE == self.dtype() {
            return Ok(());
        }
        let (actual, asked) = (self.dtype(), T::DTYPE);
        let problem = format!(
            "the tensor holds {actual}, not {asked}: ask for its own type, or reinterpret it \
             with `view`"
        );
        Err(Error::invalid(operation, problem))
    }
}

fn vec_memory<T: Element>(mut elements: Vec<T>) -> Memory {
    let base = NonNull::new(elements.as_mut_ptr()).unwrap_or(NonNull::dangling());
    let bytes = NonNull::slice_from_raw_parts(base.cast(), size_of_val(&*elements));
    // SAFETY: moving a vector does not move its elements, which have no padding.
    unsafe { Memory::new(bytes, Place::Host, Arc::new(elements)) }
}

pub(super) fn zeroed_vec<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory {
        bytes: len.saturating_mul(size_of::<T>()),
        detail: "on the host".to_owned(),
    })
}

fn misaligned(operation: &'static str) -> Error {
    Error::invalid(
        operation,
        "the data is not aligned for its dtype: copy it with `to_vec` or `duplicate`",
    )
}

fn not_bool(operation: &'static str) -> Error {
    Error::invalid(operation, "the bool tensor holds a byte other than 0 or 1: read it as bytes")
}
