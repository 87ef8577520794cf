//! Checks the transport against Python ray-ascend's own adapter, both ways.

use std::process::Command;

use anyhow::{Context, Result};
use sdk_loader::{PythonEnv, Wheels};

use crate::jobs::Job;
use crate::shell::{self, cargo};
use crate::{python, tools};

const UPSTREAM: &str = "ray-ascend==0.1.1";

/// Python ray-ascend, with Ray and torch. It is several gigabytes.
pub(crate) fn upstream() -> Result<PythonEnv> {
    let pins = [
        UPSTREAM,
        "ray==2.61.0",
        "openyuanrong-datasystem==0.8.1",
        "torch==2.7.1",
        "numpy",
        "requests",
    ];
    Ok(PythonEnv::install("upstream", &pins, Wheels::Runnable, &tools::progress)?)
}

pub(crate) fn run() -> Result<()> {
    // The package alone, since the Python tests have installed all that it needs.
    let pins = [UPSTREAM, "--no-deps"];
    let alone = PythonEnv::install("upstream-alone", &pins, Wheels::Runnable, &tools::progress)?;
    yr_datasystem_sys::setup(&tools::progress)?;
    // With the flags of `cargo xtask test`, so that its build is reused.
    shell::run(&mut cargo("build --workspace --all-features --example interop_peer"))?;

    let mut python = Command::new(python::environment()?.program("python"));
    python
        .arg("dev/xtask/python/interop.py")
        .arg(shell::target()?.join("debug/examples/interop_peer"));
    python.env("PYTHONPATH", alone.package("").context("upstream's environment has no packages")?);
    python.env("DATASYSTEM_CLIENT_LOG_DIR", sdk_loader::home()?.join("logs"));
    python.env("DATASYSTEM_MIN_LOG_LEVEL", "3").env("DATASYSTEM_LOG_MONITOR_ENABLE", "false");
    Job::new("interop", python).run()
}
