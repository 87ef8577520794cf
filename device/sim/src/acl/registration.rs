//! Pinning host memory that the caller already has.

use std::io;
use std::os::fd::AsRawFd;

use super::block::{Block, Origin, Place, overlap};
use crate::error::{Result, acl};
use crate::settings::{Quirk, SETTINGS};
use crate::state;

const PAGE: usize = 4096;
const MAPPED: u32 = 0x2;
const PINNED: u32 = 0x1000_0000;

pub(crate) fn register(address: usize, size: usize, flags: u32) -> Result {
    let mut state = state::lock();
    let device = state.context()?.device;
    require!(size > 0, acl::BAD_PARAMETER, "the size is 0");
    require!(address.is_multiple_of(PAGE), acl::BAD_PARAMETER, "{address:#x} starts no page");
    require!(
        flags != 0 && flags & !(MAPPED | PINNED) == 0,
        acl::BAD_PARAMETER,
        "bad flags {flags:#x}"
    );
    if flags != PINNED {
        return Err(failure!(acl::NOT_SUPPORTED, "the simulator maps no memory for kernels"));
    }
    require!(!has_old_kernel(), acl::BAD_PARAMETER, "kernels before 5.19 take only pinned memory");
    match (has_memory(address), SETTINGS.has(Quirk::RecordedOnly)) {
        (false, false) => {
            return Err(failure!(acl::BAD_PARAMETER, "{address:#x} has no memory to pin"));
        }
        (true, true) => {
            return Err(misuse!(
                acl::BAD_PARAMETER,
                "the range is only recorded, so a copy may go wrong"
            ));
        }
        _ => (),
    }
    require!(
        !matches!(state.resolve(address, 0)?.block.place, Place::Device(_)),
        acl::BAD_PARAMETER,
        "{address:#x} is device memory"
    );
    let wanted = address..address.saturating_add(size);
    let last = state.allocations.range(..wanted.end).next_back();
    let last = last.map(|(_, last)| &last.block);
    if let Some(last) =
        last.filter(|last| overlap(&(last.address..last.address + last.size), &wanted))
    {
        // CANN 8.5 and 9.0 don't check this, and the first to unregister then does so for both.
        let is_registered = matches!(last.origin, Origin::Registered(_));
        require!(
            !is_registered,
            acl::ALREADY_REGISTERED,
            "some of the range is registered already"
        );
        return Err(failure!(acl::ALREADY_REGISTERED, "some of the range is pinned already"));
    }
    state.add_allocation(Block::registered(address, size, device)?);
    Ok(())
}

pub(crate) fn unregister(address: usize) -> Result {
    let mut state = state::lock();
    let device = state.context()?.device;
    let whole = state.starting_at(address);
    let whole =
        whole.filter(|one| matches!(one.block.origin, Origin::Registered(by) if by == device));
    let whole = whole.ok_or_else(|| {
        misuse!(acl::NOT_REGISTERED, "{address:#x} starts no range that device {device} registered")
    })?;
    state.remove_allocation(&whole, "unregisters");
    Ok(())
}

fn has_memory(address: usize) -> bool {
    let Ok((_reader, writer)) = io::pipe() else { return true };
    // SAFETY: the kernel checks the address. A sanitizer would object to libc's `write` of it.
    unsafe { libc::syscall(libc::SYS_write, writer.as_raw_fd(), address, 1_usize) == 1 }
}

fn has_old_kernel() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers = release.split(['.', '-']).take(2).map(|number| number.parse().unwrap_or(0));
    numbers.lt([5u32, 19])
}
