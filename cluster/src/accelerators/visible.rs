//! How many of the installed devices the visible lists leave.

use std::env;

use ascend_tensor::VisibleDevices;

use super::{Accelerator, Error};

/// What Ray and container runtimes write to hide every device.
const HIDE_ALL: [&str; 2] = ["", "NoDevFiles"];

pub(super) fn npus(installed: u32) -> Result<u32, Error> {
    let Some(list) = variable(VisibleDevices::VARIABLE) else { return Ok(installed) };
    if installed == 0 && HIDE_ALL.contains(&list.as_str()) {
        return Ok(0);
    }
    let visible =
        list.parse::<VisibleDevices>().map_err(|error| Error::VisibleList(error.to_string()))?;
    let Some(last) = installed.checked_sub(1) else { return Ok(0) };
    visible.check_installed(installed).map_err(|error| {
        let ids = format!("the ids here are 0 to {last}, whatever the numbers in /dev");
        Error::VisibleList(format!("{error}: {ids}"))
    })?;
    Ok(visible.ids().len() as u32)
}

/// HIP's list picks from the cards that the list of ROCm's runtime leaves.
pub(super) fn hip_cards(installed: u32) -> Result<u32, Error> {
    ["ROCR_VISIBLE_DEVICES", Accelerator::Rocm.visible_variable()]
        .into_iter()
        .try_fold(installed, narrow)
}

fn narrow(cards: u32, name: &str) -> Result<u32, Error> {
    let Some(list) = variable(name).filter(|_| cards > 0) else { return Ok(cards) };
    if list == "-1" || HIDE_ALL.contains(&list.as_str()) {
        return Ok(0);
    }
    let mut seen = Vec::new();
    for entry in list.split_terminator(',') {
        let is_uuid = entry.starts_with("GPU-");
        let is_index = (0..cards).any(|index| index.to_string() == entry);
        if seen.contains(&entry) || seen.len() == cards as usize || !(is_uuid || is_index) {
            return Err(Error::VisibleList(format!(
                "{name}={list:?}: entry {entry:?} is repeated or names no card. List ids from 0 \
                 to {}, each once, with only commas between",
                cards - 1
            )));
        }
        seen.push(entry);
    }
    Ok(seen.len() as u32)
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}
