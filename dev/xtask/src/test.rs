//! The test command.

use std::process::Command;

use anyhow::Result;

use crate::shell::{self, cargo, isolated};
use crate::{bindings, python, tools};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Arguments of `cargo test`, such as `-p hccl`. With any, the linters are not run
    #[arg(allow_hyphen_values = true)]
    only: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    install()?;
    let mut test = cargo("test --all-features --no-fail-fast");
    if options.only.is_empty() {
        lint()?;
        test.arg("--workspace");
    }
    test.args(&options.only).env("CARGO_NET_OFFLINE", "true");
    shell::run(&mut isolated(test))?;
    if options.only.is_empty() {
        test_on_oldest_ray()?;
        python::test(&[])?;
    }
    Ok(())
}

/// The tests that start their cluster in their own process.
fn test_on_oldest_ray() -> Result<()> {
    let mut test = cargo("test --offline --all-features --workspace --test actors --test on_ray");
    test.args([
        "--",
        "--skip",
        "drivers::",
        "--skip",
        "two_nodes::",
        "--skip",
        "shared_clusters::",
    ]);
    test.env(ray_sys::SDK.variable, tools::rays()?);
    shell::run(&mut isolated(test))
}

/// All that needs the network, which the tests don't have.
pub(crate) fn install() -> Result<()> {
    shell::run(&mut cargo("fetch --locked"))?;
    tools::system_program("ip", "iproute2")?;
    tools::system_program("cmake", "cmake")?;
    tools::system_program("make", "make")?;
    tools::system_program("pkg-config", "pkg-config")?;
    tools::cann_headers()?;
    tools::pyhccl()?;
    tools::system_program("etcd", "etcd-server")?;
    yr_datasystem_sys::setup(&tools::progress)?;
    ray_sys::setup(&tools::progress)?;
    tools::rays()?;
    tools::python_driver()?;
    Ok(())
}

fn lint() -> Result<()> {
    shell::run(&mut cargo("fmt --all --check"))?;
    shell::run(&mut cargo("clippy --workspace --all-targets --all-features -- -D warnings"))?;
    bindings::run(&bindings::Options { check: true, folder: None })?;
    lint_python()
}

fn lint_python() -> Result<()> {
    let linters = tools::python_linters()?;
    let ruff = || Command::new(linters.program("ruff"));
    shell::run(ruff().arg("check"))?;
    shell::run(ruff().args(["format", "--check"]))?;

    let files = shell::output(ruff().args(["check", "--show-files"]))?;
    let in_workspace = shell::workspace().canonicalize()?;
    let files = files.lines().filter_map(|file| file.strip_prefix(in_workspace.to_str()?));
    let sources = files.filter(|file| {
        (file.ends_with(".py") || file.ends_with(".pyi")) && !file.contains("/tests/")
    });
    let sources: Vec<_> = sources.map(|file| file.trim_start_matches('/')).collect();
    if sources.is_empty() {
        return Ok(());
    }
    shell::run(Command::new(linters.program("mypy")).args(sources))
}
