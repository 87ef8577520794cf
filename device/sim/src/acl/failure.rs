//! Stop-on-failure. It is set on a stream, and applies to that stream's whole context.

use crate::abi::OpaqueId;
use crate::error::{Error, Result};
use crate::state::State;

/// What a failed task does to its context.
#[derive(Default)]
pub(crate) enum OnFailure {
    /// Only a synchronisation of the task's stream reports it.
    #[default]
    Continue,
    Stop,
    /// A task has failed. No abort clears this.
    Stopped(Error),
}

impl State {
    pub(crate) fn stop_on_failure(&mut self, context: OpaqueId) {
        let mode = self.on_failure.entry(context).or_default();
        if matches!(mode, OnFailure::Continue) {
            *mode = OnFailure::Stop;
        }
    }

    pub(crate) fn note_failure(&mut self, context: OpaqueId, error: &Error) {
        if let Some(mode @ OnFailure::Stop) = self.on_failure.get_mut(&context) {
            *mode = OnFailure::Stopped(error.clone());
        }
    }

    /// Fails if the stream's context has stopped.
    pub(crate) fn check_running(&self, stream: OpaqueId) -> Result {
        match self.streams.get(&stream).and_then(|stream| self.on_failure.get(&stream.context)) {
            Some(OnFailure::Stopped(cause)) => {
                Err(failure!(cause.code, "the context has stopped, since {}", cause.text))
            }
            _ => Ok(()),
        }
    }
}
