//! Builds what `dev/xtask/python/speeds` times, and runs that.

use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::python;
use crate::shell::{self, cargo, isolated, target};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Any of `store`, `actors`, `collectives` and `queue`, and workloads such as `8x14KiB`
    only: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let packages =
        "-p ray-ascend-python -p ray-ascend-capi -p benches --features ray-ascend-capi/sim";
    shell::run(&mut cargo(&format!("build --release {packages} --lib --example speeds")))?;
    let built = target()?.join("release");
    let mut compile = Command::new("c++");
    compile.args(["-O2", "-std=c++17", "-Ifrontends/capi/include", "benches/examples/speeds.cpp"]);
    compile.arg(built.join("libray_ascend_capi.so")).arg("-o").arg(built.join("examples/speeds-c"));
    shell::run(&mut compile)?;
    // The name by which the program asks for it.
    fs::copy(built.join("libray_ascend_capi.so"), built.join("libray_ascend.so.1"))?;

    let (staged, folder) = (python::stage(&built)?, shell::workspace().join("dev/xtask/python"));
    let mut speeds = python::python(&staged)?;
    speeds.args(["-W", "ignore", "-m", "speeds"]).arg(built.join("examples")).args(&options.only);
    speeds.env("PYTHONPATH", env::join_paths([staged, folder, python::rollout_packages()?])?);
    // Without bytecode, each of many Python processes would spend seconds on its imports.
    speeds.env("LD_LIBRARY_PATH", built).env("PYTHONDONTWRITEBYTECODE", "");
    shell::run(&mut isolated(speeds))
}
