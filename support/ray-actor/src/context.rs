//! What a running actor or function knows of itself.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::sync::LazyLock;

use crate::resources::{DCU, NUMBERS_DCUS};
use crate::{ActorId, ErrorKind, Ray, Result, cards};

/// Each accelerator's resource, the variable that lists the devices which a process may use, and
/// that list as it was before any narrowing.
static VISIBLE_LISTS: LazyLock<[(&str, &str, Option<String>); 3]> = LazyLock::new(|| {
    let has_rocm = Path::new("/dev/kfd").exists();
    let for_gpus = if has_rocm { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" };
    [("NPU", "ASCEND_RT_VISIBLE_DEVICES"), ("DCU", "HIP_VISIBLE_DEVICES"), ("GPU", for_gpus)]
        .map(|(resource, variable)| (resource, variable, env::var(variable).ok()))
});

/// The running actor or remote function.
#[derive(Clone, Debug)]
pub struct Context(Ray);

impl Context {
    /// The context of this process, if it is one of Ray's workers.
    pub fn current() -> Option<Self> {
        Ray::current().filter(|ray| ray.session().is_worker).map(Self)
    }

    /// The worker's connection, through which it can start and call other actors.
    pub fn ray(&self) -> &Ray {
        &self.0
    }

    /// This actor's id. A plain remote function has none.
    pub fn actor_id(&self) -> Result<Option<ActorId>> {
        self.0.session().native.own_actor()
    }

    /// The devices of a resource, such as `NPU`, that Ray assigned to this worker, in order.
    ///
    /// They are physical ids: entries of the node's visible list, if it has one. Before an actor's
    /// `new` runs, that list is narrowed to them, as it is in Python.
    pub fn accelerator_ids(&self, resource: &str) -> Result<Vec<String>> {
        let held = self.0.session().native.own_resources()?;
        let units = |resource: &str| -> BTreeMap<usize, f64> {
            // In a placement group the name has a suffix.
            let in_group = format!("{resource}_group_");
            let held =
                held.iter().filter(|(name, ..)| name == resource || name.starts_with(&in_group));
            held.map(|(_, index, amount)| (*index, *amount)).collect()
        };
        let (own, gpus) = (units(resource), units(NUMBERS_DCUS));
        let indices = if resource != DCU || own.is_empty() {
            own.into_keys().collect()
        } else if gpus.is_empty() {
            cards::claim(self, own.values().sum())?
        } else {
            gpus.into_keys().collect()
        };

        let list = VISIBLE_LISTS.iter().find(|(name, ..)| *name == resource);
        let Some((_, variable, Some(list))) = list else {
            return Ok(indices.iter().map(usize::to_string).collect());
        };
        let entry = |index| {
            let entry = list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).nth(index);
            entry.map(str::to_owned).ok_or_else(|| {
                ErrorKind::InvalidInput.because(format!(
                    "Ray assigned {resource} number {index}, but the node has {variable}={list}. \
                     Declare no more {resource}s than that list has"
                ))
            })
        };
        indices.into_iter().map(entry).collect()
    }
}

/// Ray does this for Python workers only.
pub(crate) fn show_only_assigned_accelerators() -> Result<()> {
    let Some(context) = Context::current() else { return Ok(()) };
    for (resource, variable, _) in &*VISIBLE_LISTS {
        let ids = context.accelerator_ids(resource)?;
        let opted_out = env::var(format!("RAY_EXPERIMENTAL_NOSET_{variable}"));
        if !ids.is_empty() && !opted_out.is_ok_and(|value| !matches!(&*value, "" | "0" | "false")) {
            sdk_loader::set_variable(variable, &ids.join(","));
        }
        if *resource == DCU && !ids.is_empty() {
            // Its GPUs are those same cards.
            break;
        }
    }
    Ok(())
}
