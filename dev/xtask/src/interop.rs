//! Checks the transport against Python ray-ascend's own adapter, both ways.

use std::process::Command;

use anyhow::Result;
use sdk_loader::{PythonEnv, Wheels};

use crate::shell::{self, cargo, isolated};
use crate::tools;

/// Python ray-ascend, with Ray and torch. It is several gigabytes.
pub(crate) fn upstream() -> Result<PythonEnv> {
    let pins = [
        "ray-ascend==0.1.1",
        "ray==2.61.0",
        "openyuanrong-datasystem==0.8.1",
        "torch==2.7.1",
        "numpy",
        "requests",
    ];
    Ok(PythonEnv::install("upstream", &pins, Wheels::Runnable, &tools::progress)?)
}

pub(crate) fn run() -> Result<()> {
    let upstream = upstream()?;
    yr_datasystem_sys::setup(&tools::progress)?;
    shell::run(&mut cargo("build --package xtask --example interop_peer"))?;

    let peer = cargo("run --quiet --offline --package xtask --example interop_peer");
    let mut python = Command::new(upstream.program("python"));
    python.arg("dev/xtask/python/interop.py").arg(peer.get_program()).args(peer.get_args());
    python.env("DATASYSTEM_CLIENT_LOG_DIR", sdk_loader::home()?.join("logs"));
    python.env("DATASYSTEM_MIN_LOG_LEVEL", "3").env("DATASYSTEM_LOG_MONITOR_ENABLE", "false");
    shell::run(&mut isolated(python))
}
