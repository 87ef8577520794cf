//! Calls to and from Python, with values as msgpack.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::call::{Arguments, Call};
use crate::native::Callee;
use crate::object::{DEFAULT_TIMEOUT, untyped};
use crate::{ActorHandle, ErrorKind, ObjectRef, Ray, Remote, Result, TypedHandle, envelope};

/// A cross-language value starts with its length, as msgpack padded to this many bytes.
const HEADER: usize = 9;

/// An actor of a Python class.
#[derive(Clone, Debug)]
pub struct PythonActor(ActorHandle);

/// The future result of a Python method. It can't be passed on: get it, and pass the value.
#[derive(Debug)]
#[must_use = "a failure shows only when the ref is used; `let _ =` ignores it"]
pub struct PythonRef<T>(ObjectRef<()>, PhantomData<fn() -> T>);

/// Positional arguments for Python: a tuple of up to eight serde values.
pub trait PythonArgs {
    #[doc(hidden)]
    fn encode(&self) -> Result<Vec<Vec<u8>>>;
}

macro_rules! tuples {
    ($(($($index:tt $item:ident),*))*) => {$(
        impl<$($item: Serialize),*> PythonArgs for ($($item,)*) {
            fn encode(&self) -> Result<Vec<Vec<u8>>> {
                Ok(vec![$(with_header(&self.$index)?),*])
            }
        }
    )*};
}

tuples! {
    () (0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
}

fn with_header(value: &impl Serialize) -> Result<Vec<u8>> {
    let cannot =
        |cause| ErrorKind::InvalidInput.because(format!("cannot serialize a value: {cause}"));
    let payload = envelope::encode(value).map_err(cannot)?;
    let mut bytes = envelope::encode(&payload.len()).map_err(cannot)?;
    bytes.resize(HEADER, 0);
    bytes.extend(payload);
    Ok(bytes)
}

impl PythonActor {
    /// Prepares an actor of a `@ray.remote` class, whose module its node can import.
    pub fn remote(module: &str, class: &str, arguments: impl PythonArgs) -> Remote<Self> {
        let callee =
            Callee { module: module.into(), class: class.into(), function: "__init__".into() };
        Remote::new(Call { callee, arguments: Arguments::Python(arguments.encode()) })
    }

    /// Calls a method.
    pub fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        arguments: impl PythonArgs,
    ) -> PythonRef<T> {
        // Ray takes the real module and class from the actor.
        let callee = Callee { module: "-".into(), class: String::new(), function: method.into() };
        PythonRef(
            self.0.call(Call { callee, arguments: Arguments::Python(arguments.encode()) }),
            PhantomData,
        )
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

impl<T: DeserializeOwned> PythonRef<T> {
    /// Waits for the value, for up to 30 minutes.
    pub fn get(&self) -> Result<T> {
        self.get_timeout(DEFAULT_TIMEOUT)
    }

    /// Waits for the value, for up to `timeout`.
    pub fn get_timeout(&self, timeout: Duration) -> Result<T> {
        let object = untyped(&self.0)?;
        let bytes = object.fetch(timeout)?;
        // Only `bytes`, which msgpack marks with 0xc4 to 0xc6, comes without the header.
        let is_bytes = matches!(bytes.first(), Some(0xc4..=0xc6));
        let payload = if is_bytes { &bytes } else { bytes.get(HEADER..).unwrap_or_default() };
        envelope::decode(payload).map_err(|cause| object.unreadable(&cause))
    }
}

impl Ray {
    /// JSON with the arguments of `ray.job_config.JobConfig` that let a Python driver start this
    /// program's actors, as `ray.cross_language.cpp_actor_class("Name::new", "Name")`.
    pub fn python_job_config(&self) -> Result<String> {
        let launch = &self.session().launch;
        let runtime_env = launch.runtime_env(&BTreeMap::new())?;
        let search_path = launch.search_path.to_string_lossy();
        Ok(json!({"runtime_env": runtime_env, "code_search_path": [search_path]}).to_string())
    }
}
