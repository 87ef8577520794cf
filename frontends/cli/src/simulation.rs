//! The program, unlike the library, turns to the simulator on a machine that has no NPU at all.

use std::fs;

pub(crate) const MOST_DEVICES: usize = 64;

/// False wherever there is a sign of an NPU, so that a broken CANN is reported and not hidden.
pub(crate) fn is_needed() -> bool {
    device_files().next().is_none() && !ray_ascend::tensor::is_simulated()
}

/// What follows `davinci` in each such name in `/dev`.
pub(crate) fn device_files() -> impl Iterator<Item = String> {
    let files = fs::read_dir("/dev").into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix("davinci")?.to_owned()))
}

pub(crate) fn unless_there_is_an_npu(devices: usize) {
    if is_needed() {
        sdk_loader::set_variable("RAY_ASCEND_SIM", &devices.to_string());
    }
}
