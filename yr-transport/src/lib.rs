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
//!
#![doc = include_str!("details.md")]

// `put`, `draft`, `get`, `many`, `rows`, `open` and `read` are the calls. They turn tensors into bytes
// (`format`), move those with `copy` or `device`, and keep them under keys in a datasystem worker
// (`store`). `remote` and `relay` bring them from other hosts.

mod client;
mod copy;
mod device;
mod draft;
mod error;
mod format;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod get;
mod greeting;
mod handle;
mod many;
mod names;
mod open;
mod owner;
mod put;
mod read;
mod relay;
mod remote;
mod rows;
mod stats;
mod store;
mod tensors;
#[cfg(test)]
mod testing;
mod worker;
mod writable;

pub use client::Client;
pub use draft::Draft;
pub use error::{Error, ErrorKind, Result, Shortfall};
pub use get::Description;
pub use greeting::silent_workers;
pub use handle::Handle;
pub use open::{Arrangement, OpenObject};
pub use owner::Owner;
pub use put::{Format, PutOptions};
pub use rows::{Ragged, Row, Selection};
pub use stats::Stats;
pub use store::local::StoreStats;
pub use store::options::ClientOptions;
pub use store::values::{LeasedValue, Values};
pub use store::worker_info::WorkerInfo;
pub use tensors::{Source, Target, Tensors};
pub use worker::{Worker, WorkerOptions, WorkerStats};

/// For a language runtime that forks, or that finalizes ACL by itself, as Python with torch_npu does.
pub mod hooks {
    pub use crate::device::offers::freeze_offers;
    pub use crate::store::private::copy_lent_pages;
}

/// Installs the datasystem unless it is there, and compiles the bridge to it. It is safe to
/// repeat, and tells `progress` each step. Nothing else in this crate installs anything.
pub fn setup(progress: impl Fn(&str)) -> Result<()> {
    yr_datasystem_sys::setup(&progress)?;
    Ok(())
}
