//! The program, unlike the library, turns to the simulator on a machine that has no NPU at all.

use std::fs;

pub(crate) const MOST_DEVICES: usize = 64;

/// False wherever there is a sign of an NPU, so that a broken CANN is reported and not hidden.
pub(crate) fn is_needed() -> bool {
    let mut files = fs::read_dir("/dev").into_iter().flatten().flatten();
    let has_npu = files.any(|file| file.file_name().to_string_lossy().starts_with("davinci"));
    !has_npu && !ray_ascend::tensor::is_simulated()
}

pub(crate) fn unless_there_is_an_npu(devices: usize) {
    if is_needed() {
        sdk_loader::set_variable("RAY_ASCEND_SIM", &devices.to_string());
    }
}
