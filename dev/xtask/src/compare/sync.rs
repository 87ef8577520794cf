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
use crate::{interop, python, shell, tools};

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
    first_s: f64,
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
    first_s: f64,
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
        let (peers, [send, publish, deltas]) = (self.peers()?, self.ours_from_python()?);
        let (full, sparse) =
            (self.ours(program, &[])?, self.ours(program, &["--changed", "0.01"])?);
        // This mode's hashes are of torch's own gather and slice.
        let right =
            peers.iter().find(|peer| peer.mode == "memcpy").context("torch gave no hashes")?;
        let is_right = |hashes: &Vec<String>| *hashes == right.sha256;
        let ours = [&full.sha256, &sparse.sha256, &send.sha256, &publish.sha256, &deltas.sha256];
        ensure!(ours.into_iter().all(is_right), "our hashes are not torch's");
        ensure!(full.plans + sparse.plans == 0, "a sync was planned again");

        // The mode `dcp` handles only even splits, and does not count otherwise.
        let rivals = peers.iter().filter(|peer| peer.mode != "memcpy" && is_right(&peer.sha256));
        let best =
            rivals.min_by(|a, b| a.median_s.total_cmp(&b.median_s)).context("no peer ran")?;
        let (held, memory) =
            (Bytes(full.held_bytes), Bytes(full.extra_bytes.max(sparse.extra_bytes)));
        let beside_memcpy = |case, seconds, limit| {
            Check::new(case, Seconds(seconds), limit, "memcpy", Seconds(full.memcpy_s))
        };
        let best_name = format!("the best peer, {}", best.mode);
        Ok(vec![
            Check::new("`send`", Seconds(send.median_s), 0.33, &best_name, Seconds(best.median_s)),
            beside_memcpy("`send`", send.median_s, 1.4),
            beside_memcpy("The first `send`", send.first_s, 8.0),
            beside_memcpy("`publish` and `pull`", publish.median_s, 2.1),
            beside_memcpy("The same with 1% changed", deltas.median_s, 2.8),
            beside_memcpy("`send`, from Rust", full.median_s, 1.4),
            beside_memcpy("The first from Rust", full.first_s, 8.0),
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

    fn ours_from_python(&self) -> Result<[Theirs; 3]> {
        eprintln!("timing our syncs from Python");
        let mut script = python::python(&python::optimized()?)?;
        script.args(["-W", "ignore", "dev/xtask/python/sync_peers.py"]).arg(&self.model);
        script.arg(format!("--tp={}", self.tp)).args([
            "--mode=send",
            "--mode=publish",
            "--mode=deltas",
        ]);
        json_lines(&shell::output(&mut script)?)?.try_into().ok().context("a mode printed nothing")
    }

    /// It fails if a byte was wrong.
    fn ours(&self, program: &Path, options: &[&str]) -> Result<Ours> {
        eprintln!("timing our sync {}", options.join(" "));
        let mut bench = Command::new(program);
        bench.args(["bench", "sync", "--json", &format!("--tp={}", self.tp)]).arg(&self.model);
        let line = shell::output(bench.args(options))?;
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
