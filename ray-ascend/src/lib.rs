//! HCCL collectives and zero-copy tensor transport for Rust workers on Ray and Huawei Ascend NPUs.

pub mod accelerators;
#[cfg(feature = "doctor")]
pub mod doctor;
#[cfg(feature = "kuberay")]
pub mod kuberay;
#[cfg(feature = "safetensors")]
pub mod safetensors;

pub use ascend_tensor::{self as tensor, DType, Tensor};
pub use yr_transport as yr;
