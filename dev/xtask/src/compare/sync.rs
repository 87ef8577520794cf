//! What a weight sync must achieve.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sdk_loader::{PythonEnv, Wheels};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use testkit::RayInstall;

use super::lab::{Mode, on_cluster};
use super::targets::Check;
use super::targets::Figure::{Bytes, Seconds};
use crate::{interop, shell, tools};

/// From two trainers.
pub(super) struct Case {
    /// The peers' script writes a model here if there is none.
    pub(super) model: PathBuf,
    pub(super) tp: u8,
}

/// What `ray-ascend bench sync --json` prints.
#[derive(Deserialize)]
struct Ours {
    median_s: f64,
    memcpy_s: f64,
    held_bytes: f64,
    sent_bytes: f64,
    extra_bytes: f64,
    plans: u64,
    sha256: Vec<String>,
}

/// A line of `sync_peers.py`.
#[derive(Deserialize)]
struct Theirs {
    mode: String,
    median_s: f64,
    sha256: Vec<String>,
}

/// A line of the planner's benchmark.
#[derive(Deserialize)]
struct Planning {
    tensors: u64,
    trainers: u64,
    workers: u64,
    copies: f64,
    seconds: f64,
}

/// The folder with the one package that the peers need beyond upstream's environment.
pub(super) fn safetensors() -> Result<PathBuf> {
    let pins = ["safetensors==0.6.2"];
    let env = PythonEnv::install("safetensors", &pins, Wheels::Runnable, &tools::progress)?;
    env.package("").context("the environment of safetensors has no packages")
}

pub(super) fn planning_bench() -> Command {
    shell::cargo("bench --quiet --package ray-ascend-reshard --bench planning")
}

impl Case {
    pub(super) fn checks(&self, program: &Path) -> Result<Vec<Check>> {
        let peers = self.peers()?;
        let (full, sparse) =
            (self.ours(program, &[])?, self.ours(program, &["--changed", "0.01"])?);
        // This mode's hashes are of torch's own gather and slice.
        let right =
            peers.iter().find(|peer| peer.mode == "memcpy").context("torch gave no hashes")?;
        let is_right = |hashes: &Vec<String>| *hashes == right.sha256;
        ensure!(is_right(&full.sha256) && is_right(&sparse.sha256), "our hashes are not torch's");
        ensure!(full.plans + sparse.plans == 0, "a sync was planned again");

        // The mode `dcp` handles only even splits, and does not count otherwise.
        let mut rivals =
            peers.iter().filter(|peer| peer.mode != "memcpy" && is_right(&peer.sha256));
        let best = rivals.clone().min_by(|a, b| a.median_s.total_cmp(&b.median_s));
        let (best, gloo) =
            best.zip(rivals.find(|peer| peer.mode == "gloo")).context("no peer ran")?;
        let (time, held) = (Seconds(full.median_s), Bytes(full.held_bytes));
        let memory = Bytes(full.extra_bytes.max(sparse.extra_bytes));
        Ok(vec![
            Check::new("A sync", time, 2.0, "memcpy", Seconds(full.memcpy_s)),
            Check::new(
                "A sync",
                time,
                0.5,
                &format!("the best peer, {}", best.mode),
                Seconds(best.median_s),
            ),
            Check::new("A sync", time, 0.1, "Gloo", Seconds(gloo.median_s)),
            Check::new(
                "What the workers read",
                Bytes(full.sent_bytes),
                1.02,
                "what they hold",
                held,
            ),
            Check::new(
                "The same with 1% changed",
                Bytes(sparse.sent_bytes),
                0.03,
                "what they hold",
                held,
            ),
            Check::new(
                "Extra memory in any process",
                memory,
                1.0,
                "the limit",
                Bytes((256 << 20).into()),
            ),
        ])
    }

    fn peers(&self) -> Result<Vec<Theirs>> {
        eprintln!("timing the peers' syncs");
        let (upstream, packages, home) =
            (interop::upstream()?, safetensors()?, tempfile::tempdir()?);
        // Ray leaves files in the home.
        let variables = [
            ("PYTHONPATH", &*packages.to_string_lossy()),
            ("HOME", &*home.path().to_string_lossy()),
            ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
        ];
        let script = |modes: &[&str]| {
            let mut python = Command::new(upstream.program("python"));
            python.args(["-W", "ignore", "dev/xtask/python/sync_peers.py"]).arg(&self.model);
            python.arg(format!("--tp={}", self.tp)).args(modes).envs(variables);
            python
        };
        let on_ray = script(&["--mode=ray-numpy"]);
        let alone = shell::output(&mut script(&["--mode=gloo", "--mode=dcp", "--mode=memcpy"]))?;
        let on_ray = on_cluster(&RayInstall::from(upstream), Mode::Default, &variables, on_ray)?;
        json_lines(&format!("{alone}\n{on_ray}"))
    }

    /// It fails if a byte was wrong.
    fn ours(&self, program: &Path, options: &[&str]) -> Result<Ours> {
        eprintln!("timing our sync {}", options.join(" "));
        let mut bench = Command::new(program);
        bench.args(["bench", "sync", "--json", &format!("--tp={}", self.tp)]).arg(&self.model);
        let line = shell::output(bench.args(options).env_remove("RAY_ADDRESS"))?;
        json_lines(&line)?.pop().context("it printed nothing")
    }
}

/// A planner that is linear in the number of copies takes no longer for each in a larger job, but
/// for the caches.
pub(super) fn planning_checks() -> Result<Vec<Check>> {
    let lines = shell::output(planning_bench().arg("--offline"))?;
    let [small, large] = &json_lines::<Planning>(&lines)?[..] else {
        bail!("the planner's benchmark did not print two lines");
    };
    let [(smaller, beside), (larger, ours)] = [small, large].map(|job| {
        let Planning { tensors, trainers, workers, copies, seconds } = job;
        (format!("{tensors} tensors, {trainers} to {workers}"), Seconds(seconds / copies))
    });
    Ok(vec![Check::new(format!("Planning a copy: {larger}"), ours, 1.5, &smaller, beside)])
}

fn json_lines<T: DeserializeOwned>(lines: &str) -> Result<Vec<T>> {
    eprintln!("{lines}");
    let results = lines.lines().filter(|line| line.starts_with('{'));
    Ok(results.map(serde_json::from_str).collect::<Result<_, _>>()?)
}
