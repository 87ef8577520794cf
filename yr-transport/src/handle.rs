use std::fmt;
use std::sync::Arc;

use ascend_tensor::Device;
use uuid::Uuid;

use crate::names::Names;
use crate::store::{Keys, Store};

mod wire;

/// Names an object. It is small, cheap to clone, and travels by any self-describing serde format.
///
/// A handle keeps nothing alive: the object's [`Owner`](crate::Owner) does.
#[derive(Clone, PartialEq, Eq)]
pub struct Handle(pub(crate) Place);

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Place {
    /// The only segment of a tiny packed object.
    Inline(Arc<[u8]>),
    Packed(Packed),
    Upstream {
        names: Arc<Names>,
        keys: Keys,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Packed {
    pub(crate) id: Uuid,
    pub(crate) segments: usize,
    /// Where the payloads are, until their sender has staged them.
    pub(crate) npu: Option<Npu>,
}

/// A device, as another process can tell it from its own.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub(crate) struct Npu {
    /// That of its process's worker.
    pub(crate) host: String,
    pub(crate) id: u32,
}

impl Npu {
    pub(crate) fn of(store: &Store, device: Device) -> Self {
        Self { host: store.address().ip().to_string(), id: device.physical_id().0 }
    }
}

impl Packed {
    pub(crate) fn new(segments: usize) -> Self {
        Self { id: Uuid::new_v4(), segments, npu: None }
    }

    pub(crate) fn key(&self, suffix: impl fmt::Display) -> String {
        format!("ra-{}-{suffix}", self.id.simple())
    }

    pub(crate) fn keys(&self) -> Keys {
        (0..self.segments).map(|segment| self.key(segment)).collect()
    }

    /// Those under which the sender offers these segments on its device.
    pub(crate) fn device_keys(&self, segments: impl Iterator<Item = usize>) -> Vec<String> {
        segments.map(|segment| self.key(format_args!("npu{segment}"))).collect()
    }

    /// Held by whoever fetches from the sender's device, or withdraws from it.
    pub(crate) fn turn_key(&self) -> String {
        self.key("turn")
    }

    /// Stored by a reader before it fetches, and deleted only once the bytes have arrived.
    pub(crate) fn sending_key(&self) -> String {
        self.key("sending")
    }

    /// Stored by a reader that needs the segments in the host store.
    pub(crate) fn request_key(&self) -> String {
        self.key("stage")
    }
}

impl Handle {
    pub(crate) fn keys(&self) -> Keys {
        match &self.0 {
            Place::Inline(_) => Keys::default(),
            Place::Packed(packed) => packed.keys(),
            Place::Upstream { keys, .. } => Arc::clone(keys),
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Inline(bytes) => write!(formatter, "Handle({} bytes inline)", bytes.len()),
            Place::Packed(packed) => write!(formatter, "Handle({})", packed.key('*')),
            Place::Upstream { keys, .. } => write!(formatter, "Handle({} keys)", keys.len()),
        }
    }
}
