//! Checks the project for aarch64, which most Ascend machines are, from an x86_64 one.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Context, Result};
use sdk_loader::{Bridge, Sdk};
use yr_datasystem_sys::SDK;

use crate::jobs::Job;
use crate::{shell, tools, wheels};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const CC: &str = "aarch64-linux-gnu-gcc";
const CXX: &str = "aarch64-linux-gnu-g++";
const SYSROOT: &str = "/usr/aarch64-linux-gnu";
/// The version that is taken from conda-forge, where the machine's Rust lacks the target.
const RUST: &str = "1.94.0";

pub(crate) fn run() -> Result<()> {
    tools::system_program("qemu-aarch64", "qemu-user")?;
    // Without candle, which is slow to build and has none of our code for this processor.
    let test = "test -p ascend-tensor -p yr-transport -p ray-ascend-weights --lib --test tensor \
                --features ascend-tensor/ndarray,ascend-tensor/serde,yr-transport/sim";
    for build in ["check --workspace --all-targets --all-features", &format!("{test} --no-run")] {
        shell::run_yielding(&mut cargo(build)?)?;
    }
    // The model checker takes minutes under QEMU, and finds the same there.
    Job::new("aarch64", cargo(&format!("{test} --offline -- --skip ::model::"))?).run()?;

    use_wheel()?;

    let strict = "-Wl,--no-undefined,--copy-dt-needed-entries";
    sdk_loader::set_variable("CXXFLAGS", strict);
    link_bridge(&SDK, &yr_datasystem_sys::BRIDGE)?;
    link_bridge(&ray_sys::SDK, &ray_sys::BRIDGE)?;
    // The mends call the library of the worker that they are loaded into.
    sdk_loader::set_variable("CXXFLAGS", &format!("{strict},--no-as-needed -ldatasystem_worker"));
    link_bridge(&SDK, &yr_datasystem_sys::WORKER_MENDS)
}

/// Installs the wheel for a Python of aarch64. That opens the bridge, and with it the datasystem, to
/// look for a worker. There is none, since QEMU can't start another of its kind.
fn use_wheel() -> Result<()> {
    const PROGRAM: &str = r#"
import os, platform, ray_ascend
assert platform.machine() == "aarch64"
os.environ.update(YR_DS_WORKER_HOST="127.0.0.1", YR_DS_WORKER_PORT="1")
try:
    ray_ascend.Weights("policy", {}).newest()
except ray_ascend.Error as error:
    print(error)
assert "libdatasystem.so" in open("/proc/self/maps").read()"#;
    let (folder, sdk) = (tempfile::tempdir()?, SDK.install_for("aarch64", &tools::progress)?);
    let wheel = wheels::build(&cargo("")?, "dev", folder.path())?;
    let python = from_conda("python-3.11-aarch64", &["--platform=linux-aarch64", "python=3.11"])?;
    let emulated = |words: &[&str]| {
        let mut qemu = Command::new("qemu-aarch64");
        qemu.args(["-L", SYSROOT]).arg(python.join("bin/python3.11")).args(words);
        qemu.env("PYTHONPATH", folder.path()).env("RAY_ASCEND_DATASYSTEM_DIR", &sdk.root);
        wheels::on_bare_machine(qemu, &folder.path().join("home"))
    };
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--platform=manylinux_2_34_aarch64"]);
    shell::run(pip.arg("--target").arg(folder.path()).arg(wheel))?;
    for words in [&["-m", "ray_ascend", "setup"], &["-c", PROGRAM, ""]] {
        Job::new("the wheel for aarch64", emulated(words)?).run()?;
    }
    wheels::check_bridges(&folder.path().join("home"))
}

/// The root of a Rust toolchain that has the target.
fn toolchain() -> Result<PathBuf> {
    let own = PathBuf::from(shell::output(Command::new("rustc").arg("--print=sysroot"))?);
    if own.join("lib/rustlib").join(TARGET).exists() {
        return Ok(own);
    }
    let packages = ["rust", "rust-std-x86_64-unknown-linux-gnu", &format!("rust-std-{TARGET}")];
    let [rust, host, target] = packages.map(|name| format!("{name}={RUST}"));
    from_conda(&format!("rust-{RUST}-aarch64"), &["--no-deps", &rust, &host, &target])
        .with_context(|| format!("run `rustup target add {TARGET}`, or install micromamba"))
}

/// The root of an environment of conda-forge's packages, which is installed unless it is there.
fn from_conda(name: &str, arguments: &[&str]) -> Result<PathBuf> {
    let installed = sdk_loader::home()?.join("sdk").join(name);
    let receipt = installed.join("installed.txt");
    if !receipt.exists() {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel=conda-forge", "--prefix"]);
        shell::run(create.arg(&installed).args(arguments))?;
        fs::write(receipt, arguments.join(" "))?;
    }
    Ok(installed)
}

pub(crate) fn cargo(words: &str) -> Result<Command> {
    tools::system_program(CXX, "g++-aarch64-linux-gnu")?;
    let (toolchain, path) = (toolchain()?, env::var_os("PATH").unwrap_or_default());
    let path = env::join_paths(iter::once(toolchain.join("bin")).chain(env::split_paths(&path)))?;
    let runner = format!("env CC={CC} qemu-aarch64 -L {SYSROOT}");
    let mut cargo = Command::new(toolchain.join("bin/cargo"));
    cargo.args(words.split_whitespace()).env("CARGO", toolchain.join("bin/cargo"));
    cargo.env("CARGO_BUILD_TARGET", TARGET).env("CARGO_TARGET_DIR", "target/aarch64");
    cargo.env("PATH", path).env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0");
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", CC);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    Ok(cargo)
}

/// Compiles against the SDK's aarch64 wheel, whose libraries must have every symbol used.
fn link_bridge(sdk: &Sdk, bridge: &Bridge) -> Result<()> {
    let (installed, folder) = (sdk.install_for("aarch64", &tools::progress)?, tempfile::tempdir()?);
    Ok(bridge.compile_to_carry(&installed, "aarch64", &folder.path().join("bridge.so"))?)
}
