//! HCCL collectives and zero-copy tensor transport for Rust workers on Ray and Huawei Ascend NPUs.
//!
//! | To | Start at |
//! |---|---|
//! | Run actors | [`init`], [`macro@actor`] and [`ray`] |
//! | Reduce and broadcast between their NPUs | [`collective`] |
//! | Pass tensors from actor to actor | [`Tensors`], [`Store`] and [`Via`] |
//! | Keep workers' weights current | [`Weights`] and [`WeightSync`] |
//! | Train on several NPUs | [`train`] |
//! | Do without Ray | [`hccl`] and [`yr`], each a feature of its own |

#[cfg(feature = "ray")]
mod calls;
#[cfg(feature = "ray")]
pub mod collective;
#[cfg(feature = "ray")]
mod direct;
#[cfg(feature = "ray")]
mod error;
#[cfg(feature = "ray")]
mod job;
#[cfg(feature = "safetensors")]
pub mod safetensors;
#[cfg(feature = "ray")]
mod store;
#[cfg(feature = "ray")]
pub mod train;
#[cfg(feature = "ray")]
mod weights;

pub use ascend_tensor::{self as tensor, DType, Device, Tensor};
#[cfg(feature = "hccl")]
pub use hccl::{self, ReduceOp};
#[doc(inline)]
pub use ray_ascend_cluster::accelerators;
#[cfg(feature = "doctor")]
#[doc(inline)]
pub use ray_ascend_cluster::doctor;
#[cfg(feature = "kuberay")]
#[doc(inline)]
pub use ray_ascend_cluster::kuberay;
#[cfg(feature = "yr")]
pub use yr_transport as yr;

#[cfg(feature = "ray")]
pub use {
    collective::Group,
    direct::{Tensors, Transport, Via, actor_has_tensor_transport},
    error::{Error, Result},
    job::{config, device, init, setup},
    ray::{actor, remote},
    store::{Store, client as store_client},
    weights::{WeightSync, Weights, WeightsGuard},
};

/// Typed Ray actors: the `ray-actor` crate.
#[cfg(feature = "ray")]
pub mod ray {
    pub use ray_actor::*;
    pub use ray_actor_macros::{reexported_actor as actor, reexported_remote as remote};
}
