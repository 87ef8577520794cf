//! Finds the commit for `ray_ascend.__commit__`, and for a wheel compiles the datasystem's bridges.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use yr_datasystem_sys::{BRIDGE, SDK, WORKER_MENDS};

/// `pyproject.toml` sets it. A plain `cargo build` needs no datasystem and no C++ compiler.
const IS_FOR_WHEEL: &str = "RAY_ASCEND_CARRY_BRIDGES";

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Writes `carried.rs`, which is an array of `sdk_loader::Carried`.
fn compile_bridges() -> Result<(), Box<dyn Error>> {
    let (out, mut items) = (PathBuf::from(env::var("OUT_DIR")?), Vec::new());
    if sdk_loader::is_true(IS_FOR_WHEEL) {
        let (arch, progress) =
            (env::var("CARGO_CFG_TARGET_ARCH")?, &|line: &str| eprintln!("{line}"));
        let sdk = match arch == env::consts::ARCH {
            true => SDK.find_or_install(progress)?,
            false => SDK.install_for(&arch, progress)?,
        };
        for bridge in [BRIDGE, WORKER_MENDS] {
            let (name, version, file) = (bridge.name, &sdk.version, out.join(bridge.name));
            bridge.compile_to_carry(&sdk, &arch, &file)?;
            items.push(format!(
                "sdk_loader::Carried {{ name: {name:?}, version: {version:?}, library: \
                 include_bytes!({file:?}) }}"
            ));
        }
    }
    Ok(fs::write(out.join("carried.rs"), format!("[{}]", items.join(", ")))?)
}

fn main() {
    let commit = git(&["rev-parse", "HEAD"]).unwrap_or_else(|| "unknown".to_owned());
    println!("cargo::rustc-env=RAY_ASCEND_COMMIT={commit}");
    let watched = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    println!("cargo::rerun-if-changed={}", watched.as_deref().unwrap_or("build.rs"));
    println!("cargo::rerun-if-env-changed={IS_FOR_WHEEL}");
    if let Err(error) = compile_bridges() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}
