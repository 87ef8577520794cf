//! Versioned weights, from trainers to workers that shard them differently.
//!
//! Each side describes its tensors with a [`Layout`]. There are then two ways to move them:
//!
//! | To | Use |
//! |---|---|
//! | Have a driver send them from actors to actors, through the store or by HCCL | `Weights` and `WeightSync`, with the `ray` feature |
//! | Publish them in the store, for workers to pull when they like | [`Publisher`] and [`Puller`], or the same calls of `Weights` |

#[cfg(feature = "ray")]
mod registered;
#[cfg(feature = "ray")]
mod sync;

#[doc(inline)]
pub use ray_ascend_weights::{
    Layout, LayoutError, LocalTensor, ModelConfig, Piece, PublishOptions, Publisher, PullOptions,
    Puller, ReceiveOptions, Route, RouteBytes, SendOptions, Stats, withdraw,
};
#[cfg(feature = "ray")]
pub use {
    registered::{Weights, WeightsGuard},
    sync::WeightSync,
};
