//! A handle is always a map, so that Python reads the same thing from JSON and from msgpack.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{self, Error, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Handle, Npu, Packed, Place};
use crate::format::packed::MOST_SEGMENTS;
use crate::names::{Names, first_repeat};

const VERSION: u32 = 1;

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = match &self.0 {
            Place::Upstream { .. } => 1,
            Place::Inline(_) => 2,
            Place::Packed(Packed { bytes, end, npu, worker, .. }) => {
                3 + bytes.iter().chain(end).count() + npu.iter().len() + worker.iter().len()
            }
        };
        let mut map = serializer.serialize_map(Some(fields))?;
        match &self.0 {
            Place::Upstream { names, keys } => map.serialize_entry("keys", &Pairs(names, keys))?,
            Place::Inline(bytes) => {
                map.serialize_entry("version", &VERSION)?;
                map.serialize_entry("inline", &Bytes(Arc::clone(bytes)))?;
            }
            Place::Packed(packed) => {
                map.serialize_entry("version", &VERSION)?;
                map.serialize_entry("id", &packed.id.simple().to_string())?;
                map.serialize_entry("segments", &packed.segments)?;
                packed.bytes.iter().try_for_each(|bytes| map.serialize_entry("bytes", bytes))?;
                packed.end.iter().try_for_each(|end| map.serialize_entry("end", end))?;
                packed.npu.iter().try_for_each(|npu| map.serialize_entry("npu", npu))?;
                if let Some(worker) = packed.worker {
                    map.serialize_entry("worker", &worker.to_string())?;
                }
            }
        }
        map.end()
    }
}

impl Serialize for Npu {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(if self.ipc.is_some() { 4 } else { 2 }))?;
        map.serialize_entry("host", &self.host)?;
        map.serialize_entry("id", &self.id)?;
        if let Some(ipc) = &self.ipc {
            map.serialize_entry("ipc", ipc)?;
            map.serialize_entry("ipc_only", &self.ipc_only)?;
        }
        map.end()
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a tensor object's handle")]
struct Fields {
    version: Option<u32>,
    inline: Option<Bytes>,
    id: Option<String>,
    segments: Option<usize>,
    bytes: Option<usize>,
    end: Option<usize>,
    npu: Option<Npu>,
    worker: Option<String>,
    keys: Option<NamedKeys>,
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.into_place().map(Handle).map_err(D::Error::custom)
    }
}

impl Fields {
    fn into_place(self) -> Result<Place, String> {
        match (self.version, self.inline, self.id.zip(self.segments), self.keys) {
            (None, None, None, Some(NamedKeys(names, keys))) => {
                let repeat = first_repeat(names.iter())
                    .or_else(|| first_repeat(keys.iter().map(String::as_str)));
                if let Some(text) = repeat {
                    return Err(format!(
                        "the handle has {text:?} twice. Give each tensor its own name and key"
                    ));
                }
                Ok(Place::Upstream { names: names.into(), keys: keys.into() })
            }
            (Some(VERSION), Some(bytes), None, None) => Ok(Place::Inline(bytes.0)),
            (Some(VERSION), None, Some((id, segments @ 1..=MOST_SEGMENTS)), None) => {
                let id =
                    id.parse().map_err(|error| format!("the handle's id is wrong: {error}"))?;
                let Self { bytes, end, npu, worker, .. } = self;
                let bytes = bytes.filter(|_| segments == 1);
                let worker = worker.and_then(|address| address.parse().ok());
                Ok(Place::Packed(Packed { id, segments, bytes, end, npu, worker }))
            }
            (Some(version), ..) if version != VERSION => Err(format!(
                "the handle has version {version}, and this build reads {VERSION}. Upgrade \
                 ray-ascend on this side"
            )),
            _ => Err("this is not a handle. Pass on all that the put gave, unchanged".to_owned()),
        }
    }
}

/// Base64 where the format has no bytes of its own.
struct Bytes(Arc<[u8]>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
        } else {
            serializer.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BytesVisitor).map(Self)
    }
}

struct BytesVisitor;

impl Visitor<'_> for BytesVisitor {
    type Value = Arc<[u8]>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("bytes, or their base64")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(bytes.into())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        BASE64_STANDARD.decode(text).map(Into::into).map_err(E::custom)
    }
}

struct Pairs<'a>(&'a Names, &'a [String]);

impl Serialize for Pairs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(self.1))
    }
}

/// A map from names to keys in its own order, or a list of keys as upstream's RDT metadata has.
#[derive(Default)]
struct NamedKeys(Names, Vec<String>);

impl<'de> Deserialize<'de> for NamedKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for NamedKeys {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from names to keys, or a list of keys")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, key)) = map.next_entry::<String, String>()? {
            self.0.push(&name);
            self.1.push(key);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(key) = list.next_element()? {
            self.0.push(&self.1.len().to_string());
            self.1.push(key);
        }
        Ok(self)
    }
}
