//! Keeps actors, functions and placement groups on the nodes that can run this program.
//!
//! This is a matter of safety: a raylet without ray-cpp aborts, with every job on its node, when it
//! is to start a C++ task, which is what ours are. So on a cluster that we did not start:
//!
//! - Each node is [inspected](inspection) once, by a Python task, before anything else goes there.
//! - Every task carries a [selector] that lists the nodes which it may use. Where an autoscaler
//!   starts nodes from a template, and all of them so far have been usable as they came, it lists
//!   that group of nodes instead. Ray can then scale up for the task, or restart an actor on a replacement node.
//! - A task's request passes through a raylet that no selector chooses, and Ray 2.54 and later abort
//!   on that alone. An actor's request avoids it with [`actor_fields`]. A function's goes to the
//!   caller's own raylet, so if that node is unusable, the function runs in an actor of its own.
//! - A task that must wait for some other later node takes the way of [waiting].
//! - A placement group starts no process, so it may land anywhere. [reserving] gets it onto usable
//!   nodes before a task is put into it.

mod bundles;
mod feasibility;
pub(crate) mod inspection;
mod reserving;
pub(crate) mod resources;
mod selector;
mod survey;
mod waiting;

use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use bundles::Bundles;
pub use bundles::Strategy;
use parking_lot::Mutex;
pub(crate) use selector::{Selector, actor_fields};
pub use survey::Obstacle;
pub(crate) use waiting::{Deferred, Waiter};

use self::inspection::Inspector;
use self::resources::{Request, fits};
use self::survey::Survey;
use self::waiting::Waiting;
use crate::error::Result;
use crate::ids::Id;
use crate::launch::Launch;
use crate::native::Native;
use crate::records::{self, Node};

/// How long the head's view of the free resources may miss an actor that was just submitted.
const REPORT_DELAY: Duration = Duration::from_secs(2);

pub(crate) struct Scheduler {
    native: Arc<Native>,
    pub(crate) inspector: Inspector,
    /// Whether bundles have selectors that Ray follows. A private cluster needs none.
    confines: bool,
    /// A private cluster has one node, which is usable, and never gets another.
    is_private: bool,
    is_worker: bool,
    recent_actors: Mutex<Vec<(Instant, Request)>>,
    /// The requests that the `ray-waiting` thread has not taken yet, or `None` if it does not run.
    waiting: Mutex<Option<Vec<Waiting>>>,
}

/// An actor or a function that is in no placement group of the user's.
pub(crate) struct Demand<'a> {
    pub(crate) request: &'a Request,
    pub(crate) is_actor: bool,
    pub(crate) waits_for_nodes: bool,
}

/// How to submit a [`Demand`].
pub(crate) enum Placement {
    Now(Selector),
    /// Into the first bundle of the group with this id. Then call [`Scheduler::place_later`].
    Later(Id),
}

impl Scheduler {
    pub(crate) fn new(native: &Arc<Native>, launch: &Launch, is_worker: bool) -> Arc<Self> {
        Arc::new(Self {
            native: Arc::clone(native),
            inspector: Inspector::new(native, launch),
            confines: launch.has_ray_since(54) && launch.package.is_some(),
            is_private: launch.package.is_none(),
            is_worker,
            recent_actors: Mutex::default(),
            waiting: Mutex::default(),
        })
    }

    pub(crate) fn place(&self, demand: &Demand) -> Result<Placement> {
        let Demand { request, is_actor, waits_for_nodes } = *demand;
        let has_room = |survey: &Survey| survey.usable.iter().any(|node| fits(request, node));
        // Functions come by the thousand, so they ask the head only now and then.
        let quick = (!is_actor || self.is_private).then(|| self.inspector.quick_survey());
        let quick = quick.transpose()?.filter(|survey| has_room(survey));
        let survey = quick.map_or_else(|| self.inspector.survey(), Ok)?;
        if !waits_for_nodes || request.is_empty() {
            feasibility::check_task(request, &survey)?;
        }
        if self.is_private {
            return Ok(Placement::Now(Selector::default()));
        }
        // An actor that has to queue should also get a node that joins meanwhile. That takes a
        // placement group, which would outlive a worker process that is killed.
        let may_queue = is_actor
            && (waits_for_nodes || !self.is_worker)
            && !request.is_empty()
            && survey.node_groups(slice::from_ref(request)).is_none()
            && self.can_rename(&survey);
        if !has_room(&survey) || may_queue && !self.is_free(request, &survey)? {
            return Ok(Placement::Later(bundles::new_id(&self.native)?));
        }
        Ok(Placement::Now(survey.selector(slice::from_ref(request))))
    }

    /// Whether a function's request would be safe with this process's raylet.
    pub(crate) fn takes_functions_at(&self, address: &str) -> Result<bool> {
        if self.is_private {
            return Ok(true);
        }
        let Survey { usable, unusable } = &*self.inspector.quick_survey()?;
        let is_here = |node: &Node| node.address == address;
        Ok(usable.iter().any(is_here) && !unusable.iter().any(|(node, _)| is_here(node)))
    }

    /// Python code runs on any node.
    pub(crate) fn place_python(&self, demand: &Demand) -> Result<Placement> {
        if !demand.waits_for_nodes {
            let survey = Survey { usable: records::nodes(&self.native)?, unusable: Vec::new() };
            feasibility::check_task(demand.request, &survey)?;
        }
        Ok(Placement::Now(Selector::default()))
    }

    /// For a task in a placement group's `bundle`.
    pub(crate) fn selector_for(&self, bundle: &Request) -> Result<Selector> {
        // A confined group needs none. And where Ray confines, it also cancels a task that lists
        // nodes, if the first raylet has not yet heard of the task's bundle.
        if self.is_private || self.confines {
            return Ok(Selector::default());
        }
        Ok(self.inspector.quick_survey()?.selector(slice::from_ref(bundle)))
    }

    /// Whether a new actor could start at once. If so, it counts as holding its resources.
    fn is_free(&self, request: &Request, survey: &Survey) -> Result<bool> {
        let free = records::with_free_resources(&self.native, &survey.usable)?;
        let mut recent = self.recent_actors.lock();
        recent.retain(|(submitted, _)| submitted.elapsed() < REPORT_DELAY);
        let all: Vec<_> = recent.iter().map(|(_, held)| held).chain([request]).cloned().collect();
        let is_free = bundles::plan(&all, Strategy::Pack, &free).is_some();
        recent.extend(is_free.then(|| (Instant::now(), request.clone())));
        Ok(is_free)
    }
}
