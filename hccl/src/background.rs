//! HCCL's blocking calls cannot be cancelled, so they run on a thread that can be abandoned.

use std::thread;
use std::time::Duration;

use ascend_tensor::Device;

use crate::{Error, ErrorKind, Result};

/// How often a waiting thread looks for a reason to give up.
pub(crate) const POLL: Duration = Duration::from_millis(5);

/// Dropping it abandons the call, whose result is then dropped whenever it comes.
pub(crate) struct BackgroundCall<T>(deadline::Call<Result<T>>);

impl<T: Send + 'static> BackgroundCall<T> {
    /// Runs `call` in the context of `device`.
    pub(crate) fn start(
        device: Device,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let call = move || device.bind().map_err(Error::from).and_then(|_context| call());
        // HCCL is written for C's default stack, which is four times Rust's.
        let thread = thread::Builder::new().name("hccl-call".to_owned()).stack_size(8 << 20);
        deadline::Call::start(thread, call).map(Self).map_err(thread_failure)
    }

    /// The call's result, or `None` if it is still running after `timeout`.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Option<Result<T>> {
        match self.0.wait_and_join(timeout) {
            Err(deadline::Error::TimedOut) => None,
            result => Some(result.map_err(thread_failure).flatten()),
        }
    }
}

fn thread_failure(error: deadline::Error) -> Error {
    Error::new(ErrorKind::Runtime, error.to_string())
}
