//! The raw streams behind one [`Stream`](super::Stream).
//!
//! ACL says whether work succeeded only to a synchronisation that has emptied its raw stream. If
//! later work were on that stream too, the answer would have to wait for it. So work that is queued
//! behind unfinished work gets a raw stream, or *lane*, of its own, and an event keeps the order.
//! When no more lanes may be made, work joins the newest, and is judged together with all on it.

use std::collections::VecDeque;
use std::ptr;

use ascend_acl_sys as sys;

use crate::runtime::call;
use crate::{Device, Result};

/// A raw stream with work that has not been judged yet.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub(super) stream: sys::aclrtStream,
    /// The number of its last work, which may still be in its launch.
    pub(super) last: u64,
}

/// Every method that is given a device needs that device's context to be bound.
#[derive(Default)]
pub(super) struct Lanes {
    /// Oldest first.
    busy: VecDeque<Lane>,
    idle: Vec<sys::aclrtStream>,
    most: usize,
}

impl Lanes {
    /// Makes the first lane. The others, up to `most` in all, are made when they are needed.
    pub(super) fn new(device: Device, most: usize) -> Result<Self> {
        Ok(Self { busy: VecDeque::new(), idle: vec![create(device)?], most })
    }

    /// Chooses the raw stream for work `number`. Also says whether that must first be made to wait
    /// for the work before it.
    pub(super) fn assign(&mut self, device: Device, number: u64) -> (sys::aclrtStream, bool) {
        // If the device has run out of streams, sharing one only delays the answer.
        let make = || (self.busy.len() < self.most).then(|| create(device).ok()).flatten();
        if let Some(stream) = self.idle.pop().or_else(make) {
            self.busy.push_back(Lane { stream, last: number });
            return (stream, self.busy.len() > 1);
        }
        // None is idle and there is at least one, so there is a newest.
        let newest = self.busy.len() - 1;
        self.busy[newest].last = number;
        (self.busy[newest].stream, false)
    }

    pub(super) fn oldest(&self) -> Option<Lane> {
        self.busy.front().copied()
    }

    /// Frees the oldest lane for other work, once all on it has succeeded.
    pub(super) fn release_oldest(&mut self) {
        self.idle.extend(self.busy.pop_front().map(|lane| lane.stream));
    }

    /// Discards all work, newest first, since emptying a lane lets the next one begin.
    pub(super) fn abort(&self, device: Device) -> Result<()> {
        // SAFETY: the streams live until `destroy`.
        let abort = |lane: &Lane| unsafe { call!(device.acl(), aclrtStreamAbort(lane.stream)) };
        self.busy.iter().rev().map(abort).fold(Ok(()), Result::and)
    }

    /// # Safety
    /// Every lane is empty or has been aborted, and no launch is under way.
    pub(super) unsafe fn destroy(self, device: Device) {
        for stream in self.busy.iter().map(|lane| lane.stream).chain(self.idle) {
            // SAFETY: the stream is ours, and the caller's promise.
            let _ = unsafe { device.acl().aclrtDestroyStreamForce(stream) };
        }
    }
}

fn create(device: Device) -> Result<sys::aclrtStream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the pointer is to a live variable.
    unsafe { call!(device.acl(), aclrtCreateStream(&mut stream)) }?;
    Ok(stream)
}
