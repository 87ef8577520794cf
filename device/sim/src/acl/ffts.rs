//! FFTS, the device's task scheduler, as far as the datasystem uses it: for batches of copies.

use super::copy::Transfer;
use super::device;
use super::ordering::Uses;
use crate::abi::{In, OpaqueId, Out};
use crate::error::{Result, acl};
use crate::settings::SETTINGS;
use crate::state;

const LAUNCH_KINDS: [u32; 2] = [3, 4];
const DESCRIPTOR_BYTES: usize = 128;
const COPY_DESCRIPTOR: u16 = 8;
const SOURCE_OFFSET: usize = 88;
const DESTINATION_OFFSET: usize = 100;
const LENGTH_OFFSET: usize = 112;
const SYSTEM_MODULE: i32 = 0;
const PHYSICAL_CHIP_ID: i32 = 18;

/// The first words of `rtGeneralCtrl`'s array.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Launch {
    task: In<TaskInfo>,
    stream: OpaqueId,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct TaskInfo {
    queue_entry: usize,
    descriptors: In<u8>,
    descriptor_bytes: usize,
}

pub(crate) fn launch(launch: In<Launch>, words: u32, kind: u32) -> Result {
    if !LAUNCH_KINDS.contains(&kind) || words < 2 {
        return Err(failure!(acl::NOT_SUPPORTED, "the simulator lacks control type {kind}"));
    }
    let Launch { task, stream } = launch.get()?;
    let TaskInfo { descriptors, descriptor_bytes, .. } = task.get()?;
    let mut state = state::lock();
    let stream = super::queue::admit(&mut state, stream)?;
    let mut copies = Vec::new();
    for start in (0..descriptor_bytes).step_by(DESCRIPTOR_BYTES) {
        let len = descriptors.field::<u32>(start + LENGTH_OFFSET)? as usize;
        // An empty copy comes as a label.
        if len == 0 {
            continue;
        }
        let kind: u16 = descriptors.field(start)?;
        if kind != COPY_DESCRIPTOR {
            return Err(failure!(acl::NOT_SUPPORTED, "the simulator lacks descriptor type {kind}"));
        }
        let to = descriptors.field(start + DESTINATION_OFFSET)?;
        let copy =
            Transfer::check(&state, (to, len), descriptors.field(start + SOURCE_OFFSET)?, len)?;
        let is_reachable = !copy.is_pageable();
        require!(is_reachable, acl::BAD_PARAMETER, "the device cannot reach pageable memory");
        copies.push(copy);
    }
    let (reads, writes) = copies.iter().map(|copy| (copy.from.clone(), copy.to.clone())).unzip();
    state.enqueue(stream, Uses { reads, writes }, move |_| {
        copies.iter().try_for_each(Transfer::run)
    })?;
    Ok(())
}

pub(crate) fn device_info(index: i32, module: i32, item: i32, value: Out<i64>) -> Result {
    match (module, item) {
        (SYSTEM_MODULE, PHYSICAL_CHIP_ID) => {
            value.set(SETTINGS.visible[device::index(index)?].into())
        }
        _ => {
            Err(failure!(acl::NOT_SUPPORTED, "the simulator lacks item {item} of module {module}"))
        }
    }
}
