//! Times the Python package beside Ray's object store, and holds it to its targets.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::python;
use crate::shell::{self, isolated};

const WORKLOADS: [(&str, [u64; 2]); 2] =
    [("9216 × 32 KiB", [9216, 32 << 10]), ("1 × 256 MiB", [1, 256 << 20])];
/// Each route, with its limit for each workload as a multiple of Ray's time with numpy.
const TARGETS: [(&str, &str, [f64; 2]); 3] = [
    ("yr", "`tensor_transport=\"YR\"`", [0.7, 1.5]),
    ("put", "`put` and `get`", [0.3, 0.9]),
    ("put-numpy", "the same with numpy", [0.3, 0.9]),
];

pub(crate) fn run() -> Result<()> {
    let mut peers = python::python(&python::optimized()?)?;
    peers.args(["-W", "ignore", "dev/xtask/python/peers.py", "local", "numpy,yr,put,put-numpy"]);
    peers.args(WORKLOADS.map(|(_, [count, bytes])| format!("{count}x{bytes}")));
    peers.env("YR_DS_WORKER_ARGS", "--shared_memory_size_mb=2048");
    let output = shell::output(&mut isolated(peers))?;
    let lines = output.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let milliseconds = |peer: &str, workload| {
        let is_it = |line: &&Value| line["peer"] == peer && line["workload"] == json!(workload);
        let line = lines.iter().find(is_it).filter(|line| line["correct"] == true);
        let seconds = line.and_then(|line| line["median_s"].as_f64());
        Ok::<_, anyhow::Error>(1000.0 * seconds.with_context(|| format!("{peer} was wrong"))?)
    };

    println!("| Case | Ours | Ray with numpy | Ratio | Target | |\n|---|--:|--:|--:|--:|---|");
    let mut are_met = true;
    for (peer, route, limits) in TARGETS {
        for ((case, workload), limit) in WORKLOADS.into_iter().zip(limits) {
            let (ours, rays) = (milliseconds(peer, workload)?, milliseconds("numpy", workload)?);
            let ratio = ours / rays;
            are_met &= ratio <= limit;
            let verdict = if ratio <= limit { "met" } else { "**missed**" };
            println!(
                "| {case}, by {route} | {ours:.1} ms | {rays:.1} ms | {ratio:.2} | ≤ {limit} | {verdict} |"
            );
        }
    }
    ensure!(are_met, "a target was missed");
    Ok(())
}
