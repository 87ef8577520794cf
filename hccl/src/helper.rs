//! Making a call that may block for minutes, on a thread that can be left behind.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ascend_tensor::Device;

use crate::{Error, ErrorKind, Result};

/// How often a waiting thread looks for a reason to give up.
pub(crate) const POLL: Duration = Duration::from_millis(5);

pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    // Further ahead than any process lives, and within what an `Instant` holds.
    Instant::now() + timeout.min(Duration::from_secs(1 << 32))
}

/// Dropping it abandons the call, whose result is then dropped whenever it comes.
pub(crate) struct Helper<T> {
    result: Receiver<Result<T>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Helper<T> {
    /// Runs `call` in the context of `device`.
    pub(crate) fn spawn(
        device: Device,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let (sender, result) = mpsc::sync_channel(1);
        let run = move || {
            drop(sender.send(device.bind().map_err(Error::from).and_then(|_context| call())))
        };
        // HCCL is written for C's default stack, which is four times Rust's.
        let thread =
            thread::Builder::new().name("hccl-helper".to_owned()).stack_size(8 << 20).spawn(run);
        let thread = thread.map_err(|cause| {
            Error::new(
                ErrorKind::Runtime,
                format!("cannot start a thread: {cause}. Raise the process's limits"),
            )
        })?;
        Ok(Self { result, thread: Some(thread) })
    }

    /// The call's result, or `None` if it is still running after `timeout`.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Option<Result<T>> {
        let result = match self.result.recv_timeout(timeout) {
            Ok(result) => result,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => {
                Err(Error::new(ErrorKind::Runtime, "the thread that calls HCCL panicked"))
            }
        };
        drop(self.thread.take().map(JoinHandle::join));
        Some(result)
    }
}
