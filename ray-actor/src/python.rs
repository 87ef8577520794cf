//! Calls to and from Python, with values as msgpack.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::call::{Arguments, Call};
use crate::envelope::{self, Encoded};
use crate::error::{Cause, Error, ErrorKind, Result};
use crate::future::GetFuture;
use crate::handle::{ActorHandle, TypedHandle};
use crate::native::Callee;
use crate::object::{DEFAULT_TIMEOUT, Object};
use crate::object_ref::{ObjectRef, untyped};
use crate::ray::Ray;
use crate::remote::Remote;
use crate::value;

/// An actor of a Python class.
#[derive(Clone, Debug)]
pub struct PythonActor(ActorHandle);

/// The future result of a Python method. It can't be passed on: get or await it, and pass the value.
#[derive(Debug)]
#[must_use = "a failure shows only when the ref is used; `let _ =` ignores it"]
pub struct PythonRef<T>(ObjectRef<Encoded>, PhantomData<fn() -> T>);

/// An argument for Python: any value that serde can write, or `Tensors`.
pub trait ToPython {
    #[doc(hidden)]
    fn to_python(&self) -> Result<Encoded, Cause>;
}

impl<T: Serialize> ToPython for T {
    fn to_python(&self) -> Result<Encoded, Cause> {
        value::pack(self)
    }
}

/// A result of Python: any value that serde can read, or `Tensors`.
pub trait FromPython: Sized {
    #[doc(hidden)]
    fn from_python_result(encoded: Encoded) -> Result<Self, Cause>;
}

impl<T: DeserializeOwned> FromPython for T {
    fn from_python_result(encoded: Encoded) -> Result<Self, Cause> {
        value::unpack(&encoded)
    }
}

/// Positional arguments for Python: a tuple of up to eight [`ToPython`] values.
pub trait PythonArgs {
    #[doc(hidden)]
    fn encode(&self) -> Result<Vec<Encoded>>;
}

macro_rules! tuples {
    ($(($($index:tt $item:ident),*))*) => {$(
        impl<$($item: ToPython),*> PythonArgs for ($($item,)*) {
            fn encode(&self) -> Result<Vec<Encoded>> {
                Ok(vec![$(self.$index.to_python().map_err(envelope::unserializable)?),*])
            }
        }
    )*};
}

tuples! {
    () (0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
}

impl PythonActor {
    /// Prepares an actor of a `@ray.remote` class, whose module its node can import.
    pub fn remote(module: &str, class: &str, arguments: impl PythonArgs) -> Remote<Self> {
        let callee =
            Callee { module: module.into(), class: class.into(), function: "__init__".into() };
        Remote::new(Call { callee, arguments: Arguments::Python(arguments.encode()) })
    }

    /// Calls a method. One that takes or returns tensors needs `@ray_ascend.rust_callable`.
    pub fn call<T: FromPython>(&self, method: &str, arguments: impl PythonArgs) -> PythonRef<T> {
        PythonRef(Call::python_method(method, arguments.encode()).on_actor(&self.0), PhantomData)
    }

    /// Ends the actor for good.
    pub fn kill(&self) -> Result<()> {
        self.0.kill()
    }
}

impl TypedHandle for PythonActor {
    fn from_untyped(actor: ActorHandle) -> Self {
        Self(actor)
    }

    fn untyped(&self) -> &ActorHandle {
        &self.0
    }
}

impl<T: FromPython> PythonRef<T> {
    /// Waits for the value, for up to 30 minutes.
    pub fn get(&self) -> Result<T> {
        self.get_timeout(DEFAULT_TIMEOUT)
    }

    /// Waits for the value, for up to `timeout`.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        let object = untyped(&self.0)?;
        read(&object, object.open(true, timeout))
    }
}

impl<T: FromPython + 'static> IntoFuture for PythonRef<T> {
    type Output = Result<T>;
    type IntoFuture = GetFuture<T>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let object = untyped(&self.0)?;
            read(&object, object.open_async(true).await)
        })
    }
}

fn read<T: FromPython>(object: &Object, opened: Result<Encoded>) -> Result<T> {
    let encoded = opened.map_err(Error::in_pythons_order)?;
    T::from_python_result(encoded).map_err(|cause| object.unreadable(&cause))
}

impl Ray {
    /// JSON with the arguments of `ray.job_config.JobConfig` that let a Python driver start this
    /// program's actors, as `ray.cross_language.cpp_actor_class("Name::new", "Name")`.
    ///
    /// Python places those actors itself, and nothing is shipped for it. So each node that they may
    /// run on needs this program at its present path. Ray would abort a node without ray-cpp over
    /// them, so this fails if the cluster has one.
    pub fn python_job_config(&self) -> Result<String> {
        let survey = self.connection().scheduler.inspector.survey()?;
        if let Some((node, why)) = survey.unusable.iter().find(|(_, why)| !why.has_cpp_workers) {
            return Err(ErrorKind::Infeasible.because(format!(
                "Python cannot start Rust actors safely, since node {} {}. {}",
                node.address, why.cause, why.fix
            )));
        }
        let variables = self.connection().launch.exec_variable(&BTreeMap::new())?;
        // Ray's worker insists on a library to load functions from.
        let search_path = ray_sys::SDK.find()?.root.join(ray_sys::SDK.marker);
        let config = json!({"runtime_env": {"env_vars": variables}, "code_search_path": [search_path.to_string_lossy()]});
        Ok(config.to_string())
    }
}

/// Set by Python's `RustActor`, when it runs this program to learn how Ray can start it.
const ASKED_BY_PYTHON: &str = "RAY_ASCEND_DESCRIBE_LAUNCH";

/// The line to print in that case: the variables that make Ray's C++ worker become this program.
pub(crate) fn answer_if_asked() -> Option<Result<String>> {
    std::env::var_os(ASKED_BY_PYTHON)?;
    let answer = || {
        crate::invocation::check_names()?;
        let sdk = ray_sys::SDK.find()?;
        // Otherwise each actor's start would compile it, and Ray might not wait for that.
        ray_sys::BRIDGE.build(&sdk)?;
        let launch = crate::launch::Launch::of_this_program(&sdk, &BTreeMap::new())?;
        Ok(format!("{ASKED_BY_PYTHON}={}", launch.exec_variable(&BTreeMap::new())?))
    };
    Some(answer())
}
