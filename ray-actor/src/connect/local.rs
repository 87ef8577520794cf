//! A private one-node cluster.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs, io};

use sdk_loader::Installed;
use sdk_loader::devices::{DCU, ROCM_GPU};
use tether::Tether;

use super::output::start_forwarding;
use super::tools::{python, random_name};
use crate::error::{ErrorKind, Result};

/// Ray would pick the last three itself, and might then lose one to another process.
const PORT_FLAGS: [&str; 4] =
    ["--port", "--runtime-env-agent-port", "--dashboard-agent-grpc-port", "--metrics-export-port"];
const HOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Only small values belong in Ray's store, and its memory is taken as it is used.
const OBJECT_STORE_BYTES: u64 = 1 << 30;
/// With no dashboard nobody reads Ray's statistics, and they take a fifth of a small call's time.
const QUIET: [(&str, &str); 3] = [
    ("RAY_BACKEND_LOG_LEVEL", "error"),
    ("RAY_enable_metrics_collection", "0"),
    ("RAY_event_stats", "0"),
];

/// Ray's library reads the token once, so every private cluster of this process has this one.
static TOKEN: OnceLock<String> = OnceLock::new();

pub(super) struct LocalCluster {
    // Dropped first, to forward the last lines before the logs go.
    _output: deadline::Background,
    _node: Tether,
    pub(super) address: SocketAddr,
}

impl LocalCluster {
    pub(super) fn start(sdk: &Installed, resources: &BTreeMap<String, f64>) -> Result<Self> {
        sdk_loader::set_variable("RAY_AUTH_MODE", "token");
        // With a token of their own, users can point Ray's tools at this cluster.
        let choose = || {
            sdk_loader::variable("RAY_AUTH_TOKEN").unwrap_or_else(|| random_name() + &random_name())
        };
        sdk_loader::set_variable("RAY_AUTH_TOKEN", TOKEN.get_or_init(choose));
        let start = |node: &mut _, ports| Self::start_node(sdk, resources, node, ports);
        let cluster = Tether::on_free_ports("ray-", HOST, start).and_then(|(node, address)| {
            let output = start_forwarding(node.folder().join("session_latest/logs"))?;
            Ok(Self { _output: output, _node: node, address })
        });
        cluster.map_err(|error| {
            ErrorKind::Setup.because(format!(
                "cannot start a local Ray cluster: {error}\nCheck that Python can import Ray from {}",
                sdk.root.display()
            ))
        })
    }

    fn start_node(
        sdk: &Installed,
        resources: &BTreeMap<String, f64>,
        node: &mut Tether,
        ports: [u16; 4],
    ) -> io::Result<SocketAddr> {
        let script = node.folder().join("ray_start.py");
        fs::write(&script, include_str!("ray_start.py"))?;

        let mut resources = resources.clone();
        if let Some(&cards) = resources.get(DCU.resource) {
            resources.entry(ROCM_GPU.resource.to_owned()).or_insert(cards);
        }
        let mut ray = python(sdk);
        ray.arg(script).args(["start", "--head", "--block", "--disable-usage-stats"]);
        ray.args(["--include-dashboard=false", "--include-log-monitor=false", "--no-monitor"]);
        ray.args(["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]);
        ray.arg(format!("--node-ip-address={HOST}"));
        ray.args(PORT_FLAGS.iter().zip(ports).map(|(flag, port)| format!("{flag}={port}")));
        ray.arg("--temp-dir").arg(node.folder());
        let store_bytes = resources.remove("object_store_memory").map(|bytes| bytes as u64);
        ray.arg(format!("--object-store-memory={}", store_bytes.unwrap_or(OBJECT_STORE_BYTES)));
        for (name, flag) in [("CPU", "--num-cpus"), ("GPU", "--num-gpus"), ("memory", "--memory")] {
            ray.args(resources.remove(name).map(|amount| format!("{flag}={amount:.0}")));
        }
        ray.arg(format!("--resources={}", serde_json::json!(resources)));
        ray.env_remove("RAY_ADDRESS").envs([
            // Without this, Ray swaps a loopback address for the machine's outward one.
            ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
            ("RAY_USAGE_STATS_ENABLED", "0"),
            // Spare Python workers would only slow the start.
            ("RAY_enable_worker_prestart", "0"),
            ("RAY_prestart_worker_first_driver", "0"),
        ]);
        ray.envs(QUIET.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        // The head would keep about 2 KB for each call. A variable would not reach the driver,
        // which is the one that reports its calls.
        if env::var_os("RAY_task_events_report_interval_ms").is_none() {
            ray.arg(r#"--system-config={"task_events_report_interval_ms": 0}"#);
        }
        // Actors then resolve relative paths as the driver does.
        if let Ok(folder) = env::current_dir() {
            ray.current_dir(folder);
        }

        node.spawn(&ray)?;
        let written_last = node.folder().join("ray_current_cluster");
        let address = SocketAddr::new(HOST, ports[0]);
        node.wait_until(START_TIMEOUT, || written_last.exists().then_some(address))
    }
}
