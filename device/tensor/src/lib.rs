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
//!
//! A [`Device`] holds NPU tensors, and a [`Stream`] queues work on them. Any thread may use either.
//! Queued work keeps its tensors' memory alive, and whatever touches them next waits for it.
//!
//! ```no_run
//! use ascend_tensor::{Device, DeviceIndex, Tensor};
//!
//! let device = Device::open(DeviceIndex(0))?;
//! let on_device = device.upload(&Tensor::from_slice(&[1i32, 2, 3], &[3])?)?;
//! assert_eq!(on_device.to_vec::<i32>()?, [1, 2, 3]);
//! # Ok::<(), ascend_tensor::Error>(())
//! ```

#[doc(hidden)]
pub mod bulk;
#[doc(hidden)]
pub mod cast;
pub mod cpu;
mod device;
pub mod dlpack;
mod dtype;
mod element;
mod error;
#[doc(hidden)]
pub mod ipc;
mod memory;
#[cfg(feature = "serde")]
pub mod out_of_band;
mod runtime;
mod stream;
mod sync;
mod tensor;
#[doc(hidden)]
pub mod trial;
mod usage;
mod visible;

pub use device::{BoundContext, Device, MemoryInfo};
pub use dtype::DType;
pub use element::Element;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use runtime::is_simulated;
pub use stream::{Event, Stream, Submission};
#[doc(hidden)]
pub use stream::{Launched, RawLaunch};
#[cfg(feature = "candle")]
pub use tensor::candle::ForCandle;
pub use tensor::{SliceMut, Tensor};
pub use visible::{DeviceIndex, PhysicalId, VisibleDevices};
