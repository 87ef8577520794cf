//! A real Ray for `doctor` to examine.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use testkit::PATIENCE;
use tether::{Tether, free_ports};

pub(crate) const TOKEN: &str = "private";

/// A program of the environment that holds Ray in `lib/python3.x/site-packages/ray`.
fn beside_ray(name: &str) -> PathBuf {
    ray_sys::SDK.find().unwrap().root.ancestors().nth(4).unwrap().join("bin").join(name)
}

/// Has bash start a head with these flags, and returns it with its port.
pub(crate) fn start_ray(flags: &str) -> (Tether, u16) {
    let mut node = Tether::new("ray").unwrap();
    let [port] = free_ports(Ipv4Addr::LOCALHOST.into()).unwrap();
    let script = format!(
        r#""$0" start --head --block --node-ip-address=127.0.0.1 --port={port} --temp-dir="$PWD" \
           --include-dashboard=false --disable-usage-stats --num-cpus=0 \
           --object-store-memory=80000000 {flags}"#
    );
    let mut bash = Command::new("bash");
    bash.args(["-c", &script]).arg(beside_ray("ray")).env("HOME", node.folder());
    // Without this, Ray swaps a loopback address for the machine's outward one.
    bash.env("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0");
    node.spawn(bash.env("RAY_AUTH_MODE", "token").env("RAY_AUTH_TOKEN", TOKEN)).unwrap();
    let written_last = node.folder().join("ray_current_cluster");
    node.wait_until(2 * PATIENCE, || written_last.exists().then_some(())).unwrap();
    (node, port)
}
