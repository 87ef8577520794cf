//! Becoming a cluster's driver.
//!
//! A cluster that we did not start is approached in steps, each of which is safe once the one
//! before has passed: a greeting to the [address]; its version, and the upload of this program
//! ([ship]); a connection from a child process ([probe]); our own; and the nodes' inspection.

mod address;
pub(crate) mod exit;
mod local;
mod output;
pub(crate) mod probe;
mod ship;
mod tools;

use std::any::Any;
use std::fs;
use std::time::Duration;

use self::local::LocalCluster;
use self::output::start_forwarding;
use crate::config::Config;
use crate::connection::{Addresses, Connection};
use crate::error::Result;
use crate::launch::Launch;
use crate::ray::{OpenConnection, Ray};
use crate::{ids, invocation};

const STEP_TIMEOUT: Duration = Duration::from_secs(45);
/// The nodes' time to fetch a large program, if none has done so sooner.
const FIRST_NODE_TIMEOUT: Duration = Duration::from_secs(300);

impl Config {
    /// Connects, or starts a private cluster on loopback with its own ports and token.
    ///
    /// On an existing cluster, it sends this program to the nodes, and fails unless one of them can
    /// run it.
    ///
    /// In an actor, or while another [`Ray`] is alive, this gives that connection instead and the
    /// settings have no effect. So tests that run at once share one cluster.
    pub fn init(&self) -> Result<Ray> {
        // SAFETY: `current_or` calls this only if there is no connection, and keeps it so.
        Ray::current_or(|| unsafe { as_driver(self) })
    }
}

impl Ray {
    /// [`Config::init`] with the defaults.
    pub fn init() -> Result<Self> {
        Config::new().init()
    }
}

/// # Safety
/// This process must not be connected.
unsafe fn as_driver(config: &Config) -> Result<OpenConnection> {
    invocation::check_names()?;
    let existing = config.existing_cluster();
    // A wrong address is a better thing to report than a missing Ray.
    existing.as_deref().map(probe::reach).transpose()?;
    let sdk = ray_sys::SDK.find()?;
    let mut launch = Launch::of_this_program(&sdk, &config.default_env)?;
    let mut collector = None;
    let (addresses, helpers): (_, Box<dyn Any + Send + Sync>) = match &existing {
        Some(address) => {
            let (addresses, shipper) = probe::prepare(address, &sdk, &mut launch, STEP_TIMEOUT)?;
            probe::try_connection(address, &addresses, STEP_TIMEOUT)?;
            let folder = collector.insert(shipper.folder().to_owned());
            // The forwarder is dropped first, to read the last lines before the folder goes.
            (addresses, Box::new((start_forwarding(folder.clone()).ok(), shipper)))
        }
        None => {
            ray_sys::BRIDGE.build(&sdk)?;
            let cluster = LocalCluster::start(&sdk, &config.local_resources)?;
            let (head, node) = (cluster.address.to_string(), cluster.address.ip().to_string());
            (Addresses { head, node }, Box::new(cluster))
        }
    };
    // SAFETY: the caller's promise.
    let native = unsafe { tools::connect(&sdk, &addresses, config.namespace.as_deref()) }?;
    let connection = Connection::new(native, launch, addresses, None)?;
    if let Some(address) = &existing {
        check_nodes(address, &connection).inspect_err(|_| connection.native.close())?;
    }
    if let Some(folder) = collector
        && let Ok(job) = connection.native.job_id()
    {
        let _ = fs::write(folder.join("job"), ids::hex(&job));
    }
    Ok(OpenConnection { connection, helpers: Some(helpers) })
}

fn check_nodes(address: &str, connection: &Connection) -> Result<()> {
    let inspector = &connection.scheduler.inspector;
    let mut survey = inspector.survey()?;
    if survey.usable.is_empty() {
        survey = inspector.survey_waiting(FIRST_NODE_TIMEOUT)?;
    }
    let version = &connection.launch.ray_version;
    let is_at_risk = survey.unusable.iter().any(|(_, why)| !why.has_cpp_workers);
    let problem = if survey.usable.is_empty() {
        "no node can run this program".to_owned()
    } else if is_at_risk && !ray_sys::SDK.is_tested(version) {
        format!("Ray {version} is untested, so every node needs ray-cpp, or it might abort")
    } else {
        return Ok(());
    };
    Err(probe::refusal(address, &format!("{problem}: {}", survey.obstacles())))
}
