use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use uuid::Uuid;

use crate::names::Names;
use crate::store::{Connection, Keys};

mod wire;

/// Names an object. It is small, cheap to clone, and travels by any self-describing serde format.
///
/// A handle keeps nothing alive: the object's [`Owner`](crate::Owner) does.
#[derive(Clone, PartialEq, Eq)]
pub struct Handle(pub(crate) Place);

/// Where an object's bytes are.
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Packed {
    pub(crate) id: Uuid,
    pub(crate) segments: usize,
    /// The size of its segment, if it has only one.
    pub(crate) bytes: Option<usize>,
    /// Where its first segment ends in its worker's store, if it has a [mark](crate::store::marks).
    pub(crate) end: Option<usize>,
    /// The sender's device, if the object was put by the direct route. The payloads are only there
    /// until the sender stages them.
    pub(crate) npu: Option<Npu>,
    /// The address of the sender's worker. Handles of earlier releases have it only for large objects.
    pub(crate) worker: Option<SocketAddr>,
}

/// Names the sender's device across hosts, and says how a reader can reach it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
pub(crate) struct Npu {
    /// The IP address of the datasystem worker that its process uses.
    pub(crate) host: String,
    pub(crate) id: u32,
    /// The machine's boot id and the driver's key, with a space between, if IPC can reach it.
    pub(crate) ipc: Option<String>,
    /// It is not offered by HCCL.
    #[serde(default)]
    pub(crate) ipc_only: bool,
}

impl Npu {
    pub(crate) fn is_beside(&self, connection: &Connection) -> bool {
        self.host == connection.address().ip().to_string()
    }
}

impl Packed {
    /// For an object whose segments have these sizes.
    pub(crate) fn new(worker: SocketAddr, sizes: &[usize]) -> Self {
        let (id, worker) = (Uuid::new_v4(), Some(worker));
        let bytes = sizes.first().copied().filter(|_| sizes.len() == 1);
        Self { id, segments: sizes.len(), bytes, end: None, npu: None, worker }
    }

    pub(crate) fn key(&self, suffix: impl fmt::Display) -> String {
        format!("ra-{}-{suffix}", self.id.simple())
    }

    pub(crate) fn keys(&self) -> Keys {
        (0..self.segments).map(|segment| self.key(segment)).collect()
    }

    /// The keys under which the sender offers these segments on its device.
    pub(crate) fn device_keys(&self, segments: impl Iterator<Item = usize>) -> Vec<String> {
        segments.map(|segment| self.key(format_args!("npu{segment}"))).collect()
    }

    /// This and the next three are the direct route's keys, which [`crate::device`] explains.
    pub(crate) fn read_lock_key(&self) -> String {
        self.key("turn")
    }

    pub(crate) fn lane_key(&self, lane: u32) -> String {
        self.key(format_args!("lane{lane}"))
    }

    pub(crate) fn request_key(&self) -> String {
        self.key("stage")
    }

    pub(crate) fn filling_key(&self) -> String {
        self.key("filling")
    }
}

impl Handle {
    /// The worker that holds the object, if the handle says.
    pub fn worker(&self) -> Option<SocketAddr> {
        self.packed()?.worker
    }

    pub(crate) fn packed(&self) -> Option<&Packed> {
        let Place::Packed(packed) = &self.0 else { return None };
        Some(packed)
    }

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
