//! Tensors for the CPU and for Huawei Ascend NPUs.
//!
//! A [`Tensor`] is contiguous, row-major memory with a run-time [`DType`] and shape. CPU tensors
//! need no CANN.
//!
//! ```
//! use ascend_tensor::Tensor;
//!
//! let mut matrix = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! matrix.slice_mut(1..)?.as_slice_mut::<f32>()?.fill(0.0);
//! assert_eq!(matrix.as_slice::<f32>()?, [1.0, 2.0, 0.0, 0.0]);
//! # Ok::<(), ascend_tensor::Error>(())
//! ```

mod dtype;
mod element;
mod error;
mod memory;
mod tensor;

pub use dtype::DType;
pub use element::Element;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use tensor::{SliceMut, Tensor};
