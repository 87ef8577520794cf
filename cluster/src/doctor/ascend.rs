//! The driver, CANN and the devices.

use std::env::consts::ARCH;
use std::ffi::CStr;
use std::fs;
use std::path::Path;

use ascend_tensor::{Device, DeviceIndex, bulk};
use cann::{Cann, LoadError};

use super::{Context, Outcome, Status, failed, ok, skipped, warning};
use crate::accelerators::{Accelerator, Inventory};

const DRIVER: &str = "/usr/local/Ascend/driver";
const HUAWEI: &str = "0x19e5";
/// PCI's class of processing accelerators. Huawei makes network cards and bridges too.
const ACCELERATOR_CLASS: &str = "0x1200";
/// One function from each part of HCCL that every job needs.
const HCCL_FUNCTIONS: [&CStr; 4] =
    [c"HcclGetRootInfo", c"HcclCommInitRootInfo", c"HcclCommDestroy", c"HcclAllReduce"];

pub(super) fn driver(context: Context) -> Result<Outcome, Outcome> {
    if context.is_simulated {
        return Ok(skipped("the simulator needs none"));
    } else if context.npus == 0 && has_npu_on_bus() {
        return Ok(warning(
            "the host has NPUs, but this process may open no /dev/davinci<N>",
            "To use them, install the Ascend driver, and grant them to this container and user",
        ));
    } else if context.npus == 0 {
        return Ok(skipped("there is no NPU"));
    }
    let grant = |node| format!("Give the container that device too, as in `--device {node}`");
    let manager = "/dev/davinci_manager";
    if !Path::new(manager).exists() {
        return Err(failed(format!("{manager} is missing"), grant(manager)));
    }
    if let Some(node) =
        ["/dev/devmm_svm", "/dev/hisi_hdc"].into_iter().find(|node| !Path::new(node).exists())
    {
        return Ok(warning(format!("{node} is missing, and most chips need it"), grant(node)));
    }
    let problem = match version_in(&Path::new(DRIVER).join("version.info")) {
        Some(version) if Path::new(DRIVER).join("lib64").exists() => {
            return Ok(ok(format!("version {version}")));
        }
        Some(version) => format!("version {version}, but {DRIVER}/lib64 is missing"),
        None => format!("{DRIVER}/version.info names no version"),
    };
    Ok(warning(problem, format!("In a container, mount the host's {DRIVER}")))
}

fn has_npu_on_bus() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let read = |file| fs::read_to_string(device.path().join(file)).unwrap_or_default();
        read("vendor").starts_with(HUAWEI) && read("class").starts_with(ACCELERATOR_CLASS)
    })
}

/// The value of the `Version=` line of one of Ascend's information files.
fn version_in(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| {
        let (key, value) = line.split_once('=')?;
        key.trim().eq_ignore_ascii_case("version").then(|| value.trim().to_owned())
    })
}

pub(super) fn cann(context: Context) -> Result<Outcome, Outcome> {
    match Cann::get() {
        Err(LoadError::NotFound(_)) if !context.has_npus() => Ok(skipped("there is no NPU")),
        loaded => describe(loaded, context).map_err(|failure| Outcome {
            status: if context.has_npus() { Status::Failed } else { Status::Warning },
            ..failure
        }),
    }
}

fn describe(acl: Result<&Cann, LoadError>, context: Context) -> Result<Outcome, Outcome> {
    let acl = &acl?.libraries;
    let hccl = acl.open_hccl()?;
    if let Some(function) = HCCL_FUNCTIONS.iter().find(|function| hccl.symbol(function).is_none()) {
        return Err(failed(
            format!("HCCL has no function {}", function.to_string_lossy()),
            "Install CANN whole: from 8.5 on, libhccl.so needs libhcomm.so of the same version",
        ));
    } else if context.is_simulated {
        return Ok(ok("the simulator, since RAY_ASCEND_SIM is set"));
    }
    let folder = acl.folder().unwrap_or_default();
    let toolkit = format!("{ARCH}-linux/ascend_toolkit_install.info");
    let files =
        [&toolkit, "share/info/runtime/version.info", "runtime/version.info", "version.info"];
    let mut roots = folder.ancestors().skip(1).take(2);
    let version = roots.find_map(|root| files.iter().find_map(|file| version_in(&root.join(file))));
    let layout = match folder.join("libhcomm.so").exists() {
        true => "libhccl and libhcomm, as from 8.5 on",
        false => "libhccl alone, as before 8.5",
    };
    let version = version.as_deref().unwrap_or("unknown");
    Ok(ok(format!("version {version} in {}; {layout}", folder.display())))
}

/// What versions alone rule out. Each route that is left has its trial, which `selftest` makes.
pub(super) fn fast_routes(context: Context) -> Result<Outcome, Outcome> {
    let (true, Ok(cann)) = (context.has_npus(), Cann::get()) else {
        return Ok(skipped("there is no NPU with CANN"));
    };
    let lacks = |function| cann.libraries.symbol(function).is_none();
    let unpinned = match Device::open(DeviceIndex(0)) {
        Ok(device) => bulk::why_no_registration(device)?,
        Err(_) => return Ok(skipped("no NPU opens")),
    };
    let lacking = [
        lacks(c"aclrtIpcMemGetExportKey").then(|| ("IPC", "IPC needs CANN 8.5".to_owned())),
        unpinned.map(|why| ("registered memory and its batched copies", why)),
        cann::operators().err().map(|_| ("casts on the NPU", "casts need CANN's operators".into())),
    ];
    let (names, needs): (Vec<_>, Vec<_>) = lacking.into_iter().flatten().unzip();
    Ok(match names.is_empty() {
        true => ok("no version rules one out. `ray-ascend selftest` tries them"),
        false => warning(
            format!("transfers work, but slower, without {}", names.join(", ")),
            format!("Upgrade if you can: {}", needs.join("; ")),
        ),
    })
}

pub(super) fn devices(context: Context) -> Result<Outcome, Outcome> {
    let node = Inventory::detect_in("/")?;
    let others = node.iter().filter(|&(kind, _)| kind != Accelerator::Npu);
    let mut found = Vec::from_iter(others.map(|(kind, count)| format!("{count} x {kind}")));
    if context.has_npus() {
        let Ok(_) = Cann::get() else { return Ok(skipped("NPUs cannot be opened without CANN")) };
        let (count, expected) = (Device::count()?, node.count(Accelerator::Npu));
        if count < expected && !context.is_simulated {
            return Err(failed(
                format!("CANN finds {count} of the {expected} NPUs in /dev"),
                "See whether `npu-smi info` shows a fault, or another container holds them",
            ));
        }
        // Each open takes seconds and memory, and one proves that the driver and CANN agree.
        let first = Device::open(DeviceIndex(0))?;
        let free_mib = first.memory_info()?.free >> 20;
        let simulated = if context.is_simulated { "simulated " } else { "" };
        let chip = first.chip_name();
        found.insert(0, format!("{count} x {simulated}{chip}, the first with {free_mib} MiB free"));
    }
    Ok(match node.notes().first() {
        Some(note) => Outcome { status: Status::Warning, ..note.into() },
        None if found.is_empty() => ok("no accelerator; CPU transport needs none"),
        None => ok(found.join("; ")),
    })
}
