//! Devices. They stay open for good, so C knows them by a number and frees nothing.

use std::ffi::c_char;

use ascend_tensor::{Device, DeviceIndex, PhysicalId};

use crate::arguments::{Extensible, answer, describe};
use crate::status::{Error, Result, guard, ray_ascend_status};

/// `RAY_ASCEND_CPU`, or an NPU's position among the visible ones, as `aclrtSetDevice` takes it.
pub type ray_ascend_device = i32;

pub const RAY_ASCEND_CPU: ray_ascend_device = -1;

/// What `ray_ascend_device_describe` fills in.
#[repr(C)]
pub struct ray_ascend_device_info {
    size: usize,
    /// Its number on the machine.
    physical_id: usize,
    total_bytes: usize,
    /// What no process has allocated.
    free_bytes: usize,
    /// What this library keeps for reuse.
    cached_bytes: usize,
    /// Such as "Ascend910B3".
    chip_name: [c_char; 64],
}

// SAFETY: it is a size and more integers, without padding.
unsafe impl Extensible for ray_ascend_device_info {
    const FIRST_SIZE: usize = 104;
}

pub(crate) fn npu(device: ray_ascend_device) -> Result<Device> {
    let index = u32::try_from(device)
        .map_err(|_| Error::invalid(format!("device {device} is no NPU: they count from 0")))?;
    Ok(Device::open(DeviceIndex(index))?)
}

pub(crate) fn npu_or_cpu(device: ray_ascend_device) -> Result<Option<Device>> {
    (device != RAY_ASCEND_CPU).then(|| npu(device)).transpose()
}

pub(crate) fn to_number(device: Option<Device>) -> ray_ascend_device {
    device.map_or(RAY_ASCEND_CPU, |device| device.index().0.cast_signed())
}

/// The number of NPUs that this process sees. The first call that needs an NPU loads CANN.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_device_count(out: Option<&mut i32>) -> ray_ascend_status {
    answer(out, || Ok(Device::count()?.cast_signed()))
}

/// The NPU with this number on the machine, which is what Ray and `npu-smi` give.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_device_find(
    physical_id: u32,
    out: Option<&mut ray_ascend_device>,
) -> ray_ascend_status {
    answer(out, || Ok(to_number(Some(Device::open_physical(PhysicalId(physical_id))?))))
}

/// An NPU's name and memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ray_ascend_device_describe(
    device: ray_ascend_device,
    out: *mut ray_ascend_device_info,
) -> ray_ascend_status {
    let find = || {
        let device = npu(device)?;
        let memory = device.memory_info()?;
        let mut chip_name = [0; 64];
        for (letter, byte) in chip_name[..63].iter_mut().zip(device.chip_name().bytes()) {
            *letter = c_char::from_ne_bytes([byte]);
        }
        Ok(ray_ascend_device_info {
            size: 0,
            physical_id: device.physical_id().0 as usize,
            total_bytes: memory.total,
            free_bytes: memory.free,
            cached_bytes: memory.cached,
            chip_name,
        })
    };
    // SAFETY: C's promise about sized structs.
    unsafe { describe(out, find) }
}

/// Gives the memory that is kept for reuse back to the driver, to make room for another allocator.
#[unsafe(no_mangle)]
pub extern "C" fn ray_ascend_device_trim(device: ray_ascend_device) -> ray_ascend_status {
    guard(|| npu(device).map(Device::release_cached_memory))
}
