//! Placement groups, as Ray's head keeps them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use prost::Message;

use super::resources::{Request, fits};
use super::selector::Selector;
use crate::error::{ErrorKind, Result};
use crate::ids::{Id, hex};
use crate::native::Native;
use crate::records::{self, Node};

/// How a placement group's bundles lie on the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// On as few nodes as possible.
    Pack = 0,
    /// On as many nodes as possible.
    Spread = 1,
    /// All on one node.
    StrictPack = 2,
    /// Each on a node of its own.
    StrictSpread = 3,
}

/// A placement group, which is removed when this is dropped. Reserving one starts no process, so
/// it is harmless on any node.
#[derive(Debug)]
pub(crate) struct Bundles {
    native: Arc<Native>,
    pub(crate) id: Id,
}

/// The fields that Ray's `PlacementGroupSpec` and `PlacementGroupTableData` have in common.
#[derive(Message)]
struct GroupRecord {
    #[prost(bytes, tag = "1")]
    id: Id,
    #[prost(message, repeated, tag = "3")]
    bundles: Vec<BundleRecord>,
}

/// Ray's `Bundle`.
#[derive(Clone, Message)]
struct BundleRecord {
    #[prost(message, optional, tag = "1")]
    place: Option<BundlePlace>,
    #[prost(btree_map = "string, double", tag = "2")]
    resources: BTreeMap<String, f64>,
    #[prost(bytes, tag = "3")]
    node: Id,
    #[prost(btree_map = "string, string", tag = "4")]
    selector: BTreeMap<String, String>,
}

#[derive(Clone, Message)]
struct BundlePlace {
    #[prost(bytes, tag = "1")]
    group: Id,
    #[prost(int32, tag = "2")]
    index: i32,
}

/// The id for a new group: random bytes, and then the job's id.
pub(super) fn new_id(native: &Native) -> Result<Id> {
    Ok([&uuid::Uuid::new_v4().as_bytes()[..14], &native.job_id()?].concat())
}

impl Bundles {
    /// Asks for the bundles, without waiting. `id` must be a [new](new_id) one.
    pub(super) fn create(
        native: &Arc<Native>,
        id: Id,
        bundles: &[Request],
        strategy: Strategy,
        selector: &Selector,
    ) -> Result<Self> {
        let bundles = bundles.iter().zip(0..).map(|(request, index)| BundleRecord {
            place: Some(BundlePlace { group: id.clone(), index }),
            resources: request.iter().cloned().collect(),
            node: Id::new(),
            selector: selector.as_text(),
        });
        let record = GroupRecord { id: id.clone(), bundles: bundles.collect() };
        native.create_placement_group(&record.encode_to_vec(), strategy as c_int)?;
        Ok(Self { native: Arc::clone(native), id })
    }

    /// Waits up to a second for every bundle to be reserved.
    pub(super) fn wait(&self) -> Result<()> {
        match self.native.wait_placement_group(&self.id, 1) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            outcome => outcome,
        }
    }

    /// The id of each bundle's node, once all have one.
    pub(super) fn nodes(&self) -> Result<Option<Vec<String>>> {
        let record = self.native.placement_group_info(&self.id)?;
        let record = record.map(|bytes| records::read::<GroupRecord>(&bytes)).transpose()?;
        let node = |bundle: &BundleRecord| (!bundle.node.is_empty()).then(|| hex(&bundle.node));
        Ok(record.and_then(|record| record.bundles.iter().map(node).collect()))
    }
}

impl Drop for Bundles {
    fn drop(&mut self) {
        self.native.remove_placement_group(&self.id);
    }
}

/// A node for each bundle, taking the first that has room among `nodes`' resources.
pub(super) fn plan(bundles: &[Request], strategy: Strategy, nodes: &[Node]) -> Option<Vec<Node>> {
    if strategy == Strategy::StrictPack {
        return nodes.chunks(1).find_map(|node| plan(bundles, Strategy::Pack, node));
    }
    let mut nodes: Vec<_> = nodes.iter().map(|node| (0i32, node.clone())).collect();
    let place = |bundle: &Request| {
        let candidates = nodes.iter_mut().filter(|(taken, node)| {
            fits(bundle, node) && (strategy != Strategy::StrictSpread || *taken == 0)
        });
        let sign = if strategy == Strategy::Pack { -1 } else { 1 };
        let (taken, node) = candidates.min_by_key(|(taken, _)| sign * *taken)?;
        *taken += 1;
        for (name, amount) in bundle {
            *node.resources.get_mut(name)? -= amount;
        }
        Some(node.clone())
    };
    bundles.iter().map(place).collect()
}
