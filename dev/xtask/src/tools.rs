//! Installs the tools that development needs and users don't.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use sdk_loader::{PythonEnv, Wheels};
use testkit::RayInstall;

use crate::shell::{run, succeeds};

pub(crate) fn progress(line: &str) {
    eprintln!("{line}");
}

/// Installs a Debian package, unless `is_there`.
pub(crate) fn system_package(package: &str, is_there: bool) -> Result<()> {
    if is_there {
        return Ok(());
    }
    // apt refuses to run twice at once, and chores may run side by side.
    let turn = File::create(std::env::temp_dir().join("ray-ascend-apt.lock"))?;
    turn.lock()?;
    let apt = |arguments: &[&str]| {
        run(Command::new("apt-get").args(arguments).env("DEBIAN_FRONTEND", "noninteractive"))
    };
    apt(&["update", "-qq"])
        .and_then(|()| apt(&["install", "-qq", "--yes", "--no-install-recommends", package]))
        .with_context(|| format!("install your system's equal of Debian's `{package}`, then retry"))
}

/// Installs the Debian package that has `program`, unless that is on `PATH`.
pub(crate) fn system_program(program: &str, package: &str) -> Result<()> {
    let is_there = succeeds(Command::new("sh").args(["-c", r#"command -v "$0""#, program]));
    system_package(package, is_there)
}

pub(crate) fn libclang() -> Result<()> {
    let is_there = std::env::var_os("LIBCLANG_PATH").is_some()
        || succeeds(Command::new("sh").args(["-c", "ldconfig -p | grep -E 'libclang[-.][0-9s]'"]));
    system_package("libclang-dev", is_there)
}

pub(crate) fn python_linters() -> Result<PythonEnv> {
    let pins = ["ruff==0.14.0", "mypy==1.18.2"];
    Ok(PythonEnv::install("linters", &pins, Wheels::Runnable, &progress)?)
}

/// Python bindings for HCCL that we did not write, as a client of the simulator.
pub(crate) fn pyhccl() -> Result<PythonEnv> {
    Ok(PythonEnv::install("pyhccl", &["pyhccl==0.1.0"], Wheels::Runnable, &progress)?)
}

/// The folder that holds `acl/inc` and `hccl/inc`, from Huawei's torch-npu wheel.
pub(crate) fn cann_headers() -> Result<PathBuf> {
    let wheels = Wheels::UnpackedFor("3.11");
    let env = PythonEnv::install("torch-npu", &["torch-npu==2.14.0"], wheels, &progress)?;
    env.package("torch_npu/include/third_party").context("torch-npu has no CANN headers")
}

/// Each supported Ray with its ray-cpp, and these and an unsupported one without. Gives the package
/// folder of the oldest.
pub(crate) fn rays() -> Result<PathBuf> {
    for version in RayInstall::SUPPORTED {
        sdk_loader::Sdk { pinned: version, ..ray_sys::SDK }.install(&progress)?;
    }
    for version in RayInstall::SUPPORTED.into_iter().chain([RayInstall::UNSUPPORTED]) {
        let (name, ray) = (format!("plain-ray-{version}"), format!("ray=={version}"));
        PythonEnv::install(&name, &[&ray], Wheels::Runnable, &progress)?;
    }
    Ok(RayInstall::oldest().root())
}

/// What a Python program needs to call Rust actors and read their tensors.
pub(crate) fn python_driver() -> Result<PythonEnv> {
    let ray = format!("ray=={}", ray_sys::SDK.pinned);
    let datasystem = format!("openyuanrong-datasystem=={}", yr_datasystem_sys::SDK.pinned);
    Ok(PythonEnv::install("python-driver", &[&ray, &datasystem], Wheels::Runnable, &progress)?)
}
