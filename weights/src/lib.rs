//! Moves a model's weights from trainers to workers that shard it differently, with no driver.
//!
//! Each trainer [publishes](Publisher::publish) its own shards in the datasystem's store. Each
//! worker [pulls](Puller::pull) just the elements that its [`Layout`] says it holds, into the
//! tensors that it has. Nobody gathers a whole tensor, and nobody waits for a worker.
//!
//! ```
//! use ascend_tensor::{DType, Tensor, bf16};
//! use ray_ascend_weights::{Layout, Piece, PublishOptions, Publisher, PullOptions, Puller};
//!
//! let store = yr_transport::Worker::start()?;
//! let client = store.connect()?;
//!
//! // Two trainers hold a row each, in float32, and publish at the same time.
//! let train = |rank: usize, row: [f32; 2]| {
//!     let mut publisher = Publisher::new("policy", Layout::fsdp2([("w", [2, 2])], rank, 2).unwrap());
//!     let options = PublishOptions::new(rank, 2).cast(DType::BF16);
//!     publisher.publish(&client, 7, [("w", &Tensor::from_slice(&row, &[1, 2])?)], &options)
//! };
//! std::thread::scope(|scope| {
//!     let second = scope.spawn(|| train(1, [3.0, 4.0]));
//!     train(0, [1.0, 2.0]).and(second.join().unwrap())
//! })?;
//!
//! // A worker holds the second column, in bfloat16.
//! let mut layout = Layout::new();
//! layout.insert("column", [2, 1], [Piece::of("w", [2, 2]).narrow(1, 1..2)])?;
//! let mut column = Tensor::zeros(DType::BF16, &[2, 1])?;
//! let mut puller = Puller::new("policy", layout);
//! puller.pull(&client, [("column", &mut column)], &PullOptions::new().version(7))?;
//! assert_eq!(column.to_vec::<bf16>()?, [2.0, 4.0].map(bf16::from_f32));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! If the workers are paused anyway, the trainers can [send](Publisher::send) instead, while the workers
//! [receive](Puller::receive). That is quicker, and the store need not hold the model.
//!
//! Errors are the transport's, and are told apart by [their kind](yr_transport::ErrorKind).
//!
#![doc = include_str!("details.md")]

// `description` binds tensors to a layout, and `copy` carries out a plan's copies. `part` is one
// rank's share of one version in the store, and `publish` is how parts become versions. `send` moves
// a version with no parts. An `intake` takes either kind in steps. A `meeting` is how ranks make a call
// together. `coverage` and `equality` refuse what would go wrong unseen.

mod binder;
mod copy;
mod coverage;
mod description;
mod equality;
mod hosts;
mod intake;
mod json;
mod meeting;
mod names;
mod packer;
mod part;
mod publish;
mod recent;
mod routines;
mod send;

use std::fmt::Write;
use std::time::Duration;

pub use part::Stats;
pub use publish::{
    Listing, Prefetch, PublishOptions, Published, Publisher, PullOptions, Puller, Unfinished,
    WholeVersion, list, newest, withdraw,
};
pub use reshard::{Error as LayoutError, Layout, LocalTensor, ModelConfig, Piece};
pub use send::{ReceiveOptions, Route, RouteBytes, SendOptions};
use yr_transport::{Error, ErrorKind, Result};

const DEFAULT_WAIT: Duration = Duration::from_secs(600);
/// In hexadecimal, it must fit in a key of 255 bytes.
const LONGEST_NAME: usize = 100;

/// What `ray-ascend` drives the engine by, and what its benchmarks time. Not a stable API.
#[doc(hidden)]
pub mod internals {
    pub use crate::copy::{Job, check_cast, copy};
    pub use crate::description::{Binding, Description, Targets};
    pub use crate::equality::Samples;
    pub use crate::intake::{Found, Intake, Step};
    pub use crate::names::{names_like, stem};
    pub use crate::part::{Deltas, Forecast, Part, Reader, Request, Traffic, Writer, Written};
    pub use crate::routines::{Loop, ROUTINES};
    pub use crate::send::{
        Address, Failure, Means, Receiver, Receiving, Sender, Sending, Stop, Ticket, Workers,
        taken_over,
    };
    pub use reshard::Mixture;
}

/// The start of the keys of the weights of this name.
fn prefix(name: &str) -> Result<String> {
    if name.len() > LONGEST_NAME {
        return Err(invalid(format!("the name has over {LONGEST_NAME} bytes. Shorten it")));
    }
    Ok(name.bytes().fold("ra-weights-".to_owned(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    }))
}

fn invalid(problem: impl ToString) -> Error {
    ErrorKind::InvalidInput.because(problem.to_string())
}

/// The transport's advice for a full store is about plain objects.
fn if_full(error: Error, need: &str) -> Error {
    if error.kind() != ErrorKind::StoreFull {
        return error;
    }
    error.advising(format!(
        "this host's store is full, and needs room for {need}. Withdraw the weights that are no \
         longer used, or set a larger size with `start_store(size_mb=N)` or \
         `YR_DS_WORKER_ARGS=--shared_memory_size_mb=N`"
    ))
}

fn malformed(problem: impl std::fmt::Display) -> Error {
    ErrorKind::Malformed.because(format!("what is stored is damaged: {problem}. Publish it again"))
}

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
