//! Running other programs.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

pub(crate) fn metadata() -> Result<serde_json::Value> {
    let metadata = output(&mut cargo("metadata --offline --no-deps --format-version 1"))?;
    Ok(serde_json::from_str(&metadata)?)
}

pub(crate) fn target() -> Result<PathBuf> {
    Ok(metadata()?["target_directory"].as_str().context("cargo names no target folder")?.into())
}

pub(crate) fn files_in(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

/// A cargo command, from its words.
pub(crate) fn cargo(words: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(words.split_whitespace());
    cargo
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let words = command.get_args().map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
    let line = format!("{} {words}", command.get_program().display());
    eprintln!("$ {line}");
    let status = command.status().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// Runs a build in the time that the tests of other chores leave over.
pub(crate) fn run_yielding(build: &mut Command) -> Result<()> {
    let mut nice = Command::new("nice");
    nice.arg("-19").current_dir(build.get_current_dir().unwrap_or(workspace()));
    run(&mut testkit::wrap(nice, build))
}

pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

pub(crate) fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

/// It reaps orphans, and gives servers' watchdogs up to two seconds to clean up.
const FIRST_PROCESS: &str = r#"
    ip link set lo up && "$@"
    status=$?
    for _ in {1..20}; do set -- /proc/[0-9]*; (($# > 1)) && sleep 0.1; done
    exit $status"#;

/// The command in private network, mount and PID namespaces: it reaches only loopback, and
/// nothing that it starts outlives it. Where the machine forbids that, the command itself.
pub(crate) fn isolated(mut command: Command) -> Command {
    // At Ray's default of 15, an actor hardly runs while another test keeps the cores busy.
    command.env("RAY_worker_niceness", "1");
    let unshare = |user_flags: &[&str]| {
        let mut unshare = Command::new("unshare");
        unshare.args(user_flags).args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        unshare.args(["bash", "-c", FIRST_PROCESS, "isolated"]);
        unshare
    };
    let ways: [&[&str]; 2] = [&[], &["--map-root-user"]];
    let Some(way) = ways.into_iter().find(|way| succeeds(unshare(way).arg("true"))) else {
        eprintln!("warning: this machine allows no private network namespace; running without");
        return command;
    };
    let mut isolated = testkit::wrap(unshare(way), &command);
    isolated.current_dir(command.get_current_dir().unwrap_or(workspace()));
    isolated
}
