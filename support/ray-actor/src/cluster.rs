//! What the cluster knows of its nodes and actors.

use std::collections::BTreeMap;
use std::fmt;

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::native::Native;
use crate::{ErrorKind, Ray, Result};

/// A live node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// Ray's id, in hex. A node that is started again has another.
    pub id: String,
    /// Its IP address.
    pub address: String,
    /// All that it declares, free or not.
    pub resources: BTreeMap<String, f64>,
}

/// Names an actor across its restarts. It prints as Ray's own id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ActorId(pub(crate) [u8; 16]);

/// The cluster's record of an actor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ActorStatus {
    /// Where it is in its life.
    pub state: ActorState,
    /// How often it has been restarted.
    pub restarts: u64,
    /// Its process id on its node, once it has started.
    pub pid: Option<u32>,
}

/// The stages of an actor's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActorState {
    /// It waits for its arguments or resources, or its constructor runs.
    Starting,
    /// It serves calls.
    Alive,
    /// It died, and is being started again.
    Restarting,
    /// It is gone for good.
    Dead,
}

/// The fields that we read of Ray's `GcsNodeInfo`.
#[derive(Message)]
struct NodeRecord {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(bool, tag = "7")]
    is_dead: bool,
    #[prost(btree_map = "string, double", tag = "11")]
    resources: BTreeMap<String, f64>,
}

/// The same of `ActorTableData`.
#[derive(Message)]
struct ActorRecord {
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(uint64, tag = "8")]
    restarts: u64,
    #[prost(uint32, tag = "16")]
    pid: u32,
}

/// The same of `ActorHandle`.
#[derive(Message)]
struct HandleRecord {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
}

impl Ray {
    /// The cluster's live nodes, by address.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        nodes(&self.session().native)
    }

    /// What the cluster knows of an actor.
    pub fn actor_status(&self, actor: ActorId) -> Result<ActorStatus> {
        actor_status(&self.session().native, &actor)
    }
}

pub(crate) fn nodes(native: &Native) -> Result<Vec<Node>> {
    let records: Vec<NodeRecord> =
        native.nodes()?.iter().map(|bytes| read(bytes)).collect::<Result<_>>()?;
    let live = records.into_iter().filter(|record| !record.is_dead);
    let mut nodes: Vec<_> = live
        .map(|NodeRecord { id, address, resources, .. }| Node { id: hex(&id), address, resources })
        .collect();
    nodes.sort_by(|a, b| a.address.cmp(&b.address));
    Ok(nodes)
}

pub(crate) fn actor_status(native: &Native, actor: &ActorId) -> Result<ActorStatus> {
    // A new actor is registered in the background.
    let record: ActorRecord = read(&native.actor_info(actor)?.unwrap_or_default())?;
    let state = match record.state {
        2 => ActorState::Alive,
        3 => ActorState::Restarting,
        4 => ActorState::Dead,
        _ => ActorState::Starting,
    };
    Ok(ActorStatus {
        state,
        restarts: record.restarts,
        pid: (record.pid != 0).then_some(record.pid),
    })
}

/// Ray ends the process over bytes that are no handle.
pub(crate) fn check_exported_handle(bytes: &[u8]) -> Result<()> {
    ActorId::try_from_bytes(read::<HandleRecord>(bytes)?.id).map(drop)
}

fn read<T: Message + Default>(bytes: &[u8]) -> Result<T> {
    T::decode(bytes)
        .map_err(|error| ErrorKind::Other.because(format!("unreadable record: {error}")))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl ActorId {
    pub(crate) fn try_from_bytes(bytes: Vec<u8>) -> Result<Self> {
        let wrong =
            |bytes: Vec<u8>| ErrorKind::Other.because(format!("{} is no actor id", hex(&bytes)));
        bytes.try_into().map(Self).map_err(wrong)
    }

    /// The object whose reference keeps the actor alive: the first result of its creation task.
    pub(crate) fn lifeline(&self) -> Vec<u8> {
        [&[0xff; 8][..], &self.0, &1u32.to_le_bytes()].concat()
    }
}

impl fmt::Display for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(&self.0))
    }
}

impl fmt::Debug for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ActorId({self})")
    }
}
