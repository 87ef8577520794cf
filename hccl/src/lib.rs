//! Collectives for Huawei Ascend NPUs, on HCCL.
//!
//! Each process opens a device, meets the others, and calls the same operations in the same order:
//!
//! ```no_run
//! use ascend_tensor::{Device, DeviceIndex, Tensor};
//! use hccl::{Communicator, Options, ReduceOp, TcpRendezvous};
//!
//! let device = Device::open(DeviceIndex(0))?;
//! let group = Communicator::new(device, &mut TcpRendezvous::from_env()?, &Options::new())?;
//!
//! let mut ones = device.upload(&Tensor::from_slice(&[1.0f32; 4], &[4])?)?;
//! group.all_reduce(&mut ones, ReduceOp::Sum)?;
//! assert_eq!(ones.to_vec::<f32>()?, [group.world_size() as f32; 4]);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Arguments are checked before anything is queued, every wait has a deadline, and a buffer stays
//! alive for as long as the device may use it. [`Communicator`] has the rules.

mod background;
mod check;
mod chip;
mod communicator;
mod create;
mod error;
mod group;
mod handle;
mod library;
mod meeting;
mod ops;
mod options;
mod plan;
mod program;
mod reduce_op;
mod rendezvous;
mod work;

pub use ascend_tensor;
pub use communicator::Communicator;
pub use create::RootInfo;
pub use error::{Error, ErrorKind, Result};
pub use ops::Transfer;
pub use options::Options;
pub use reduce_op::ReduceOp;
pub use rendezvous::{Rendezvous, RendezvousError, TcpRendezvous};
pub use work::{Blocking, Mode, Queued, Work};
