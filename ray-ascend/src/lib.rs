//! HCCL collectives and zero-copy tensor transport for Rust workers on Ray and Huawei Ascend NPUs.
//!
//! One program is both a Ray *driver* and its *actors*, which Ray starts as copies of it. A call to
//! an actor returns at once, with a *ref* to its result. If that result holds tensors, Ray carries
//! only a small handle for them. The bytes go through a [`Store`], which is shared memory on each
//! node, and the reader sees them there without a copy. Actors that hold NPUs can also form a
//! [`Group`], and then reduce, broadcast and send between their devices by HCCL.
//!
//! ```no_run
//! # #[cfg(feature = "ray")] {
//! use ray_ascend::{Store, Tensor, Tensors, actor};
//!
//! struct Stage;
//!
//! #[actor]
//! impl Stage {
//!     fn new() -> Self {
//!         Self
//!     }
//!
//!     fn produce(&self) -> ray_ascend::Result<Tensors> {
//!         Tensors::new([&Tensor::from_slice(&[1.0f32, 2.0, 3.0], &[3])?])
//!     }
//!
//!     fn count_bytes(&self, batch: Tensors) -> usize {
//!         batch.as_slice().iter().map(Tensor::byte_len).sum()
//!     }
//! }
//!
//! let ray = ray_ascend::init()?;
//! let _store = Store::start(&ray)?;
//! let (first, second) = (Stage::remote().spawn(&ray)?, Stage::remote().spawn(&ray)?);
//! assert_eq!(second.count_bytes(first.produce()).get()?, 12);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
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
mod error;
#[cfg(feature = "ray")]
mod job;
#[cfg(feature = "safetensors")]
pub mod safetensors;
#[cfg(feature = "ray")]
mod store;
#[cfg(feature = "ray")]
mod tensor_refs;
#[cfg(feature = "ray")]
pub mod train;
#[cfg(feature = "weights")]
pub mod weights;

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
    error::{Error, ErrorKind, Result},
    job::{config, device, init, setup},
    ray::{actor, remote},
    store::{NodeWorker, Store, client as store_client},
    tensor_refs::{Tensors, Transport, Via, actor_has_tensor_transport},
    weights::{WeightSync, Weights, WeightsGuard},
};

/// Typed Ray actors: the `ray-actor` crate.
#[cfg(feature = "ray")]
pub mod ray {
    pub use ray_actor::*;
    pub use ray_ascend_macros::{actor, remote};
}

/// For the code that the attributes generate, and nothing else.
#[cfg(feature = "ray")]
#[doc(hidden)]
pub mod __private {
    pub use ray_actor::{actor, remote};
}
