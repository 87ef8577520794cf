//! Copies and fills.

use super::block::{Place, Span};
use super::ordering::Uses;
use super::queue;
use crate::abi::{In, OpaqueId, Out};
use crate::error::{Result, acl};
use crate::settings::{Quirk, SETTINGS};
use crate::state::{self, State};

/// The `aclrtMemcpyKind` that leaves the direction to the runtime.
const INFERRED: u32 = 4;

pub(crate) struct Transfer {
    pub(crate) to: Span,
    pub(crate) from: Span,
}

impl Transfer {
    pub(crate) fn check(
        state: &State,
        (to, room): (usize, usize),
        from: usize,
        len: usize,
    ) -> Result<Self> {
        let device = state.context()?.device;
        require!(len <= room, acl::BAD_PARAMETER, "{len} bytes don't fit the stated {room}");
        let copy = Self { to: state.resolve(to, len)?, from: state.resolve(from, len)? };
        require!(!copy.to.overlaps(&copy.from), acl::BAD_PARAMETER, "the two ranges overlap");
        let other = match (copy.to.block.place, copy.from.block.place) {
            (Place::Device(a), Place::Device(b)) if a == device => b,
            (Place::Device(a), Place::Device(b)) if b == device => a,
            (Place::Device(owner), _) | (_, Place::Device(owner)) => {
                require!(
                    owner == device,
                    acl::BAD_PARAMETER,
                    "the memory is on device {owner}, but the current device is {device}"
                );
                device
            }
            _ => device,
        };
        require!(
            other == device || state.devices[device].peers.contains(&other),
            acl::BAD_PARAMETER,
            "device {device} has no peer access to device {other}"
        );
        Ok(copy)
    }

    /// The kind that describes this copy, from 0 (host to host) to 3 (device to device).
    fn kind(&self) -> u32 {
        let is_device = |span: &Span| matches!(span.block.place, Place::Device(_));
        2 * u32::from(is_device(&self.from)) + u32::from(is_device(&self.to))
    }

    fn check_kind(&self, kind: u32) -> Result {
        const NAMES: [&str; 4] =
            ["host to host", "host to device", "device to host", "device to device"];
        let stated = match kind {
            0..=3 => kind,
            INFERRED => self.kind(),
            5 => 1,
            6 | 7 => 3,
            _ => return Err(misuse!(acl::BAD_PARAMETER, "{kind} is no kind of copy")),
        };
        let [stated, actual] = [stated, self.kind()].map(|kind| NAMES[kind as usize]);
        require!(stated == actual, acl::BAD_PARAMETER, "the kind is {stated}, the copy {actual}");
        Ok(())
    }

    pub(crate) fn is_pageable(&self) -> bool {
        [&self.to, &self.from].iter().any(|span| span.block.place == Place::Pageable)
    }

    pub(crate) fn run(&self) {
        self.to.copy_from(&self.from);
    }
}

/// Synchronises with no stream.
pub(crate) fn blocking(to: usize, room: usize, from: usize, len: usize, kind: u32) -> Result {
    if len == 0 {
        return Ok(());
    }
    let state = state::lock();
    let copy = Transfer::check(&state, (to, room), from, len)?;
    // CANN goes by the addresses here, so a wrong kind works, and is still a bug.
    if let Err(error) = copy.check_kind(kind) {
        crate::monitor::report(&error.text);
    }
    state.check_host_access(&copy.from, "reads", false);
    state.check_host_access(&copy.to, "writes", true);
    drop(state);
    copy.run();
    Ok(())
}

pub(crate) fn queued(
    to: usize,
    room: usize,
    from: usize,
    len: usize,
    kind: u32,
    stream: OpaqueId,
) -> Result {
    if len == 0 {
        return Ok(());
    }
    let mut state = state::lock();
    let stream = queue::admit(&mut state, stream)?;
    let copy = Transfer::check(&state, (to, room), from, len)?;
    copy.check_kind(kind)?;
    require!(copy.kind() != 0, acl::NOT_SUPPORTED, "a host-to-host copy cannot be queued");
    if SETTINGS.has(Quirk::AlignedCopies) && !(to | from).is_multiple_of(64) {
        return Err(failure!(acl::BAD_PARAMETER, "an address is not aligned"));
    }
    let uses = Uses::new(&[&copy.from], &[&copy.to]);
    let is_pageable = copy.is_pageable();
    state.enqueue(stream, uses, move |_| {
        copy.run();
        Ok(())
    })?;
    if is_pageable {
        let end = state.mark(stream);
        queue::wait(&mut state, &end, None)?;
    }
    Ok(())
}

/// The arrays of `aclrtMemcpyBatch`.
pub(crate) struct Batch {
    pub(crate) to: In<usize>,
    pub(crate) room: In<usize>,
    pub(crate) from: In<usize>,
    pub(crate) len: In<usize>,
    pub(crate) count: usize,
}

pub(crate) fn batch(batch: Batch, attributes: In<u8>, failed: Out<usize>) -> Result {
    failed.set(usize::MAX)?;
    attributes.get()?;
    require!(batch.count > 0, acl::BAD_PARAMETER, "the batch is empty");
    for index in 0..batch.count {
        let entry = |array: In<usize>| array.field(index * size_of::<usize>());
        let (to, from) = (entry(batch.to)?, entry(batch.from)?);
        blocking(to, entry(batch.room)?, from, entry(batch.len)?, INFERRED)
            .or_else(|error| failed.set(index).and(Err(error)))?;
    }
    Ok(())
}

pub(crate) fn fill(to: usize, room: usize, value: i32, len: usize, on: Option<OpaqueId>) -> Result {
    let mut state = state::lock();
    let device = state.context()?.device;
    require!(len <= room, acl::BAD_PARAMETER, "{len} bytes don't fit the stated {room}");
    if len == 0 {
        return Ok(());
    }
    let span = match state.resolve(to, len)? {
        span if span.block.place == Place::Pinned => span,
        _ => state.resolve_on(device, to, len)?,
    };
    let Some(stream) = on else {
        state.check_host_access(&span, "writes", true);
        drop(state);
        span.fill(value as u8);
        return Ok(());
    };
    let stream = queue::admit(&mut state, stream)?;
    state.enqueue(stream, Uses::new(&[], &[&span]), move |_| {
        span.fill(value as u8);
        Ok(())
    })?;
    Ok(())
}
