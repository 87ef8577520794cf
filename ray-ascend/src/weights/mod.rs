//! Versioned weights, from trainers to workers that shard them differently.
//!
//! Each side describes its tensors with a [`Layout`]. There are then three ways to move them:
//!
//! | To | Use |
//! |---|---|
//! | Publish them in the store, for workers to pull when they like | [`Publisher::publish`] and [`Puller::pull`], or the same calls of `Weights` |
//! | Send them straight to workers that are paused meanwhile | [`Publisher::send`] and [`Puller::receive`], likewise |
//! | Have a driver make those sends, from actors to actors | `Weights` and `WeightSync`, with the `ray` feature |

#[cfg(feature = "ray")]
mod registered;
#[cfg(feature = "ray")]
mod sync;

#[doc(inline)]
pub use ray_ascend_weights::{
    Layout, LayoutError, Listing, LocalTensor, ModelConfig, Piece, Prefetch, PublishOptions,
    Published, Publisher, PullOptions, Puller, ReceiveOptions, Route, RouteBytes, SendOptions,
    Stats, Unfinished, WholeVersion, list, newest, withdraw,
};
#[cfg(feature = "ray")]
pub use {
    registered::{Weights, WeightsGuard},
    sync::WeightSync,
};
