//! Checks the project for aarch64, which most Ascend machines are, from an x86_64 one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Context, Result};
use sdk_loader::{Bridge, PythonEnv, Sdk, Wheels};

use crate::jobs::Job;
use crate::{shell, tools};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const CC: &str = "aarch64-linux-gnu-gcc";
const CXX: &str = "aarch64-linux-gnu-g++";
/// The version that is taken from conda-forge, where the machine's Rust lacks the target.
const RUST: &str = "1.94.0";

pub(crate) fn run() -> Result<()> {
    tools::system_program(CXX, "g++-aarch64-linux-gnu")?;
    tools::system_program("qemu-aarch64", "qemu-user")?;
    let toolchain = toolchain()?;
    // Without candle, which is slow to build and has none of our code for this processor.
    let test = "test -p ascend-tensor -p yr-transport -p ray-ascend-weights --lib --test tensor \
                --features ascend-tensor/ndarray,ascend-tensor/serde,yr-transport/sim";
    for build in ["check --workspace --all-targets --all-features", &format!("{test} --no-run")] {
        shell::run_yielding(&mut cargo(&toolchain, build)?)?;
    }
    // The model checker takes minutes under QEMU, and finds the same there.
    Job::new("aarch64", cargo(&toolchain, &format!("{test} --offline -- --skip ::model::"))?)
        .run()?;

    // The flags that `cc` would choose are this machine's.
    sdk_loader::set_variable("CRATE_CC_NO_DEFAULTS", "1");
    sdk_loader::set_variable("CXX", CXX);
    let strict = "-Wl,--no-undefined,--copy-dt-needed-entries";
    sdk_loader::set_variable("CXXFLAGS", strict);
    link_bridge(&yr_datasystem_sys::SDK, &yr_datasystem_sys::BRIDGE)?;
    link_bridge(&ray_sys::SDK, &ray_sys::BRIDGE)?;
    // The mends call the library of the worker that they are loaded into.
    sdk_loader::set_variable("CXXFLAGS", &format!("{strict},--no-as-needed -ldatasystem_worker"));
    link_bridge(&yr_datasystem_sys::SDK, &yr_datasystem_sys::WORKER_MENDS)
}

/// The root of a Rust toolchain that has the target.
fn toolchain() -> Result<PathBuf> {
    let own = PathBuf::from(shell::output(Command::new("rustc").arg("--print=sysroot"))?);
    let installed = sdk_loader::home()?.join(format!("sdk/rust-{RUST}-aarch64"));
    if own.join("lib/rustlib").join(TARGET).exists() {
        return Ok(own);
    }
    let receipt = installed.join("installed.txt");
    if !receipt.exists() {
        let packages = ["rust", "rust-std-x86_64-unknown-linux-gnu", &format!("rust-std-{TARGET}")];
        let mut create = Command::new("micromamba");
        create.args([
            "create",
            "--yes",
            "--quiet",
            "--no-deps",
            "--channel=conda-forge",
            "--prefix",
        ]);
        shell::run(create.arg(&installed).args(packages.map(|name| format!("{name}={RUST}"))))
            .with_context(|| format!("run `rustup target add {TARGET}`, or install micromamba"))?;
        fs::write(receipt, RUST)?;
    }
    Ok(installed)
}

fn cargo(toolchain: &Path, words: &str) -> Result<Command> {
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(iter::once(toolchain.join("bin")).chain(env::split_paths(&path)))?;
    let runner = format!("env CC={CC} qemu-aarch64 -L /usr/aarch64-linux-gnu");
    let mut cargo = Command::new(toolchain.join("bin/cargo"));
    cargo.args(words.split(' '));
    cargo.env("CARGO_BUILD_TARGET", TARGET).env("CARGO_TARGET_DIR", "target/aarch64");
    cargo.env("PATH", path).env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", CC);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    Ok(cargo)
}

/// Compiles against the SDK's aarch64 wheel, whose libraries must have every symbol used.
fn link_bridge(sdk: &Sdk, bridge: &Bridge) -> Result<()> {
    let (wheel, version) = (sdk.distributions[0], sdk.pinned);
    let pins = [
        &format!("{wheel}=={version}"),
        "--platform=manylinux2014_aarch64",
        "--platform=manylinux_2_34_aarch64",
    ];
    let name = format!("{wheel}-{version}-aarch64");
    let env = PythonEnv::install(&name, &pins, Wheels::UnpackedFor("3.11"), &tools::progress)?;
    let installed = env.package(sdk.package).and_then(|root| sdk.at(&root));
    let installed = installed.with_context(|| format!("{name} has no {}", sdk.marker))?;
    eprintln!("Built {}", bridge.build(&installed)?.display());
    Ok(())
}
