//! Collectives for Huawei Ascend NPUs, on HCCL.
//!
//! Each process opens a device, meets the others, and calls the same operations in the same order:
//!
//! ```no_run
//! use ascend_tensor::{Device, DeviceIndex, Tensor};
//! use hccl::{Communicator, Options, ReduceOp, TcpRendezvous};
//!
//! let device = Device::open(DeviceIndex(0))?;
//! let mut rendezvous = TcpRendezvous::from_env()?;
//! let communicator = Communicator::new(device, &mut rendezvous, &Options::new())?;
//!
//! let mut ones = device.upload(&Tensor::from_slice(&[1.0f32; 4], &[4])?)?;
//! communicator.all_reduce(&mut ones, ReduceOp::Sum)?;
//! assert_eq!(ones.to_vec::<f32>()?, [communicator.world_size() as f32; 4]);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Arguments are checked before anything is queued, every wait has a deadline, and a buffer stays
//! alive for as long as the device may use it. [`Communicator`] has the rules.
//!
#![doc = include_str!("details.md")]

// An operation (`ops`) checks its arguments against a `plan`, which writes the raw calls down as a
// `program`. The `endpoint` runs that on its stream, and its comment tells what follows a failure.

mod background;
mod buffer;
mod check;
mod chip;
mod communicator;
mod create;
mod endpoint;
mod error;
mod gate;
mod handshake;
mod library;
mod ops;
mod options;
mod plan;
mod program;
mod raw;
mod reduce_op;
mod rendezvous;
mod root_info;
mod work;

pub use ascend_tensor;
pub use communicator::Communicator;
pub use error::{Error, ErrorKind, Result};
pub use ops::Transfer;
pub use options::Options;
pub use reduce_op::ReduceOp;
pub use rendezvous::{Rendezvous, RendezvousError, TcpRendezvous};
pub use root_info::RootInfo;
pub use work::{Blocking, Mode, Queued, Work};
