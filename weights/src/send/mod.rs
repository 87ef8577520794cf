//! Sends a version from trainers to workers that call at the same time, through a bounded window.
//!
//! Each worker listens, and each trainer opens a [`link`] to each worker for one call. Only small
//! [messages](message) cross it. Each link has a thread on both sides, its *lane*, so no worker waits
//! for another's bytes.
//!
//! 1. The trainers agree on an id for the call, and each *offers* that to every worker.
//! 2. A worker that has every trainer's offer [plans](plan), and *orders* its elements. From here on
//!    it asks, and the trainer answers.
//! 3. It accepts the call, or refuses it. The trainer holds it at a [`gate`] until the other workers
//!    have come as far, so that one refusal fails the call before anyone writes.
//! 4. It opens the best of the [`routes`], asks for its elements a [slot](slots) at a time and a few
//!    ahead, and writes them. If the route breaks, it starts over on the next.
//! 5. Each trainer *confirms* the call. The worker then has the version, and says so. Or it goes back
//!    to step 2, for more of the model.
//!
//! These hold wherever a process dies or is frozen:
//!
//! - A worker's version comes from the offers of one id, whose trainers were all alive and in their
//!   call after its last byte had arrived. A link ends with its call, so nothing is left over.
//! - A trainer writes a slot's memory only when the worker asks for that, and the worker reads it only
//!   between the answer and its next request for that memory.
//! - A worker that is lost or late fails only its own lanes.
//!
//! [`driverless`] finds the other processes through the store. A driver can introduce them instead.

mod arrivals;
mod directory;
mod driverless;
mod gate;
mod lanes;
mod link;
mod message;
mod options;
mod plan;
mod receiver;
mod routes;
mod sender;
mod slots;
mod visit;
mod watch;

use std::fmt;
use std::time::{Duration, Instant};

pub use arrivals::taken_over;
use ascend_tensor::{Device, Tensor};
pub(crate) use driverless::{ReceivingSide, SendingSide};
pub use link::Address;
pub use message::{Failure, Ticket};
pub use options::{ReceiveOptions, SendOptions};
pub(crate) use receiver::Portion;
pub use receiver::{Receiver, Receiving};
pub use routes::{Route, RouteBytes};
pub use sender::{Sender, Sending, Stop, Workers};
pub(crate) use visit::Visit;
use yr_transport::Client;

use crate::Result;

/// How long a process that fails stays to tell the other side, if that has yet to make its call.
const TIME_TO_TELL: Duration = Duration::from_secs(2);

/// What a call has to work with, on either side.
#[derive(Clone, Copy)]
pub struct Means<'a> {
    /// Gives this host's store. It is called only if a route needs that.
    pub store: &'a (dyn Fn() -> Result<Client> + Sync),
    /// An NPU through which even CPU tensors go by HCCL, however many ranks there are.
    pub hccl_device: Option<Device>,
    /// How long the other side may take to come, and then for each of its steps.
    pub wait: Duration,
    /// When the whole call ends, even if bytes are moving.
    pub deadline: Option<Instant>,
}

impl Means<'_> {
    /// Runs `work` with those of a call that no driver arranges.
    pub(crate) fn of<T>(client: &Client, wait: Duration, work: impl FnOnce(Means) -> T) -> T {
        let store = || Ok(client.clone());
        work(Means { store: &store, hccl_device: None, wait, deadline: client.deadline() })
    }

    /// The NPU that holds the routes' buffers.
    fn device<'t>(&self, mut tensors: impl Iterator<Item = &'t Tensor>) -> Option<Device> {
        self.hccl_device.or_else(|| tensors.find_map(Tensor::device))
    }
}

impl fmt::Debug for Means<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Means").field("wait", &self.wait).finish_non_exhaustive()
    }
}
