//! Tries a connection in a child process, because Ray ends the process whose connection fails.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use serde::Deserialize;

use super::{address, connect};
use crate::{ErrorKind, Result};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(45);
const NETWORK_TIMEOUT: Duration = Duration::from_secs(4);
/// Holds the head's address and this node's, for the child.
const VARIABLE: &str = "RAY_ASCEND_PROBE";
const ANSWER: &str = "ray-ascend probe: ";

/// A cluster that this process could join.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The head's `ip:port`.
    pub address: String,
    /// The IP address of the node on this machine.
    pub node_address: String,
    /// The cluster's version of Ray, which is also the installed one.
    pub version: String,
}

/// Checks the address, token and version of a cluster, as [`Config::init`](crate::Config::init)
/// does. It shows in the cluster as a short job.
pub fn probe(address: &str, timeout: Duration) -> Result<Probe> {
    let failed =
        |why| ErrorKind::Connection.because(format!("cannot connect to Ray at {address:?}: {why}"));
    let (head, ours) = address::reach(address, timeout.min(NETWORK_TIMEOUT)).map_err(failed)?;
    let sdk = ray_sys::SDK.find()?;
    ray_sys::BRIDGE.build(&sdk)?;

    let output = run_child(&format!("{head} {}", ours.ip()), timeout)
        .map_err(|error| failed(format!("cannot run a trial connection: {error}")))?;
    let Some(version) = output.lines().find_map(|line| line.strip_prefix(ANSWER)) else {
        return Err(failed(explain(&output, &sdk.version)));
    };
    if version != sdk.version {
        return Err(failed(format!(
            "the cluster runs Ray {version}, but {} is Ray {}. Install ray-cpp=={version} beside \
             the cluster's Ray on every node, and use that environment",
            sdk.root.display(),
            sdk.version
        )));
    }
    Ok(Probe {
        address: head.to_string(),
        node_address: ours.ip().to_string(),
        version: sdk.version,
    })
}

fn run_child(request: &str, timeout: Duration) -> io::Result<String> {
    let mut output = tempfile::tempfile()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ray-ascend-probe").env(VARIABLE, request).stdin(Stdio::null());
    let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > timeout {
            child.kill()?;
        }
        thread::sleep(Duration::from_millis(10));
    }
    let mut bytes = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn explain(output: &str, version: &str) -> String {
    let lowercase = output.to_lowercase();
    if lowercase.contains("token") || lowercase.contains("unauthenticated") {
        return "the cluster's token is missing or wrong. Set RAY_AUTH_MODE=token, and \
                RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head"
            .to_owned();
    }
    let fatal = output.lines().find(|line| line.contains("Check failed"));
    let said = fatal.or(output.lines().last()).unwrap_or("it did not answer in time").trim();
    format!(
        "{said}\nA driver must run on a node of the cluster (`ray start --address=...`), and the \
         cluster must run Ray {version}"
    )
}

pub(crate) fn asked_to_probe() -> Option<String> {
    env::var(VARIABLE).ok()
}

/// The child's side: connects, and gives the line to print.
///
/// # Safety
/// This process must not be connected.
pub(crate) unsafe fn answer_probe(request: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Metadata {
        ray_version: String,
    }
    // SAFETY: `prctl` with these arguments touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let (head, node) = request.split_once(' ').unwrap_or((request, ""));
    // SAFETY: the caller's promise.
    let native = unsafe { connect(&ray_sys::SDK.find()?, head, node, None) }?;
    let metadata = native.internal_value("cluster", "CLUSTER_METADATA")?.unwrap_or_default();
    native.close();
    let metadata = serde_json::from_slice::<Metadata>(&metadata);
    Ok(format!(
        "{ANSWER}{}",
        metadata.map_or("unknown".to_owned(), |metadata| metadata.ray_version)
    ))
}
