//! The options of a new actor or a function call.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use serde_json::json;

use crate::actor::Needs;
use crate::call::{Arguments, Call, Submitted};
use crate::native::{Options, Target};
use crate::object::{Object, typed};
use crate::value::Argument;
use crate::{
    ActorHandle, ActorId, ErrorKind, Node, ObjectRef, PlacementGroup, Ray, Result, TypedHandle,
    Value,
};

/// An actor to [spawn](Self::spawn), or a function call to [submit](Self::submit).
///
/// An actor holds no resource unless it asks for one. A function holds one `CPU` while it runs.
#[derive(Debug)]
#[must_use = "nothing starts until `spawn`, `submit` or `run_in`"]
pub struct Remote<T> {
    call: Call,
    options: Options,
    env: BTreeMap<String, String>,
    bundle: Option<(PlacementGroup, usize)>,
    waits_for_nodes: bool,
    made: PhantomData<fn() -> T>,
}

/// Prepares a call of the constructor that is registered under `name`.
pub fn actor<H>(name: &str, arguments: Vec<Argument>, concurrency: u16) -> Remote<H> {
    let mut actor = Remote::new(Call::rust(name, arguments));
    actor.options.concurrency = concurrency;
    actor
}

/// Prepares a call of the function that is registered under `name`.
pub fn function<T>(name: &str, arguments: Vec<Argument>) -> Remote<ObjectRef<T>> {
    // The variable keeps Ray from making an actor of a worker that has run functions, and so may
    // have seen all of the node's devices.
    Remote::new(Call::rust(name, arguments))
        .resource("CPU", 1.0)
        .env("RAY_ASCEND_ROLE", "functions")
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
        self.resource(format!("node:{}", node.address), 0.001)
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

    fn finish_options(&mut self, ray: &Ray) -> Result<()> {
        ray.complete(&mut self.options.resources)?;
        let request = &self.options.resources;
        if let Some((group, index)) = &self.bundle {
            self.options.bundle = Some(group.place(*index, request)?);
        } else if !self.waits_for_nodes && !request.is_empty() {
            ray.check_feasible(request)?;
        }
        let runtime_env = match self.call.arguments {
            Arguments::Rust(_) => ray.session().launch.runtime_env(&self.env)?,
            Arguments::Python(_) => json!({"env_vars": self.env}),
        };
        self.options.runtime_env_info =
            json!({"serializedRuntimeEnv": runtime_env.to_string()}).to_string();
        Ok(())
    }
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
        self.finish_options(ray).map_err(|error| error.during(&self.call.callee.function))?;
        let (session, name) = (ray.session(), &self.options.name);
        let submitted = self.call.submit(session, Target::NewActor(&self.options), None, &[]);
        let Submitted { id, needs } = submitted.map_err(|error| match error.kind() {
            ErrorKind::Other if !name.is_empty() => ErrorKind::NameTaken.because(format!(
                "an actor named {name:?} exists already. Get it with `named_actor`, or choose \
                 another name"
            )),
            _ => error,
        })?;
        let may_restart = self.options.max_restarts != 0;
        let _arguments = if may_restart { needs.clone() } else { Vec::new() };
        let kept = Needs { _arguments, _group: self.bundle.map(|(group, _)| group) };
        let actor = ActorHandle::new(session, ActorId::try_from_bytes(id)?, name.is_empty(), kept);
        if !needs.is_empty() {
            let constructed = actor.ready().object?;
            needs.iter().for_each(|argument| argument.add_reader(&constructed.reference));
        }
        Ok(H::from_untyped(actor))
    }
}

impl<T: Value> Remote<ObjectRef<T>> {
    /// Runs the function on a worker of Ray's choice.
    pub fn submit(mut self, ray: &Ray) -> ObjectRef<T> {
        let name = self.call.callee.function.clone();
        typed(self.finish_options(ray).map_err(|error| error.during(&name)).and_then(|()| {
            let result =
                self.call.start(ray.session(), Target::Function(&self.options), None, &[])?;
            Ok(Object::new(result, &name, None, None))
        }))
    }

    /// Runs the function in an actor's process, in turn with its methods. Options have no effect.
    pub fn run_in(self, actor: &impl TypedHandle) -> ObjectRef<T> {
        actor.untyped().call(self.call)
    }
}
