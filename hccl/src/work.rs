//! Queued operations, and the choice between waiting for one and returning at once.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use ascend_tensor::Event;

use crate::endpoint::{Identity, UNLISTED};
use crate::{Error, Result};

/// A queued operation. Poll it, wait for it, or await it on any executor.
///
/// It only observes: the operation runs on, and keeps its buffers, if this is dropped or forgotten.
/// A failure poisons the communicator, so the next call reports it too.
#[derive(Clone, Debug)]
pub struct Work {
    pub(crate) event: Event,
    pub(crate) operation: &'static str,
    pub(crate) identity: Arc<Identity>,
}

impl Work {
    /// Whether the operation is done, without waiting for it. One that failed or is overdue is an
    /// error, which is returned only once HCCL has been stopped.
    pub fn is_done(&self) -> Result<bool> {
        self.event.is_done().map_err(|cause| self.explain(cause))
    }

    /// Blocks until the operation is done, or fails at the deadline that it was queued with.
    ///
    /// One that was queued behind eight or more unfinished ones may be reported only together with
    /// later operations, and then waits for those too.
    pub fn wait(&self) -> Result<()> {
        self.identity.wait(self.operation, &self.event).map_err(|cause| self.explain(cause))
    }

    /// Like [`wait`](Self::wait), but returns `false` after `timeout`, and leaves it running.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let _wait = (timeout > UNLISTED).then(|| self.identity.begin_wait(self.operation));
        self.event.wait_timeout(timeout).map_err(|cause| self.explain(cause))
    }

    /// The operation's end, for another stream to wait for.
    pub fn event(&self) -> &Event {
        &self.event
    }

    fn explain(&self, cause: ascend_tensor::Error) -> Error {
        Error::from(cause)
            .during(format_args!("{} on {}", self.operation, self.identity))
            .advising_recovery(&self.event)
    }
}

impl Future for Work {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.event).poll(context).map_err(|cause| self.explain(cause))
    }
}

/// What a [`Communicator`](crate::Communicator)'s operations do once they are queued.
pub trait Mode: sealed::Sealed {
    /// What they return.
    type Output;

    /// Turns an operation that has just been queued into what the caller gets.
    #[doc(hidden)]
    fn finish(work: Work) -> Result<Self::Output>;
}

/// Operations return when they are done. This is the default.
#[derive(Clone, Copy, Debug)]
pub enum Blocking {}

/// Operations return a [`Work`]. See [`Communicator::queued`](crate::Communicator::queued).
#[derive(Clone, Copy, Debug)]
pub enum Queued {}

impl Mode for Blocking {
    type Output = ();

    fn finish(work: Work) -> Result<()> {
        work.wait()
    }
}

impl Mode for Queued {
    type Output = Work;

    fn finish(work: Work) -> Result<Work> {
        Ok(work)
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Blocking {}
    impl Sealed for super::Queued {}
}
