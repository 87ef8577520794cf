//! Named tensors as one value.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use ray_actor::extension::{self, Argument, Cargo, Cause, Encoded};
use ray_actor::{Arg, FromPython, ToPython, Value};
use serde::Deserialize;
use yr_transport::{Draft, Format, Owner, PutOptions, Source};

use super::stored::UNOWNED_LEASE;
use crate::store::with_client;
use crate::{Result, Tensor};

/// What Python sends for a collection with no tensors, in msgpack.
const EMPTY_MAP: u8 = 0x80;
const EMPTY_LIST: u8 = 0x90;

/// Named tensors that an actor's method returns, and that another's takes as a parameter.
///
/// A [`Tensor`] can also stand anywhere inside a serde value. This type is quicker for thousands of
/// names, and can be [published](Self::publish) with no copy. To Python it is a dict.
///
/// Either way the result is a snapshot. It lasts until the caller has dropped the last ref and every
/// call that took the ref has ended. CPU tensors arrive as read-only views of shared memory. NPU
/// tensors arrive on the reader's NPU, if it has one.
#[derive(Clone, Debug)]
pub struct Tensors {
    tensors: yr_transport::Tensors,
    /// Set if they are in the store already.
    pub(super) published: Option<Arc<Owner>>,
}

impl Tensors {
    /// Collects a borrowed list or named map of tensors. Nothing is copied until they are returned.
    pub fn new<'a>(tensors: impl IntoIterator<Item: Source<'a>>) -> Result<Self> {
        Ok(yr_transport::Tensors::new(tensors)?.into())
    }

    /// Publishes tensors that were [allocated](yr_transport::Client::allocate) in the store of
    /// [`store_client`](crate::store_client). An actor that returns these to Rust copies nothing,
    /// however often.
    pub fn publish(draft: Draft) -> Result<Self> {
        let (owner, tensors) = draft.publish_and_keep()?;
        Ok(Self { tensors, published: Some(Arc::new(owner)) })
    }

    /// The tensors without their names.
    pub fn into_vec(self) -> Vec<Tensor> {
        self.tensors.into_vec()
    }

    /// The tensors with their names, as a `Vec` of pairs or any map.
    pub fn into_named<C: FromIterator<(String, Tensor)>>(self) -> C {
        self.tensors.into_named()
    }

    fn into_encoded(self) -> Encoded {
        Encoded { payload: Vec::new(), cargo: Cargo::Here(Arc::new(self)) }
    }
}

impl From<yr_transport::Tensors> for Tensors {
    fn from(tensors: yr_transport::Tensors) -> Self {
        Self { tensors, published: None }
    }
}

impl Deref for Tensors {
    type Target = yr_transport::Tensors;

    fn deref(&self) -> &Self::Target {
        &self.tensors
    }
}

impl IntoIterator for Tensors {
    type Item = (String, Tensor);
    type IntoIter = <yr_transport::Tensors as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        self.tensors.into_iter()
    }
}

impl<'a> IntoIterator for &'a Tensors {
    type Item = (&'a str, &'a Tensor);
    type IntoIter = <&'a yr_transport::Tensors as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        (&self.tensors).into_iter()
    }
}

/// Python cannot know a parameter's type, so it sends a payload that suits a struct too.
fn is_only_tensors(payload: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Place {
        #[serde(rename = "$tensor")]
        _index: usize,
    }
    payload.is_empty()
        || extension::decode::<Option<BTreeMap<String, Place>>>(payload).is_ok()
        || extension::decode::<Vec<Place>>(payload).is_ok()
        || extension::decode::<Place>(payload).is_ok()
}

impl Value for Tensors {
    fn pack(self) -> Result<Encoded, Cause> {
        Ok(self.into_encoded())
    }

    fn unpack(encoded: Encoded) -> Result<Self, Cause> {
        let load = match (encoded.cargo, &encoded.payload[..]) {
            (Cargo::Here(load), payload) if is_only_tensors(payload) => load,
            (Cargo::Here(_), _) => {
                return Err(
                    "it holds more than a flat dict or list of tensors. Take it as a struct".into(),
                );
            }
            (_, [EMPTY_MAP | EMPTY_LIST]) => return Ok(yr_transport::Tensors::default().into()),
            _ => return Err("it holds no tensors".into()),
        };
        load.downcast().map(Arc::unwrap_or_clone).map_err(|_| "it holds no tensors".into())
    }

    fn for_python(self) -> Result<Vec<u8>, Cause> {
        let options = PutOptions::new().format(Format::Upstream);
        let put =
            |client: &yr_transport::Client| client.put_with(&self, &options)?.detach(UNOWNED_LEASE);
        extension::encode(&with_client(put)?)
    }

    /// Python passes on the handle that it was given.
    fn from_python(payload: &[u8]) -> Result<Self, Cause> {
        let handle = extension::decode(payload)?;
        Ok(with_client(|client| client.get(&handle))?.into())
    }

    fn may_have_cargo() -> bool {
        true
    }
}

impl Arg<Tensors> for Tensors {
    fn into_argument(self) -> Argument {
        Argument::Value(Ok(self.into_encoded()))
    }
}

impl Arg<Tensors> for &Tensors {
    fn into_argument(self) -> Argument {
        self.clone().into_argument()
    }
}

impl ToPython for Tensors {
    fn to_python(&self) -> Result<Encoded, Cause> {
        self.clone().pack()
    }
}

impl ToPython for &Tensors {
    fn to_python(&self) -> Result<Encoded, Cause> {
        Tensors::to_python(self)
    }
}

impl FromPython for Tensors {
    fn from_python_result(encoded: Encoded) -> Result<Self, Cause> {
        Self::unpack(encoded)
    }
}
