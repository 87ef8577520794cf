//! The test command.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, panic, thread};

use anyhow::Result;

use crate::jobs::{self, Job};
use crate::shell::{self, cargo, isolated};
use crate::{bindings, python, tools};

/// It keeps two cores busy, and Ray takes a node that starves for a dead one.
const RUNS_ALONE: &str = "--test host_chaos";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Arguments of `cargo test`, such as `-p hccl`. With any, the slow tests among those
    /// run too, and the linters and Python's tests don't
    #[arg(allow_hyphen_values = true)]
    only: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !options.only.is_empty() {
        install()?;
        let mut test = cargo_test("");
        test.args(&options.only).args((!options.only.contains(&"--".into())).then_some("--"));
        test.arg("--include-ignored");
        return shell::run(&mut isolated(test));
    }
    install_programs()?;
    thread::scope(|scope| {
        let installing = scope.spawn(|| install_sdks().and_then(|()| python::environment()));
        lint().and_then(|()| build())?;
        installing.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })?;
    let targets = test_targets()?.into_iter().chain(["--lib --bins".into(), "--doc".into()]);
    jobs::run_all(python::jobs(false)?.into_iter().chain(targets.map(|one| job(&one, ""))))?;
    eprintln!("That left out the slow tests. Run them with `cargo xtask slow-tests`");
    Ok(())
}

/// Those that are marked `#[ignore = "slow"]`, or `pytest.mark.slow`.
pub(crate) fn slow() -> Result<()> {
    install()?;
    build()?;
    let targets = test_targets()?.into_iter().filter(|target| target != RUNS_ALONE);
    let rust = targets.map(|target| job(&target, "--ignored"));
    let others = jobs::run_all(python::jobs(true)?.into_iter().chain(rust));
    job(RUNS_ALONE, "--ignored").run_alone().and(others)
}

/// The tests that start their cluster in their own process.
pub(crate) fn on_oldest_ray() -> Result<()> {
    install()?;
    // This Ray kills an actor whose last handle is dropped, so the test's exit handler never runs.
    let skip = "--skip an_actor_that_ends_refuses_its_other_threads_calls";
    let mut test = cargo_test(&format!("--workspace --test actors --test on_ray -- {skip}"));
    test.env(ray_sys::SDK.variable, tools::rays()?);
    Job::new("the oldest Ray", test).run()
}

/// Every chore builds with these flags, so that they share one build.
pub(crate) fn build() -> Result<()> {
    shell::run(&mut cargo_test("--workspace --no-run"))
}

/// It runs more tests at once than there are cores, since most of them wait.
pub(crate) fn cargo_test(words: &str) -> Command {
    let mut test = cargo(&format!("test --offline --all-features --no-fail-fast {words}"));
    test.env("CARGO_NET_OFFLINE", "true").env("RUST_TEST_THREADS", threads());
    test
}

pub(crate) fn threads() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    env::var("RUST_TEST_THREADS").unwrap_or_else(|_| cores.max(4).to_string())
}

fn job(target: &str, flags: &str) -> Job {
    let words = format!("{target} -- {flags}");
    Job::new(format!("cargo test {words}"), cargo_test(&format!("--workspace {words}")))
}

/// Cargo's words for each program of tests.
fn test_targets() -> Result<BTreeSet<String>> {
    let metadata = shell::metadata()?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = packages.filter_map(|package| package["targets"].as_array()).flatten();
    let names =
        targets.filter(|one| one["kind"][0] == "test").filter_map(|one| one["name"].as_str());
    Ok(names.map(|name| format!("--test {name}")).collect())
}

/// All that needs the network, which the tests don't have.
pub(crate) fn install() -> Result<()> {
    install_programs()?;
    install_sdks()
}

fn install_programs() -> Result<()> {
    shell::run(&mut cargo("fetch --locked"))?;
    tools::system_program("ip", "iproute2")?;
    tools::system_program("cmake", "cmake")?;
    tools::system_program("make", "make")?;
    tools::system_program("pkg-config", "pkg-config")?;
    tools::system_program("etcd", "etcd-server")
}

fn install_sdks() -> Result<()> {
    tools::cann_headers()?;
    tools::pyhccl()?;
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
