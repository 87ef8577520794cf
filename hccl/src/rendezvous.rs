//! How ranks find each other before they have a communicator.

mod server;
mod tcp;
mod wire;

use std::time::Duration;

pub use tcp::TcpRendezvous;

/// A way for all ranks of a new communicator to swap short messages.
///
/// [`Communicator::new`](crate::Communicator::new) makes three rounds of it, and needs it no more
/// once it has returned on every rank.
pub trait Rendezvous {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Sends `message`, which is a few kilobytes at most, and returns every rank's in rank order.
    ///
    /// Each call is a new round, and must not return an earlier round's or attempt's messages.
    /// It gives up after `timeout`, with [`RendezvousError::Missing`].
    fn all_gather(
        &mut self,
        message: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, RendezvousError>;
}

/// Why a round of a [`Rendezvous`] failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RendezvousError {
    /// These ranks had not come when the time was up.
    #[error(
        "missing ranks {0:?}. Check that they are running and use the same address or group \
         name, or raise the timeout"
    )]
    Missing(Vec<usize>),
    /// Anything else: the cause, and what to do next.
    #[error("{0}")]
    Failed(String),
}
