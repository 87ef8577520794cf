//! What can be passed to and returned from remote code.

use std::fmt::Debug;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::object::Object;
use crate::{ActorHandle, ObjectRef, Result, envelope};

/// Any error.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A parameter or result of remote code: any type that serde can write and read.
/// Implement serde's traits, not this one.
pub trait Value: Sized + 'static {
    /// `ticket` is that of the caller's route, empty without a route, and `None` for Python.
    #[doc(hidden)]
    fn encode(self, ticket: Option<&[u8]>) -> Result<Vec<u8>, Cause>;

    #[doc(hidden)]
    fn decode(payload: &[u8]) -> Result<Self, Cause>;

    /// For a result whose data stays with `producer`.
    #[doc(hidden)]
    fn route(_producer: &ActorHandle) -> Option<Box<dyn Route>> {
        None
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Value for T {
    fn encode(self, _ticket: Option<&[u8]>) -> Result<Vec<u8>, Cause> {
        envelope::encode(&self)
    }

    fn decode(payload: &[u8]) -> Result<Self, Cause> {
        envelope::decode(payload)
    }
}

/// The caller's side of a result whose data travels outside Ray. It is dropped once the last ref
/// is gone and every call that took the ref has ended.
pub trait Route: Debug + Send + Sync {
    /// Sent with the call that makes the result.
    fn ticket(&self) -> Vec<u8>;

    /// What to pass to `reader` in place of `result`, which is given without this route.
    fn deliver(
        &self,
        result: Arc<Object>,
        reader: Option<&ActorHandle>,
    ) -> Result<Arc<Object>, Cause>;
}

/// What a caller may give for a parameter of type `T`: a `T`, a borrowed one, or a ref to one.
#[diagnostic::on_unimplemented(note = "pass a `{T}`, a borrowed one, or an `ObjectRef<{T}>`")]
pub trait Arg<T> {
    #[doc(hidden)]
    fn into_argument(self) -> Argument;
}

/// An [`Arg`] without its type.
#[derive(Debug)]
pub enum Argument {
    /// In its envelope.
    Value(Result<Vec<u8>>),
    /// Ray passes its value once it is ready.
    Object(Result<Arc<Object>>),
}

macro_rules! by_value {
    ($([$($generics:tt)*] $given:ty => $parameter:ty;)*) => {$(
        impl<$($generics)*> Arg<$parameter> for $given {
            fn into_argument(self) -> Argument {
                Argument::Value(envelope::seal_value(&self))
            }
        }
    )*};
}

by_value! {
    [T: Serialize] T => T;
    [T: Serialize] &T => T;
    [T: Serialize] &[T] => Vec<T>;
    [] &str => String;
    [] &std::path::Path => std::path::PathBuf;
}

impl<T> Arg<T> for ObjectRef<T> {
    fn into_argument(self) -> Argument {
        Argument::Object(self.object)
    }
}

impl<T> Arg<T> for &ObjectRef<T> {
    fn into_argument(self) -> Argument {
        Argument::Object(self.object.clone())
    }
}
