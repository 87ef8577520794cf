//! Checks a cluster's version, and sends this program to it. `ship.py` does the talking.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, process};

use sdk_loader::Installed;
use serde_json::json;
use tether::Tether;

use super::tools::{explain, python};
use crate::launch::{Launch, Package};
use crate::scheduling::inspection;

/// The largest message that Ray's head takes, unless its `RAY_max_grpc_message_size` says more.
const MESSAGE_BYTES: u64 = 512 << 20;
/// Of that, this is left for the bridge and for the zip's own records.
const SPARE_BYTES: u64 = 8 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// Gives `launch` its package, which the cluster keeps while the result lives. An error is a cause
/// and a fix.
pub(super) fn ship(
    sdk: &Installed,
    head: SocketAddr,
    launch: &mut Launch,
    timeout: Duration,
) -> Result<Tether, String> {
    let mut files = BTreeMap::new();
    let mut lacks_program = None;
    if launch.has_program() {
        let bridge = ray_sys::BRIDGE.build(sdk).map_err(|error| error.to_string())?;
        files.insert(launch.shipped_bridge(), bridge);
        // This is the running program, even if its file has been rebuilt since.
        let program = PathBuf::from(format!("/proc/{}/exe", process::id()));
        lacks_program = too_large(fs::metadata("/proc/self/exe").map_or(0, |file| file.len()));
        files.extend(lacks_program.is_none().then(|| (launch.shipped_program(), program)));
    }
    let shipper = start(sdk, head, files).map_err(|error| format!("cannot run Python: {error}"))?;
    let answer = |name, timeout| {
        let read = || fs::read_to_string(shipper.folder().join(name)).ok();
        // The script ends just after some answers.
        let answer = shipper.wait_until(timeout, read).ok().or_else(read);
        answer.ok_or_else(|| {
            explain(&String::from_utf8_lossy(&fs::read(shipper.log_file()).unwrap_or_default()))
        })
    };
    let version = answer("version", timeout)?;
    if version != sdk.version {
        return Err(other_version(&version, sdk));
    }
    launch.package = Some(Package { uri: answer("uri", UPLOAD_TIMEOUT)?, lacks_program });
    Ok(shipper)
}

fn start(
    sdk: &Installed,
    head: SocketAddr,
    mut files: BTreeMap<PathBuf, PathBuf>,
) -> io::Result<Tether> {
    let mut shipper = Tether::new("ray-ship-")?;
    let folder = shipper.folder();
    let module = format!("{}.py", inspection::MODULE.0);
    fs::write(folder.join(&module), inspection::MODULE.1)?;
    files.insert((&module).into(), module.into());
    let files = serde_json::to_value(files)?;
    let request = json!({"address": head, "version": sdk.version, "files": files});
    fs::write(folder.join("request.json"), request.to_string())?;
    fs::write(folder.join("ship.py"), include_str!("ship.py"))?;
    shipper.spawn(python(sdk).arg("ship.py"))?;
    Ok(shipper)
}

fn too_large(bytes: u64) -> Option<String> {
    let given = sdk_loader::variable("RAY_max_grpc_message_size");
    let message_bytes = given.and_then(|bytes| bytes.parse().ok()).unwrap_or(MESSAGE_BYTES);
    let most = message_bytes.saturating_sub(SPARE_BYTES);
    (bytes > most).then(|| {
        format!("at {} MiB is too large to ship: the limit is {} MiB", bytes >> 20, most >> 20)
    })
}

fn other_version(version: &str, sdk: &Installed) -> String {
    let (ours, root, tested) = (&sdk.version, sdk.root.display(), ray_sys::SDK.tested.join(", "));
    let use_it = format!(
        "run `pip install ray-cpp=={version}` in the environment of every node's Ray, start the \
         nodes again, and run this program in that environment"
    );
    if ray_sys::SDK.is_tested(version) {
        format!("the cluster runs Ray {version}, but {root} is Ray {ours}. To use it, {use_it}")
    } else {
        format!(
            "the cluster runs Ray {version}, which is untested (tested: {tested}). Start the \
             cluster from `pip install ray=={ours} ray-cpp=={ours}`; or, to try this version, set \
             RAY_ASCEND_ALLOW_UNTESTED=1, {use_it}"
        )
    }
}
