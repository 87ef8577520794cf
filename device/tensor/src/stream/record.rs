//! The record of one piece of queued work.

use std::ops::{Add, Range, Sub};
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ascend_acl_sys as sys;

use crate::memory::Memory;
use crate::runtime::call;
use crate::{Device, Error, Event, Result, Tensor};

/// Holds the memory of one piece of work, from its submission until it is retired.
pub(super) struct WorkRecord {
    /// Recorded behind the work, so it fires when the work has ended.
    pub(super) event: RawEvent,
    pub(super) operation: &'static str,
    pub(super) timeout: Duration,
    pub(super) deadline: Instant,
    pub(super) tasks: Tasks,
    pub(super) accesses: Vec<Access>,
    /// Work on other streams that this waits for. If that fails, so does this.
    pub(super) after: Vec<Event>,
    /// Asked once, after `event` has fired and while `accesses` still holds the memory.
    pub(super) verdict: Option<Verdict>,
}

pub(super) type Verdict = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// How many of a stream's places some work takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Tasks {
    pub(super) sure: usize,
    /// How many more it may take, in a library's unusual modes.
    pub(super) doubtful: usize,
}

impl Add for Tasks {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { sure: self.sure + other.sure, doubtful: self.doubtful + other.doubtful }
    }
}

impl Sub for Tasks {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { sure: self.sure - other.sure, doubtful: self.doubtful - other.doubtful }
    }
}

pub(super) struct Access {
    pub(super) memory: Arc<Memory>,
    pub(super) addresses: Range<usize>,
    pub(super) reads: bool,
    pub(super) writes: bool,
    /// The work leaves some of these addresses as they are, so it does not make them all defined.
    pub(super) is_partial: bool,
}

impl Access {
    pub(super) fn new(tensor: &Tensor, addresses: Range<usize>, reads: bool, writes: bool) -> Self {
        Self { memory: Arc::clone(tensor.memory()), addresses, reads, writes, is_partial: false }
    }
}

impl WorkRecord {
    pub(super) fn timed_out(&self) -> Error {
        Error::TimedOut { operation: self.operation, timeout: self.timeout }
    }
}

/// An ACL event that can be recorded again and again.
pub(super) struct RawEvent {
    device: Device,
    pub(super) raw: sys::aclrtEvent,
}

impl RawEvent {
    pub(super) fn new(device: Device) -> Result<Self> {
        let _context = device.bind()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live variable.
        unsafe {
            call!(device.acl(), aclrtCreateEventExWithFlag(&mut raw, sys::ACL_EVENT_SYNC as u32))
        }?;
        Ok(Self { device, raw })
    }

    /// The caller has bound the device's context.
    pub(super) fn has_fired(&self) -> Result<bool> {
        let mut status = sys::aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY;
        // SAFETY: the event is live, and the pointer is to a live status.
        unsafe { call!(self.device.acl(), aclrtQueryEventStatus(self.raw, &mut status)) }?;
        Ok(status == sys::aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        let Ok(_context) = self.device.bind() else { return };
        // SAFETY: the event is ours, and may be destroyed even while it is pending.
        let _ = unsafe { self.device.acl().aclrtDestroyEvent(self.raw) };
    }
}
