//! What a running actor or function knows of itself.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::sync::LazyLock;

use sdk_loader::devices::{CUDA_GPU, DCU, NPU, Names, ROCM_GPU};

use super::dcus;
use crate::error::{ErrorKind, Result};
use crate::ids::ActorId;
use crate::ray::Ray;

/// Each accelerator's list of visible devices, as the node set it and before any narrowing.
static VISIBLE_LISTS: LazyLock<[(Names, Option<String>); 3]> = LazyLock::new(|| {
    let gpu = if Path::new("/dev/kfd").exists() { ROCM_GPU } else { CUDA_GPU };
    [NPU, DCU, gpu].map(|names| (names, env::var(names.visible_variable).ok()))
});

/// The running actor or remote function.
#[derive(Clone, Debug)]
pub struct Context(Ray);

impl Context {
    /// The context of this process, if it is one of Ray's workers.
    pub fn current() -> Option<Self> {
        Ray::current().filter(|ray| ray.connection().is_worker).map(Self)
    }

    /// The worker's connection, through which it can start and call other actors.
    pub fn ray(&self) -> &Ray {
        &self.0
    }

    /// This actor's id. A plain remote function has none.
    pub fn actor_id(&self) -> Result<Option<ActorId>> {
        self.0.connection().native.own_actor()
    }

    /// The devices of a resource, such as `NPU`, that Ray assigned to this worker, in order.
    ///
    /// They are physical ids: entries of the node's visible list, if it has one. Before an actor's
    /// `new` runs, that list is narrowed to them, as it is in Python.
    pub fn accelerator_ids(&self, resource: &str) -> Result<Vec<String>> {
        let held = self.0.connection().native.own_resources()?;
        let units = |resource: &str| -> BTreeMap<usize, f64> {
            // In a placement group the name has a suffix.
            let in_group = format!("{resource}_group_");
            let held =
                held.iter().filter(|(name, ..)| name == resource || name.starts_with(&in_group));
            held.map(|(_, index, amount)| (*index, *amount)).collect()
        };
        let (own, gpus) = (units(resource), units(ROCM_GPU.resource));
        let indices = if resource != DCU.resource || own.is_empty() {
            own.into_keys().collect()
        } else if gpus.is_empty() {
            dcus::claim(&self.0, own.values().sum())?
        } else {
            gpus.into_keys().collect()
        };

        let list = VISIBLE_LISTS.iter().find(|(names, _)| names.resource == resource);
        let Some((Names { visible_variable: variable, .. }, Some(list))) = list else {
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

/// Narrows each visible list to this actor's devices. Ray does this for Python workers only.
pub(super) fn show_only_assigned_accelerators() -> Result<()> {
    let Some(context) = Context::current() else { return Ok(()) };
    for (names, _) in &*VISIBLE_LISTS {
        let ids = context.accelerator_ids(names.resource)?;
        let switch = format!("RAY_EXPERIMENTAL_NOSET_{}", names.visible_variable);
        let keeps_list = match context.0.connection().launch.has_ray_since(54) {
            true => sdk_loader::is_true(&switch),
            false => env::var_os(&switch).is_some_and(|value| !value.is_empty()),
        };
        if !ids.is_empty() && !keeps_list {
            sdk_loader::set_variable(names.visible_variable, &ids.join(","));
        }
        if *names == DCU && !ids.is_empty() {
            // The GPUs that it holds are those same cards.
            break;
        }
    }
    Ok(())
}
