//! What the cluster knows of its nodes and actors.

use std::collections::BTreeMap;

use prost::Message;

use crate::error::{ErrorKind, Result};
use crate::ids::{ActorId, hex};
use crate::native::Native;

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
    pub(crate) labels: BTreeMap<String, String>,
}

impl Node {
    /// The resource that Ray declares on this node alone.
    pub(crate) fn pin(&self) -> String {
        format!("node:{}", self.address)
    }
}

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
    /// The name of its class, as Ray shows it.
    pub class_name: String,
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
    #[prost(btree_map = "string, string", tag = "26")]
    labels: BTreeMap<String, String>,
}

/// Ray's `AvailableResources`.
#[derive(Message)]
struct FreeRecord {
    #[prost(bytes, tag = "1")]
    node: Vec<u8>,
    #[prost(btree_map = "string, double", tag = "2")]
    resources: BTreeMap<String, f64>,
}

/// The fields that we read of Ray's `ActorTableData`.
#[derive(Message)]
struct ActorRecord {
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(uint64, tag = "8")]
    restarts: u64,
    #[prost(uint32, tag = "16")]
    pid: u32,
    #[prost(string, tag = "23")]
    class_name: String,
}

/// The field that we read of Ray's `ActorHandle`.
#[derive(Message)]
struct HandleRecord {
    #[prost(bytes, tag = "1")]
    id: Vec<u8>,
}

pub(crate) fn nodes(native: &Native) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for bytes in native.nodes()? {
        let NodeRecord { id, address, is_dead, resources, labels } = read(&bytes)?;
        if !is_dead {
            nodes.push(Node { id: hex(&id), address, resources, labels });
        }
    }
    nodes.sort_by(|a, b| a.address.cmp(&b.address));
    Ok(nodes)
}

/// The same nodes, with only those resources that nothing holds now.
pub(crate) fn with_free_resources(native: &Native, nodes: &[Node]) -> Result<Vec<Node>> {
    let mut free = BTreeMap::new();
    for bytes in native.free_resources()? {
        let FreeRecord { node, resources } = read(&bytes)?;
        free.insert(hex(&node), resources);
    }
    let reduced =
        |node: &Node| Node { resources: free.remove(&node.id).unwrap_or_default(), ..node.clone() };
    Ok(nodes.iter().map(reduced).collect())
}

pub(crate) fn actor_status(native: &Native, actor: &ActorId) -> Result<ActorStatus> {
    // A new actor is registered in the background, so one without a record is still starting.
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
        class_name: record.class_name,
    })
}

/// Ray ends the process over bytes that are no handle.
pub(crate) fn check_exported_handle(bytes: &[u8]) -> Result<()> {
    ActorId::try_from_bytes(read::<HandleRecord>(bytes)?.id).map(drop)
}

pub(crate) fn read<T: Message + Default>(bytes: &[u8]) -> Result<T> {
    T::decode(bytes)
        .map_err(|error| ErrorKind::Other.because(format!("unreadable record: {error}")))
}
