//! The raw calls of one piece of work, for a library that makes them on a thread of its own.

use std::ffi::c_void;

use ascend_acl_sys as sys;

use crate::runtime::call;
use crate::{Device, Result};

/// A launch that is under way. See [`Submission::launch_anywhere`](super::Submission).
#[derive(Debug)]
pub struct RawLaunch {
    pub(super) device: Device,
    pub(super) stream: sys::aclrtStream,
    pub(super) event: sys::aclrtEvent,
    pub(super) may_block: bool,
}

// SAFETY: any thread that has bound the device's context may use its streams and events.
unsafe impl Send for RawLaunch {}

/// Shows that a launch was finished.
#[derive(Debug)]
pub struct Launched(());

impl RawLaunch {
    /// The raw `aclrtStream`.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// Whether the work may not fit in the stream. A call then blocks, with no deadline, until
    /// there is room or the stream is aborted.
    pub fn may_block(&self) -> bool {
        self.may_block
    }

    /// Marks the end of the work.
    ///
    /// # Safety
    /// This thread has bound the device's context. The closure that was given this launch is still
    /// running, or the stream has been abandoned.
    pub unsafe fn finish(self) -> Result<Launched> {
        // SAFETY: the caller's promise keeps the stream and the event alive.
        unsafe { call!(self.device.acl(), aclrtRecordEvent(self.event, self.stream)) }?;
        Ok(Launched(()))
    }
}
