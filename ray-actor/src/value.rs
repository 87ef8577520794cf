//! What can be passed to and returned from remote code.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::envelope::{self, Cargo, Encoded};
use crate::error::{Cause, Result};
use crate::object::Object;
use crate::{carrier, shape};

/// A parameter or result of remote code: any type that serde can write and read.
/// Implement serde's traits, not this one.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't travel to or from remote code",
    note = "derive serde's `Serialize` and `Deserialize` for it, and let it borrow nothing"
)]
pub trait Value: Sized + 'static {
    /// Whether `unpack` needs the cargo to be here.
    #[doc(hidden)]
    const FETCHES: bool = true;

    #[doc(hidden)]
    fn pack(self) -> Result<Encoded, Cause>;

    #[doc(hidden)]
    fn unpack(encoded: Encoded) -> Result<Self, Cause>;

    /// Plain msgpack, for a Python caller.
    #[doc(hidden)]
    fn for_python(self) -> Result<Vec<u8>, Cause>;

    #[doc(hidden)]
    fn from_python(payload: &[u8]) -> Result<Self, Cause>;

    /// Whether a result of this type needs a route.
    #[doc(hidden)]
    fn may_have_cargo() -> bool;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + 'static> Value for T {
    fn pack(self) -> Result<Encoded, Cause> {
        pack(&self)
    }

    fn unpack(encoded: Encoded) -> Result<Self, Cause> {
        unpack(&encoded)
    }

    fn for_python(self) -> Result<Vec<u8>, Cause> {
        envelope::encode(&self)
    }

    fn from_python(payload: &[u8]) -> Result<Self, Cause> {
        envelope::decode(payload)
    }

    fn may_have_cargo() -> bool {
        /// For each type of result that has been looked at.
        static KNOWN: Mutex<BTreeMap<TypeId, bool>> = Mutex::new(BTreeMap::new());
        let known = KNOWN.lock().get(&TypeId::of::<T>()).copied();
        known.unwrap_or_else(|| {
            let found = carrier::installed().is_some_and(|one| shape::may_hold::<T>(one.mark()));
            KNOWN.lock().insert(TypeId::of::<T>(), found);
            found
        })
    }
}

/// Any value, with its cargo left where it is. It is for the steps that move that cargo.
impl Value for Encoded {
    const FETCHES: bool = false;

    fn pack(self) -> Result<Encoded, Cause> {
        Ok(self)
    }

    fn unpack(encoded: Encoded) -> Result<Self, Cause> {
        Ok(encoded)
    }

    fn for_python(self) -> Result<Vec<u8>, Cause> {
        Ok(self.payload)
    }

    fn from_python(payload: &[u8]) -> Result<Self, Cause> {
        Ok(Self { payload: payload.to_vec(), cargo: Cargo::None })
    }

    fn may_have_cargo() -> bool {
        false
    }
}

pub(crate) fn pack<T: Serialize + ?Sized>(value: &T) -> Result<Encoded, Cause> {
    let Some(carrier) = carrier::installed() else {
        return Ok(Encoded { payload: envelope::encode(value)?, cargo: Cargo::None });
    };
    let mut payload = Ok(Vec::new());
    let load = carrier.collect(&mut || payload = envelope::encode(value))?;
    Ok(Encoded { payload: payload?, cargo: load.map_or(Cargo::None, Cargo::Here) })
}

pub(crate) fn unpack<T: DeserializeOwned>(encoded: &Encoded) -> Result<T, Cause> {
    let mut value = None;
    if let (Cargo::Here(load), Some(carrier)) = (&encoded.cargo, carrier::installed()) {
        carrier.provide(load, &mut || value = Some(envelope::decode(&encoded.payload)));
    }
    value.unwrap_or_else(|| envelope::decode(&encoded.payload))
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
    /// The value itself.
    Value(Result<Encoded>),
    /// Ray passes its value once it is ready.
    Object(Result<Arc<Object>>),
    /// For a parameter that is a list of refs.
    Objects(Vec<Result<Arc<Object>>>),
}

macro_rules! by_value {
    ($([$($generics:tt)*] $given:ty => $parameter:ty;)*) => {$(
        impl<$($generics)*> Arg<$parameter> for $given {
            fn into_argument(self) -> Argument {
                Argument::Value(pack(&self).map_err(envelope::unserializable))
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
