//! Starting a job, and what an actor of it has been given.

use std::env;
use std::sync::OnceLock;

use ascend_tensor::{Device, PhysicalId};
use ray_actor::{ActorId, Config, Context, Ray};

use crate::accelerators::Inventory;
use crate::{Error, Result};

/// Actors on an existing cluster don't inherit the driver's environment.
const FORWARDED: [&str; 4] =
    ["RAY_ASCEND_SIM", "RAY_ASCEND_STORE_WAIT", "YR_DS_WORKER_HOST", "YR_DS_WORKER_PORT"];

/// The NPU that Ray assigned to this actor.
static DEVICE: OnceLock<Device> = OnceLock::new();

/// Installs Ray and the datasystem unless they are there, and compiles the bridges to them.
/// It is safe to repeat, and tells `progress` each step.
pub fn setup(progress: impl Fn(&str)) -> Result<()> {
    ray_actor::setup(&progress)?;
    Ok(yr_transport::setup(&progress)?)
}

/// Connects to the cluster at `RAY_ADDRESS`, or starts a private one with this machine's
/// accelerators. It is [`config`] with nothing changed.
pub fn init() -> Result<Ray> {
    Ok(config()?.init()?)
}

/// Ray's settings for this machine: its accelerators, for a private cluster to declare, and the
/// simulator's and the datasystem's variables, for actors whose node doesn't set them.
pub fn config() -> Result<Config> {
    let mut config = Config::new();
    if config.is_local() {
        for (kind, count) in Inventory::detect()?.iter() {
            config = config.local_resource(kind.resource(), count.into());
        }
    }
    for (name, value) in env::vars_os() {
        if let (Some(name), Some(value)) = (name.to_str(), value.to_str())
            && FORWARDED.iter().any(|prefix| name.starts_with(prefix))
        {
            config = config.default_env(name, value);
        }
    }
    Ok(config)
}

/// The NPU that Ray assigned to this actor, or the first of several.
pub fn device() -> Result<Device> {
    if let Some(device) = assigned_device()? {
        return Ok(device);
    }
    Err(Error::invalid(if context()?.accelerator_ids("DCU")?.is_empty() {
        r#"this actor holds no NPU. Spawn it with `.resource("NPU", 1)`"#
    } else {
        "this actor holds a DCU, but HCCL and device tensors are for Ascend NPUs only. Send CPU \
         tensors by the YR transport"
    }))
}

pub(crate) fn assigned_device() -> Result<Option<Device>> {
    let Some(context) = Context::current() else { return Ok(None) };
    let is_actor = context.actor_id()?.is_some();
    // A process that runs functions may be given another device for each.
    if let Some(device) = DEVICE.get().filter(|_| is_actor) {
        return Ok(Some(*device));
    }
    let Some(id) = context.accelerator_ids("NPU")?.into_iter().next() else { return Ok(None) };
    let unreadable =
        |_| Error::invalid(format!("{id:?} in ASCEND_RT_VISIBLE_DEVICES is no device number"));
    let device = Device::open_physical(PhysicalId(id.parse().map_err(unreadable)?))?;
    let _ = DEVICE.set(device);
    Ok(Some(device))
}

pub(crate) fn context() -> Result<Context> {
    Context::current().ok_or_else(not_an_actor)
}

pub(crate) fn own_actor() -> Result<ActorId> {
    context()?.actor_id()?.ok_or_else(not_an_actor)
}

fn not_an_actor() -> Error {
    Error::invalid("this call only works in an actor. Move it into an actor's method")
}
