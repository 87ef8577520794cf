//! Conversions to and from `ndarray`.

use ndarray::{Array, ArrayView, ArrayViewD, ArrayViewMutD, Dimension, ShapeError};

use super::Tensor;
use crate::{Element, Error, Result};

impl Tensor {
    /// Borrows a CPU tensor as an array, by the rules of [`as_slice`](Self::as_slice).
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(unfit)
    }

    /// Like [`as_array`](Self::as_array), for a [writable](Self::is_writable) tensor.
    pub fn as_array_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = self.shape().to_vec();
        ArrayViewMutD::from_shape(shape, self.as_slice_mut()?).map_err(unfit)
    }
}

/// Takes over the array's memory if its elements are in row-major order, and otherwise copies.
impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = Error;

    fn try_from(array: Array<T, D>) -> Result<Self> {
        if !array.is_standard_layout() {
            return array.view().try_into();
        }
        let shape = array.shape().to_vec();
        let (elements, first) = array.into_raw_vec_and_offset();
        let (count, offset) = (elements.len(), first.unwrap_or(0) * size_of::<T>());
        Self::from_vec(elements, &[count])?.view(offset, T::DTYPE, &shape)
    }
}

/// Copies the elements, whatever their strides.
impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor {
    type Error = Error;

    fn try_from(view: ArrayView<'_, T, D>) -> Result<Self> {
        let mut tensor = Self::zeros(T::DTYPE, view.shape())?;
        tensor.as_array_mut()?.assign(&view.into_dyn());
        Ok(tensor)
    }
}

fn unfit(error: ShapeError) -> Error {
    Error::invalid("as_array", error.to_string())
}
