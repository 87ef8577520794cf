//! Runs the contestants, each once, and remembers their figures.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use testkit::{RayInstall, two_hosts};

use crate::{interop, shell};

/// The peers' stores: room for several transfers, so that none waits for a release.
const STORE_MIB: u64 = 2048;

/// A count of tensors, and the bytes of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(super) struct Workload(pub(super) u64, pub(super) u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Default,
    InPlace,
    FourReaders,
    TwoHosts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Peer {
    Upstream,
    Torch,
    Numpy,
}

/// A line of `ray-ascend bench transport --json`.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(super) struct Ours {
    pub(super) median_s: f64,
    pub(super) first_s: f64,
    pub(super) memcpy_s: f64,
    pub(super) tcp_s: Option<f64>,
    pub(super) sender_extra_bytes: f64,
    pub(super) reader_extra_bytes: f64,
    pub(super) stored_bytes: f64,
}

/// A line of `peers.py`.
#[derive(Deserialize)]
struct Theirs {
    peer: Peer,
    workload: Workload,
    median_s: f64,
    correct: bool,
}

pub(super) struct Lab {
    pub(super) program: PathBuf,
    /// What the peers run on one host, all at once, since they are slow to start.
    shared: Vec<Workload>,
    ours: BTreeMap<(Workload, Mode), Ours>,
    theirs: BTreeMap<Mode, Vec<Theirs>>,
}

impl Lab {
    pub(super) fn new(program: PathBuf, shared: impl Iterator<Item = Workload>) -> Self {
        Self { program, shared: shared.collect(), ours: BTreeMap::new(), theirs: BTreeMap::new() }
    }

    /// Each has a new cluster and store, so that its first transfer is the first after start-up.
    pub(super) fn ours(&mut self, workload: Workload, mode: Mode) -> Result<Ours> {
        if let Some(known) = self.ours.get(&(workload, mode)) {
            return Ok(*known);
        }
        eprintln!("timing {workload}, {mode:?}");
        let mut bench = Command::new(&self.program);
        bench.args(["bench", "transport", "--json", "--workload", &workload.argument()]);
        bench.env_remove("RAY_ADDRESS").args::<&[&str], _>(match mode {
            Mode::Default => &[],
            Mode::InPlace => &["--in-place"],
            Mode::FourReaders => &["--readers", "4"],
            Mode::TwoHosts => &["--across-nodes"],
        });
        // It fails if a byte was wrong.
        let line = match mode {
            Mode::TwoHosts => on_cluster(&RayInstall::pinned(), mode, &[], bench),
            _ => shell::output(&mut bench),
        }?;
        eprintln!("{line}");
        Ok(*self.ours.entry((workload, mode)).or_insert(serde_json::from_str(&line)?))
    }

    /// A peer's median, in seconds.
    pub(super) fn peer(&mut self, peer: Peer, workload: Workload, mode: Mode) -> Result<f64> {
        if !self.theirs.contains_key(&mode) {
            let lines = match mode {
                Mode::TwoHosts => run_peers("upstream", &[workload], mode),
                // Upstream is last, so that its workers take no time from the others.
                _ => run_peers("numpy,torch,upstream", &self.shared, mode),
            }?;
            self.theirs.insert(mode, lines);
        }
        let mut lines = self.theirs[&mode].iter();
        let line = lines.find(|line| (line.peer, line.workload) == (peer, workload));
        let line = line.with_context(|| format!("{peer:?} gave no time for {workload}"))?;
        ensure!(line.correct, "{peer:?} delivered wrong bytes for {workload}");
        Ok(line.median_s)
    }
}

fn run_peers(peers: &str, workloads: &[Workload], mode: Mode) -> Result<Vec<Theirs>> {
    eprintln!("timing {peers}, {mode:?}");
    let (upstream, home) = (interop::upstream()?, tempfile::tempdir()?);
    let mut python = Command::new(upstream.program("python"));
    python.args(["-W", "ignore", "dev/xtask/python/peers.py", head_address(mode), peers]);
    python.args(workloads.iter().map(Workload::argument));

    // Upstream looks for the datasystem's `dscli` on the path, and leaves files in the home.
    let path = format!("{}:{}", upstream.program("").display(), env::var("PATH")?);
    let variables = [
        ("PATH", &*path),
        ("HOME", &*home.path().to_string_lossy()),
        ("YR_DS_WORKER_ARGS", &*format!("--shared_memory_size_mb {STORE_MIB}")),
        ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", if mode == Mode::TwoHosts { "1" } else { "0" }),
    ];
    python.envs(variables);
    let lines = on_cluster(&RayInstall::from(upstream), mode, &variables, python)?;
    eprintln!("{lines}");
    let results = lines.lines().filter(|line| line.starts_with('{'));
    Ok(results.map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn head_address(mode: Mode) -> &'static str {
    if mode == Mode::TwoHosts { "10.77.0.1:6379" } else { "127.0.0.1:6379" }
}

/// Runs a driver beside the head of a new cluster, and gives what it printed.
pub(super) fn on_cluster(
    ray: &RayInstall,
    mode: Mode,
    variables: &[(&str, &str)],
    mut driver: Command,
) -> Result<String> {
    let hosts = (mode == Mode::TwoHosts).then(two_hosts);
    let store = format!("--object-store-memory={}", STORE_MIB << 20);
    let head = ray.start(hosts.as_ref().map(|[first, _]| first), &["--head", &store], variables);
    let _node = hosts.as_ref().map(|[_, second]| {
        ray.start(Some(second), &["--address", head_address(mode), &store], variables)
    });
    ray.configure(&mut driver).env("RAY_ADDRESS", head_address(mode));
    driver.env("RAY_TMPDIR", head.folder());
    if let Some([first, _]) = &hosts {
        driver = first.adopt(driver);
    }
    shell::output(&mut driver)
}

impl Workload {
    pub(super) fn bytes(self) -> f64 {
        (self.0 * self.1) as f64
    }

    fn argument(&self) -> String {
        format!("{}x{}", self.0, self.1)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(count, bytes @ 0x10_0000..) => write!(f, "{count} × {} MiB", bytes >> 20),
            Self(count, bytes) => write!(f, "{count} × {} KiB", bytes >> 10),
        }
    }
}
