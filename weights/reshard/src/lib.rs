//! Plans the copies that turn one sharding of a model's weights into another.
//!
//! | Word | Meaning |
//! |---|---|
//! | checkpoint's tensor | A weight under the name and shape that both sides agree on. Nobody need hold all of it |
//! | local tensor | A contiguous, row-major tensor that one process holds |
//! | [`Piece`] | A box of a checkpoint's tensor, and where it lies in a local tensor |
//! | [`Layout`] | The pieces of one process's local tensors |
//! | source, target | A process that has the weights, and one that wants them |
//!
//! The [`Planner`] sees only shapes. It knows nothing of dtypes, memory or how bytes travel.
//!
//! ```
//! use reshard::{Layout, Piece, Planner};
//!
//! // Two trainers hold half of the rows each, and a worker wants the first three columns.
//! let halves = [0, 1].map(|rank| Layout::fsdp2([("w", [4, 6])], rank, 2).unwrap());
//! let mut worker = Layout::new();
//! worker.insert("left", [4, 3], [Piece::of("w", [4, 6]).narrow(1, 0..3)])?;
//!
//! let planner = Planner::new(halves.iter().map(Layout::tensors))?;
//! let moves = planner.plan(worker.tensors(), 0)?;
//! assert_eq!(moves.len(), 2);
//! assert_eq!((moves[1].source, &moves[1].block.extent[..]), (1, &[2, 3][..]));
//! # Ok::<(), reshard::Error>(())
//! ```

mod block;
mod config;
mod layout;
mod mixture;
mod model;
mod nearest;
mod piece;
mod plan;
mod region;

pub use block::{Block, Run, View, tiles};
pub use layout::{Layout, LocalTensor};
pub use mixture::Mixture;
pub use model::ModelConfig;
pub use piece::Piece;
pub use plan::{Move, Planner};

/// One number for each axis.
pub type Dims = smallvec::SmallVec<[usize; 2]>;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A layout that makes no sense, or that cannot be filled from another. The message names the
/// tensor and the range, and says what to do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Returns an [`Error`] with this formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::Error(format!($($message)*))) };
}
use refuse;
