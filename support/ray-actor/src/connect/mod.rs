//! Becoming a cluster's driver.

mod address;
mod local;
mod output;
mod probe;

use std::env;
use std::sync::Arc;

pub(crate) use local::LocalCluster;
pub use probe::{Probe, probe};
pub(crate) use probe::{answer_probe, asked_to_probe};
use sdk_loader::Installed;

use crate::launch::Launch;
use crate::native::Native;
use crate::session::Session;
use crate::{Config, Result};

/// # Safety
/// This process must not be connected.
pub(crate) unsafe fn as_driver(config: &Config) -> Result<(Arc<Session>, Option<LocalCluster>)> {
    crate::worker::invocation::check_names()?;
    let sdk = ray_sys::SDK.find()?;
    let launch = Launch::of_this_program(&sdk, &config.default_env)?;
    let (cluster, address, node_address) = match config.existing_cluster() {
        Some(address) => {
            let Probe { address, node_address, .. } = probe(&address, probe::DEFAULT_TIMEOUT)?;
            (None, address, node_address)
        }
        None => {
            let cluster = LocalCluster::start(&sdk, &config.local_resources)?;
            let address = cluster.address();
            (Some(cluster), address.to_string(), address.ip().to_string())
        }
    };
    // SAFETY: the caller's promise.
    let native = unsafe { connect(&sdk, &address, &node_address, config.namespace.as_deref()) }?;
    Ok((Session::new(native, launch, address, node_address), cluster))
}

/// # Safety
/// This process must not be connected.
unsafe fn connect(
    sdk: &Installed,
    address: &str,
    node: &str,
    namespace: Option<&str>,
) -> Result<Native> {
    if env::var_os("RAY_BACKEND_LOG_LEVEL").is_none() {
        sdk_loader::set_variable("RAY_BACKEND_LOG_LEVEL", "error");
    }
    // Ray keeps a flag's value from one connection to the next, so each is always given.
    let flags = [
        format!("--ray_address={address}"),
        format!("--ray_node_ip_address={node}"),
        format!("--ray_code_search_path={}", sdk.root.join(ray_sys::SDK.marker).display()),
        format!("--ray_job_namespace={}", namespace.map_or_else(random_name, str::to_owned)),
    ];
    // SAFETY: the caller's promise.
    unsafe { Native::connect(ray_sys::functions(sdk)?, &flags, false) }
}

fn random_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}
