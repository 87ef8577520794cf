//! One-sided, zero-copy tensor transport over the OpenYuanrong datasystem.
//!
//! A sender [puts](Client::put) tensors into the shared memory of its host's [`Worker`], and
//! passes a small [`Handle`] on by any means. Readers [get](Client::get) them while the sender does
//! something else. None of this needs CANN or Ray.
//!
//! ```
//! use ascend_tensor::Tensor;
//! use yr_transport::Worker;
//!
//! let worker = Worker::start()?;
//! let (sender, reader) = (worker.connect()?, worker.connect()?);
//!
//! let weights = Tensor::from_vec(vec![0.5f32; 1 << 20], &[1024, 1024])?;
//! let owner = sender.put([("weights", &weights)])?;
//!
//! let received = reader.get(owner.handle())?;
//! owner.release()?;
//! assert_eq!(received.get("weights").unwrap().as_slice::<f32>()?[0], 0.5);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The datasystem must be installed: by `ray-ascend setup`, by [`setup`], or with pip.

// `put`, `draft`, `get` and `read` are the calls. They turn tensors into bytes (`format`), move
// those with `copy` or `device`, and keep them under keys in a datasystem worker (`store`).

mod client;
mod copy;
mod device;
mod draft;
mod error;
mod format;
mod get;
mod greeting;
mod handle;
#[cfg(any(test, feature = "internals"))]
#[doc(hidden)]
pub mod internals;
mod names;
mod owner;
mod put;
mod read;
mod remote;
mod stats;
mod store;
mod tensors;
#[cfg(test)]
mod testing;
mod worker;
mod writable;

pub use client::Client;
/// For the command line. Not a stable API.
#[doc(hidden)]
pub use copy::copy_past_cache;
/// For the Python package. Not a stable API.
#[doc(hidden)]
pub use device::offers::freeze_offers;
pub use draft::Draft;
pub use error::{Error, ErrorKind, Result};
/// For the Python package. Not a stable API.
#[doc(hidden)]
pub use get::Description;
pub use greeting::silent_workers;
pub use handle::Handle;
pub use owner::Owner;
pub use put::{Format, PutOptions};
pub use stats::Stats;
/// For the weights' crate. Not a stable API.
#[doc(hidden)]
pub use store::LeasedValue;
pub use store::local::StoreStats;
pub use store::options::ClientOptions;
/// For the Python package. Not a stable API.
#[doc(hidden)]
pub use store::private::copy_lent_pages;
pub use tensors::{Source, Target, Tensors};
pub use worker::{Worker, WorkerOptions, WorkerStats};

/// Installs the datasystem unless it is there, and compiles the bridge to it. It is safe to
/// repeat, and tells `progress` each step. Nothing else in this crate installs anything.
pub fn setup(progress: impl Fn(&str)) -> Result<()> {
    yr_datasystem_sys::setup(&progress)?;
    Ok(())
}
