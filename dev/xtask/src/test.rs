//! The test command.

use std::process::Command;
use std::{env, panic, thread};

use anyhow::Result;

use crate::shell::{self, cargo, isolated};
use crate::{bindings, tools};

/// Parts of the names of the slowest tests, which together take half of the time.
const SLOW: [&str; 19] = [
    // Each starts a cluster, several stores, or a store with devices.
    "direct::",
    "drivers::",
    "fan_out::",
    "full_store::",
    "hosts_come_and_go_",
    "lost_hosts::",
    "shared_clusters::",
    "two_nodes::",
    "_reach_another_node",
    "a_cluster_that_cannot_run_it_",
    "a_folder_of_shards_arrives_",
    "a_hidden_program_runs_",
    "an_existing_cluster_and_store_",
    "it_runs_on_every_supported_ray",
    "nothing_outlives_",
    // Each repeats something many times, or fills gigabytes.
    "a_tensor_over_4_gib_",
    "killed_clients_leave_room_",
    "no_fault_hangs_a_sync_",
    "ten_thousand_cycles_",
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Arguments of `cargo test`, such as `-p hccl`. With any, the linters are not run
    #[arg(allow_hyphen_values = true)]
    only: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if !options.only.is_empty() {
        install()?;
        let mut test = cargo_test("");
        test.args(&options.only);
        return run_isolated(test);
    }
    install_programs()?;
    thread::scope(|scope| {
        let installing = scope.spawn(install_sdks);
        lint().and_then(|()| shell::run(&mut cargo_test("--workspace --no-run")))?;
        installing.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
    })?;
    run_isolated(without_slow("--workspace"))?;
    eprintln!("That left out the slowest tests. Run them with `cargo xtask slow-tests`");
    Ok(())
}

pub(crate) fn slow() -> Result<()> {
    install()?;
    let mut test = cargo_test("--workspace --tests --");
    test.args(SLOW);
    run_isolated(test)
}

/// The tests that start their cluster in their own process.
pub(crate) fn on_oldest_ray() -> Result<()> {
    install()?;
    let mut test = without_slow("--workspace --test actors --test on_ray");
    // This Ray kills an actor whose last handle is dropped, so the test's exit handler never runs.
    test.args(["--skip", "an_actor_that_ends_refuses_its_other_threads_calls"]);
    test.env(ray_sys::SDK.variable, tools::rays()?);
    run_isolated(test)
}

pub(crate) fn cargo_test(words: &str) -> Command {
    cargo(&format!("test --offline --all-features --no-fail-fast {words}"))
}

fn without_slow(words: &str) -> Command {
    let mut test = cargo_test(words);
    test.arg("--").args(SLOW.iter().flat_map(|tests| ["--skip", tests]));
    test
}

/// Runs a `cargo test`, with more tests at once than there are cores, since most of them wait.
pub(crate) fn run_isolated(mut test: Command) -> Result<()> {
    if env::var_os("RUST_TEST_THREADS").is_none() {
        let cores = thread::available_parallelism()?.get();
        test.env("RUST_TEST_THREADS", cores.max(4).to_string());
    }
    test.env("CARGO_NET_OFFLINE", "true");
    shell::run(&mut isolated(test))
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
