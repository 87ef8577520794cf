//! Tries a connection in a child process, because Ray ends the process whose connection fails.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use sdk_loader::Installed;
use serde::{Deserialize, Serialize};
use tether::Tether;

use super::tools::{connect, explain};
use super::{address, ship};
use crate::connection::Addresses;
use crate::error::{Error, ErrorKind, Result};
use crate::launch::Launch;
use crate::scheduling::Obstacle;
use crate::scheduling::inspection::Inspector;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(4);
/// Holds the child's [`ChildInput`].
const VARIABLE: &str = "RAY_ASCEND_PROBE";
/// Starts the line of the child's answer, among whatever Ray prints.
const ANSWER: &str = "ray-ascend probe: ";

/// A cluster that this process could join.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The head's `ip:port`.
    pub address: String,
    /// The cluster's version of Ray, which is also the installed one.
    pub version: String,
    /// Each node's address, and what keeps a Rust program of this machine from running there.
    pub nodes: Vec<(String, Option<Obstacle>)>,
}

#[derive(Serialize, Deserialize)]
struct ChildInput {
    addresses: Addresses,
    /// The nodes are inspected with this launch, if there is one, for at most this long.
    inspection: Option<(Launch, Duration)>,
}

/// Checks that a Ray head answers at `address`. This needs no installed Ray.
pub fn reach(address: &str) -> Result<()> {
    address::reach(address, NETWORK_TIMEOUT).map(drop).map_err(|why| refusal(address, &why))
}

/// Checks the address, token and version of a cluster, as [`Config::init`](crate::Config::init)
/// does, and inspects each node. It ships no program, and shows in the cluster as a short job.
pub fn probe(address: &str, timeout: Duration) -> Result<Probe> {
    let deadline = deadline::after(timeout);
    let left = || deadline.saturating_duration_since(Instant::now());
    reach(address)?;
    let sdk = ray_sys::SDK.find()?;
    let mut launch = Launch::of_this_program(&sdk, &BTreeMap::new())?;
    launch.program = PathBuf::new();
    let (addresses, _shipper) = prepare(address, &sdk, &mut launch, left())?;
    let head = addresses.head.clone();
    let request = ChildInput { addresses, inspection: Some((launch, left() / 4 * 3)) };
    let nodes = ask_child(&request, left()).map_err(|why| refusal(address, &why))?;
    Ok(Probe { address: head, version: sdk.version, nodes })
}

/// Checks the version and uploads the package, using only the head. A raylet of another version
/// would abort. The cluster keeps the package while the tether lives.
pub(super) fn prepare(
    address: &str,
    sdk: &Installed,
    launch: &mut Launch,
    timeout: Duration,
) -> Result<(Addresses, Tether)> {
    let refuse = |why: String| refusal(address, &why);
    let (head, ours) = address::reach(address, timeout.min(NETWORK_TIMEOUT)).map_err(refuse)?;
    ray_sys::BRIDGE.build(sdk)?;
    let shipper = ship::ship(sdk, head, launch, timeout).map_err(refuse)?;
    Ok((Addresses { head: head.to_string(), node: ours.ip().to_string() }, shipper))
}

/// Fails where connecting to `addresses` would end this process.
pub(super) fn try_connection(
    address: &str,
    addresses: &Addresses,
    timeout: Duration,
) -> Result<()> {
    let request = ChildInput { addresses: addresses.clone(), inspection: None };
    ask_child(&request, timeout).map(drop).map_err(|why| refusal(address, &why))
}

pub(super) fn refusal(address: &str, why: &str) -> Error {
    ErrorKind::Connection.because(format!("cannot connect to Ray at {address:?}: {why}"))
}

fn ask_child(
    request: &ChildInput,
    timeout: Duration,
) -> Result<Vec<(String, Option<Obstacle>)>, String> {
    let output = run_child(request, timeout)
        .map_err(|error| format!("cannot run a trial connection: {error}"))?;
    let answer = output.lines().find_map(|line| line.strip_prefix(ANSWER));
    answer.and_then(|answer| serde_json::from_str(answer).ok()).ok_or_else(|| explain(&output))
}

fn run_child(request: &ChildInput, timeout: Duration) -> io::Result<String> {
    let mut output = tempfile::tempfile()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ray-ascend-probe").env(VARIABLE, serde_json::to_string(request)?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let (mut child, start) = (command.spawn()?, Instant::now());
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

/// The child's side. If this process is such a child, it connects and gives the line to print.
///
/// # Safety
/// This process must not be connected.
pub(crate) unsafe fn answer_if_asked() -> Option<Result<String>> {
    let ChildInput { addresses, inspection } =
        serde_json::from_str(&env::var(VARIABLE).ok()?).ok()?;
    // SAFETY: `prctl` with these arguments touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let answer = || {
        // SAFETY: the caller's promise.
        let native = Arc::new(unsafe { connect(&ray_sys::SDK.find()?, &addresses, None) }?);
        let survey = inspection
            .map(|(launch, timeout)| Inspector::new(&native, &launch).survey_waiting(timeout));
        native.close();
        let survey = survey.transpose()?.unwrap_or_default();
        let usable = survey.usable.iter().map(|node| (&node.address, None));
        let unusable = survey.unusable.iter().map(|(node, why)| (&node.address, Some(why)));
        Ok(format!("{ANSWER}{}", serde_json::json!(usable.chain(unusable).collect::<Vec<_>>())))
    };
    Some(answer())
}
