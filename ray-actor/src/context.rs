//! What a running actor or function knows of itself.

use std::collections::BTreeSet;
use std::env;
use std::sync::OnceLock;

use crate::{ActorId, ErrorKind, Ray, Result};

/// Each accelerator's resource, and the variable that lists the devices which a process may use.
const VISIBLE_LISTS: [(&str, &str); 3] = [
    ("NPU", "ASCEND_RT_VISIBLE_DEVICES"),
    ("DCU", "HIP_VISIBLE_DEVICES"),
    ("GPU", "CUDA_VISIBLE_DEVICES"),
];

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
        // In a placement group the name has a suffix.
        let in_group = format!("{resource}_group_");
        let held = self.0.session().native.own_resources()?.into_iter();
        let held = held.filter(|(name, _)| name == resource || name.starts_with(&in_group));
        let indices: BTreeSet<usize> = held.map(|(_, index)| index).collect();

        let Some((variable, list)) = node_list(resource) else {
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

/// A visible list as it was before any narrowing.
fn node_list(resource: &str) -> Option<(&'static str, &'static str)> {
    static LISTS: OnceLock<[Option<String>; VISIBLE_LISTS.len()]> = OnceLock::new();
    let lists = LISTS.get_or_init(|| VISIBLE_LISTS.map(|(_, variable)| env::var(variable).ok()));
    let index = VISIBLE_LISTS.iter().position(|(name, _)| *name == resource)?;
    Some((VISIBLE_LISTS[index].1, lists[index].as_deref()?))
}

/// Ray does this for Python workers only.
pub(crate) fn show_only_assigned_accelerators() -> Result<()> {
    let Some(context) = Context::current() else { return Ok(()) };
    for (resource, variable) in VISIBLE_LISTS {
        let ids = context.accelerator_ids(resource)?;
        let opted_out = env::var(format!("RAY_EXPERIMENTAL_NOSET_{variable}"));
        if !ids.is_empty() && !opted_out.is_ok_and(|value| !matches!(&*value, "" | "0" | "false")) {
            sdk_loader::set_variable(variable, &ids.join(","));
        }
    }
    Ok(())
}
