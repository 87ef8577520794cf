//! The options of a new actor or a function call.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use serde_json::json;

use crate::call::{Call, Submitted};
use crate::error::{ErrorKind, Result};
use crate::handle::{ActorHandle, TypedHandle};
use crate::ids::ActorId;
use crate::invocation::FUNCTION_HOST;
use crate::native::{Options, Target};
use crate::object_ref::{ObjectRef, typed, untyped};
use crate::placement::PlacementGroup;
use crate::ray::Ray;
use crate::records::Node;
use crate::scheduling::resources::{self, PIN_AMOUNT};
use crate::scheduling::{Deferred, Demand, Placement, Selector, Waiter, actor_fields};
use crate::value::{Argument, Value};

/// Set in the processes that run functions. That keeps Ray from making an actor of one, which may
/// have seen all of the node's devices.
const ROLE: &str = "RAY_ASCEND_ROLE";
/// The role of a function that runs in an actor of its own, and of the functions that it calls.
const HOSTED: &str = "hosted functions";

/// An actor to [spawn](Self::spawn), or a function call to [submit](Self::submit).
///
/// An actor holds no resource unless it asks for one. A function holds one `CPU` while it runs.
#[derive(Debug)]
#[must_use = "nothing starts until `spawn`, `submit` or `run_in`"]
pub struct Remote<T> {
    pub(crate) call: Call,
    options: Options,
    env: BTreeMap<String, String>,
    bundle: Option<(PlacementGroup, usize)>,
    waits_for_nodes: bool,
    made: PhantomData<fn() -> T>,
}

/// Prepares a call of the constructor that is registered under `name`.
pub fn actor<H>(name: &str, arguments: Vec<Argument>, concurrency: u16) -> Remote<H> {
    let mut actor = Remote::new(Call::rust(name, arguments));
    // Python names a method by this class, and Ray ends an actor that is called without one.
    actor.call.callee.class = name.rsplit("::").nth(1).unwrap_or(name).to_owned();
    actor.options.concurrency = concurrency;
    actor
}

/// Prepares a call of the function that is registered under `name`.
pub fn function<T>(name: &str, arguments: Vec<Argument>) -> Remote<ObjectRef<T>> {
    // An actor keeps its CPU while it waits, and a function does not. So a function that runs in an
    // actor of its own might wait for good, if the functions that it calls needed a CPU too.
    let is_below_host = sdk_loader::variable(ROLE).as_deref() == Some(HOSTED);
    let (cpus, role) = if is_below_host { (0.0, HOSTED) } else { (1.0, "functions") };
    Remote::new(Call::rust(name, arguments)).resource("CPU", cpus).env(ROLE, role)
}

impl<T> Remote<T> {
    pub(crate) fn new(call: Call) -> Self {
        let (options, env, bundle, waits_for_nodes, made) = Default::default();
        Self { call, options, env, bundle, waits_for_nodes, made }
    }

    /// Holds this much of a resource, such as `NPU` or `CPU`: a whole number, or a fraction of one.
    pub fn resource(mut self, name: impl Into<String>, amount: impl Into<f64>) -> Self {
        let (name, amount) = (name.into(), amount.into());
        self.options.resources.retain(|(other, _)| *other != name);
        self.options.resources.extend((amount != 0.0).then_some((name, amount)));
        self
    }

    /// Runs on this node.
    pub fn on_node(self, node: &Node) -> Self {
        self.resource(node.pin(), PIN_AMOUNT)
    }

    /// Takes its resources from this bundle of a placement group.
    pub fn bundle(mut self, group: &PlacementGroup, index: usize) -> Self {
        self.bundle = Some((group.clone(), index));
        self
    }

    /// Sets a variable in its process.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Waits for a node that has the resources, instead of failing when there is none yet.
    pub fn wait_for_nodes(mut self) -> Self {
        self.waits_for_nodes = true;
        self
    }

    /// Chooses the nodes, and completes the options. If the call must wait for a later node, this
    /// gives what to pass to `place_later` once it is submitted.
    fn finish_options(&mut self, ray: &Ray, is_actor: bool) -> Result<Option<Deferred>> {
        let (connection, options) = (ray.connection(), &mut self.options);
        let scheduler = &connection.scheduler;
        resources::complete(&mut options.resources, &connection.native)?;
        let demand =
            Demand { request: &options.resources, is_actor, waits_for_nodes: self.waits_for_nodes };
        let is_python = self.call.is_python();

        let placement = if let Some((group, index)) = &self.bundle {
            let (place, bundle) = group.place(*index, demand.request)?;
            options.bundle = Some(place);
            Placement::Now(if is_python {
                Selector::default()
            } else {
                scheduler.selector_for(bundle)?
            })
        } else if is_python {
            scheduler.place_python(&demand)?
        } else {
            scheduler.place(&demand)?
        };
        options.runtime_env = match is_python {
            true => json!({"env_vars": self.env}),
            false => scheduler.inspector.launch_with_verdicts().runtime_env(&self.env)?,
        };
        if is_actor && !is_python {
            options.task_fields = actor_fields();
        }
        Ok(match placement {
            Placement::Now(selector) => {
                options.task_fields.extend(selector.task_fields(&connection.launch));
                None
            }
            Placement::Later(group_id) => {
                options.bundle = Some((group_id.clone(), 0));
                let arguments =
                    self.call.objects().map(|object| Arc::clone(&object.reference)).collect();
                Some(Deferred { group_id, request: options.resources.clone(), arguments })
            }
        })
    }
}

/// Returns once `new` and the caller's earlier calls have run. It gives the id of its process.
#[ray_actor_macros::remote]
pub(crate) fn process_id() -> u32 {
    std::process::id()
}

impl<H: TypedHandle> Remote<H> {
    /// Lets [`Ray::named_actor`] find it.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.options.name = name.into();
        self
    }

    /// Constructs it again, up to this many times, when its process dies. Calls that were pending
    /// then fail, and are not repeated. Refs and large values among the arguments of `new` are
    /// kept for that while the returned handle is.
    pub fn max_restarts(mut self, restarts: u32) -> Self {
        self.options.max_restarts = restarts.try_into().unwrap_or(-1);
        self
    }

    /// Starts the actor, without waiting for it. If its `new` fails, so does every call.
    pub fn spawn(mut self, ray: &Ray) -> Result<H> {
        let later = self
            .finish_options(ray, true)
            .map_err(|error| error.during(&self.call.callee.function))?;
        let (connection, name) = (ray.connection(), &self.options.name);
        let is_python = self.call.is_python();
        let submitted =
            self.call.submit(connection, Target::NewActor(&self.options), None, Vec::new());
        let Submitted { id, needs, .. } = submitted.map_err(|error| match error.kind() {
            ErrorKind::Other if !name.is_empty() => ErrorKind::NameTaken.because(format!(
                "an actor named {name:?} exists already. Get it with `named_actor`, or choose \
                 another name"
            )),
            _ => error,
        })?;
        let id = ActorId::try_from_bytes(id)?;
        if let Some(deferred) = later {
            connection.scheduler.place_later(Waiter::Actor(id), deferred);
        }
        let for_restarts = (self.options.max_restarts != 0).then(|| needs.clone());
        let actor = ActorHandle::new(connection, id, name.is_empty(), (for_restarts, self.bundle));
        if !needs.is_empty() {
            let constructed = match is_python {
                true => Call::python_method("__ray_ready__", Ok(Vec::new())).on_actor(&actor),
                false => process_id::remote().run_in(&actor),
            };
            let constructed = constructed.object?;
            needs.iter().for_each(|argument| argument.add_reader(&constructed.reference));
        }
        Ok(H::from_untyped(actor))
    }
}

impl<T: Value> Remote<ObjectRef<T>> {
    /// Runs the function on a worker of Ray's choice.
    pub fn submit(self, ray: &Ray) -> ObjectRef<T> {
        let connection = ray.connection();
        let submitted = match connection.scheduler.takes_functions_at(&connection.addresses.node) {
            Ok(false) if !connection.is_worker => self.submit_in_new_actor(ray),
            Ok(_) => self.submit_as_task(ray),
            Err(error) => Err(error),
        };
        submitted.unwrap_or_else(|error| typed(Err(error)))
    }

    fn submit_as_task(mut self, ray: &Ray) -> Result<ObjectRef<T>> {
        let (connection, name) = (ray.connection(), self.call.callee.function.clone());
        let later = self.finish_options(ray, false).map_err(|error| error.during(&name))?;
        let result = self.call.start(connection, Target::Function(&self.options), None, None);
        if let Some(deferred) = later {
            let waiter = Waiter::Function(Arc::clone(&untyped(&result)?.reference));
            connection.scheduler.place_later(waiter, deferred);
        }
        Ok(result)
    }

    fn submit_in_new_actor(self, ray: &Ray) -> Result<ObjectRef<T>> {
        let Self { call, options, env, bundle, waits_for_nodes, .. } = self.env(ROLE, HOSTED);
        // Like a function, the actor must not hold resources while it waits for its arguments.
        let awaited = call.objects().map(|object| Argument::Object(Ok(object.without_route())));
        let host = Call::rust(FUNCTION_HOST, awaited.collect());
        let host = Remote { call: host, options, env, bundle, waits_for_nodes, made: PhantomData };
        let host: ActorHandle =
            host.spawn(ray).map_err(|error| error.during(&call.callee.function))?;
        Ok(call.start(ray.connection(), Target::Actor(&host.id()), Some(&host), None))
    }

    /// Runs the function in an actor's process, in turn with its methods. Options have no effect.
    pub fn run_in(self, actor: &impl TypedHandle) -> ObjectRef<T> {
        self.call.on_actor(actor.untyped())
    }
}
