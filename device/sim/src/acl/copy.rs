//! Copies and fills.

use super::block::{Origin, Place, Span};
use super::ordering::Uses;
use super::queue;
use crate::abi::OpaqueId;
use crate::error::{Result, acl};
use crate::monitor;
use crate::settings::{Quirk, SETTINGS};
use crate::state::{self, State};

/// The `aclrtMemcpyKind` that leaves the direction to the runtime.
const INFERRED: u32 = 4;
const ON_DEVICE: u32 = 3;
const MOST_WIDTH: usize = 5_000_000;
const MOST_HEIGHT: usize = 5 << 20;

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
        for span in [&copy.to, &copy.from] {
            require!(
                !matches!(span.block.origin, Origin::Registered(owner) if owner != device),
                acl::BAD_PARAMETER,
                "the host memory is registered with another device than {device}"
            );
        }
        Ok(copy)
    }

    /// The kind that describes this copy, from 0 (host to host) to 3 (device to device).
    pub(super) fn kind(&self) -> u32 {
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

    /// For any call but a queued copy that is stated to be from device to device.
    pub(super) fn check_no_peers_memory(&self) -> Result {
        let is_peers = |span: &Span| span.block.import().is_some_and(|import| import.is_from_peer);
        require!(
            !is_peers(&self.to) && !is_peers(&self.from),
            acl::BAD_PARAMETER,
            "memory that is imported from another device takes only queued device-to-device copies"
        );
        Ok(())
    }

    /// Reports what the host's own copy would do to queued work.
    pub(super) fn check_host_access(&self, state: &State) {
        state.check_host_access(&self.from, "reads", false);
        state.check_host_access(&self.to, "writes", true);
    }

    /// Fails if its memory was imported, and the exporter has closed it or died.
    pub(crate) fn run(&self) -> Result {
        let sides = [&self.to.block, &self.from.block];
        let is_registered = sides.iter().any(|side| matches!(side.origin, Origin::Registered(_)));
        monitor::count_copy(self.kind(), is_registered, self.to.len as u64);
        self.to.copy_from(&self.from);
        if is_registered {
            self.to.garble(Quirk::GarbledRegistered);
        } else if self.from.block.import().is_some() {
            self.to.garble(Quirk::GarbledIpc);
        }
        if sides.iter().filter_map(|side| side.import()).all(|import| import.is_alive()) {
            return Ok(());
        }
        self.to.spoil();
        match SETTINGS.has(Quirk::SilentIpcLoss) {
            true => Ok(()),
            false => Err(failure!(acl::DMA_FAULT, "the exporter has taken its memory away")),
        }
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
        monitor::report(&error.text);
    }
    copy.check_no_peers_memory()?;
    copy.check_host_access(&state);
    drop(state);
    copy.run()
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
    if kind != ON_DEVICE {
        copy.check_no_peers_memory()?;
    }
    require!(copy.kind() != 0, acl::NOT_SUPPORTED, "a host-to-host copy cannot be queued");
    if SETTINGS.has(Quirk::AlignedCopies) && !(to | from).is_multiple_of(64) {
        return Err(failure!(acl::BAD_PARAMETER, "an address is not aligned"));
    }
    let uses = Uses::new(&[&copy.from], &[&copy.to]);
    let is_pageable = copy.is_pageable();
    let is_strided = monitor::current_call().function == "aclrtMemcpy2dAsync";
    state.enqueue(stream, uses, move |_| {
        copy.run()?;
        if is_strided {
            copy.to.garble(Quirk::GarbledStrided);
        }
        Ok(())
    })?;
    if is_pageable {
        let end = state.mark(stream);
        queue::wait(&mut state, &end, None)?;
    }
    Ok(())
}

/// One side of `aclrtMemcpy2dAsync`.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) start: usize,
    pub(crate) pitch: usize,
}

/// Each row is a task, as it is between two places on a device.
pub(crate) fn queued_rows(
    [to, from]: [Rows; 2],
    width: usize,
    height: usize,
    kind: u32,
    stream: OpaqueId,
) -> Result {
    require!((1..=MOST_WIDTH).contains(&width), acl::BAD_PARAMETER, "the width is {width}");
    require!((1..=MOST_HEIGHT).contains(&height), acl::BAD_PARAMETER, "the height is {height}");
    require!(width <= to.pitch.min(from.pitch), acl::BAD_PARAMETER, "a pitch is below the width");
    require!((1..=3).contains(&kind), acl::NULL_POINTER, "a strided copy cannot be of kind {kind}");
    if kind == ON_DEVICE && SETTINGS.has(Quirk::NoStridesWithin) {
        return Err(failure!(acl::BAD_PARAMETER, "a strided copy needs the host on one side"));
    }
    (0..height).try_for_each(|row| {
        let [to, from] = [to, from].map(|side| side.start + row * side.pitch);
        queued(to, width, from, width, kind, stream)
    })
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
