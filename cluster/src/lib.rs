//! Sets a cluster up for Ascend NPUs and other accelerators.
//!
//! Programs reach these modules through `ray-ascend`, which re-exports each under the same name
//! and the same feature.

pub mod accelerators;
#[cfg(feature = "doctor")]
pub mod doctor;
#[cfg(feature = "kuberay")]
pub mod kuberay;
