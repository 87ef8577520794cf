//! Reshaping and cutting tensors without a copy.

use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::{fmt, mem};

use super::{Layout, Tensor};
use crate::memory::RegionId;
use crate::{DType, Error, Result};

impl Tensor {
    /// The same elements in another shape. Reshape a clone to keep both shapes.
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        let layout = Layout::filling("reshape", self.dtype(), shape, self.byte_len())?;
        self.layout.shape = layout.shape;
        Ok(self)
    }

    /// A tensor of any dtype and shape that shares this one's bytes from `byte_offset` on.
    #[inline]
    pub fn view(&self, byte_offset: usize, dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(self.with_layout(self.part("view", byte_offset, dtype, shape)?))
    }

    /// A tensor that shares a range of the first dimension.
    pub fn slice(&self, rows: impl RangeBounds<usize>) -> Result<Self> {
        Ok(self.with_layout(self.rows("slice", rows)?))
    }

    /// Borrows a range of the first dimension as a tensor that can be written to.
    ///
    /// The whole tensor is out of reach meanwhile:
    ///
    /// ```compile_fail,E0499
    /// # use ascend_tensor::{DType, Tensor};
    /// let mut tensor = Tensor::zeros(DType::U8, &[4])?;
    /// let mut head = tensor.slice_mut(..3)?;
    /// let tail = tensor.slice_mut(2..)?;
    /// head.as_bytes_mut()?.fill(1);
    /// # Ok::<(), ascend_tensor::Error>(())
    /// ```
    pub fn slice_mut(&mut self, rows: impl RangeBounds<usize>) -> Result<SliceMut<'_>> {
        let part = self.rows("slice_mut", rows)?;
        let whole = mem::replace(&mut self.layout, part);
        Ok(SliceMut { region: self.share.region(), whole, tensor: self })
    }

    /// Cuts a [writable](Self::is_writable) tensor into parts that are each writable on their own.
    ///
    /// A part is `(byte_offset, dtype, shape)`. Parts come in address order and must not overlap.
    /// They cost no allocation each, and the memory lives until the last is dropped.
    ///
    /// ```
    /// # use ascend_tensor::{DType, Tensor};
    /// let buffer = Tensor::zeros(DType::U8, &[128])?;
    /// let mut parts = buffer.split([(0, DType::F32, [16]), (64, DType::I64, [8])])?;
    /// parts[1].as_slice_mut::<i64>()?.fill(7);
    /// # Ok::<(), ascend_tensor::Error>(())
    /// ```
    pub fn split<S: AsRef<[usize]>>(
        self,
        parts: impl IntoIterator<Item = (usize, DType, S)>,
    ) -> Result<Vec<Self>> {
        self.check_writable()?;
        let mut layouts = Vec::new();
        let mut end = 0;
        for (index, (offset, dtype, shape)) in parts.into_iter().enumerate() {
            let layout = self.part("split", offset, dtype, shape.as_ref())?;
            if layout.byte_len > 0 {
                if offset < end {
                    let problem = format!(
                        "part {index} starts at byte {offset}, before an earlier part ends at \
                         {end}: give disjoint parts in address order"
                    );
                    return Err(Error::invalid("split", problem));
                }
                end = offset + layout.byte_len;
            }
            layouts.push(layout);
        }
        let Self { writable, is_cpu, .. } = self;
        let shares = self.share.divide(layouts.len());
        Ok(shares
            .zip(layouts)
            .map(|(share, layout)| Self { share, layout, writable, is_cpu })
            .collect())
    }

    #[inline]
    fn with_layout(&self, layout: Layout) -> Self {
        Self { share: self.share.clone(), layout, ..*self }
    }

    #[inline]
    fn part(
        &self,
        operation: &'static str,
        offset: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Layout> {
        let mut part = Layout::new(dtype, shape)?;
        if offset.checked_add(part.byte_len).is_none_or(|end| end > self.byte_len()) {
            let (needed, total) = (part.byte_len, self.byte_len());
            let problem = format!(
                "{part} takes {needed} bytes from offset {offset}, but the tensor has only {total}"
            );
            return Err(Error::invalid(operation, problem));
        }
        part.offset = self.layout.offset + offset;
        Ok(part)
    }

    fn rows(&self, operation: &'static str, rows: impl RangeBounds<usize>) -> Result<Layout> {
        let Some(&count) = self.shape().first() else {
            return Err(Error::invalid(operation, "a scalar has no rows: reshape it to [1] first"));
        };
        let Range { start, end } = within(rows, count).map_err(|rows| {
            Error::invalid(operation, format!("rows {rows:?} are not within {}", self.layout))
        })?;
        let row_bytes = self.byte_len().checked_div(count).unwrap_or(0);
        let mut part = self.layout.clone();
        part.offset += start * row_bytes;
        part.byte_len = (end - start) * row_bytes;
        part.shape[0] = end - start;
        Ok(part)
    }
}

/// The range with both its ends, as an error if it is not within `0..length`.
pub(super) fn within(
    range: impl RangeBounds<usize>,
    length: usize,
) -> Result<Range<usize>, Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => length,
    };
    if start <= end && end <= length { Ok(start..end) } else { Err(start..end) }
}

/// Some rows of a tensor, from [`Tensor::slice_mut`]. Use it as a `&mut Tensor`.
///
/// It narrows the borrowed tensor and widens it again when dropped. So assigning through it
/// replaces the whole tensor; [`Tensor::copy_from`] is what overwrites the rows.
pub struct SliceMut<'a> {
    tensor: &'a mut Tensor,
    whole: Layout,
    region: RegionId,
}

impl Deref for SliceMut<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.tensor
    }
}

impl DerefMut for SliceMut<'_> {
    fn deref_mut(&mut self) -> &mut Tensor {
        self.tensor
    }
}

impl Drop for SliceMut<'_> {
    fn drop(&mut self) {
        // The borrower may have assigned another tensor, whose memory the old layout does not fit.
        if self.tensor.share.is_in(&self.region) {
            mem::swap(&mut self.tensor.layout, &mut self.whole);
        }
    }
}

impl fmt::Debug for SliceMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tensor.fmt(f)
    }
}
