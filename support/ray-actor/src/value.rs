//! What can be passed to and returned from remote code.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::envelope;
use crate::error::{Cause, Result};
use crate::handle::ActorHandle;
use crate::object::{Object, Route};

/// A parameter or result of remote code: any type that serde can write and read.
/// Implement serde's traits, not this one.
pub trait Value: Sized + 'static {
    /// `instructions` come from the caller's [`Route`]. They are empty if it has none, and `None` if
    /// the caller is Python.
    #[doc(hidden)]
    fn encode(self, instructions: Option<&[u8]>) -> Result<Vec<u8>, Cause>;

    #[doc(hidden)]
    fn decode(payload: &[u8]) -> Result<Self, Cause>;

    /// For a result whose data stays with `producer`.
    #[doc(hidden)]
    fn route(_producer: &ActorHandle) -> Option<Box<dyn Route>> {
        None
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Value for T {
    fn encode(self, _instructions: Option<&[u8]>) -> Result<Vec<u8>, Cause> {
        envelope::encode(&self)
    }

    fn decode(payload: &[u8]) -> Result<Self, Cause> {
        envelope::decode(payload)
    }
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
