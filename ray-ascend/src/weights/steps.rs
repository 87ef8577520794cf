//! The actors' steps of a weight sync.
//!
//! Each step says how many edits it expects the weights to have had. So a lost or repeated bucket,
//! or anyone else's write, fails the sync and leaves the weights without a version.

use std::ops::{Bound, Range};
use std::sync::Arc;

use ray_actor::{ActorId, remote};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use yr_transport::Handle;

use super::{State, Weights};
use crate::collective::{self, groups_with};
use crate::store::with_client;
use crate::tensor_refs::kept::{self, Kept};
use crate::{DType, Error, Result, Tensor};

/// An actor's weights, without their data.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) version: Option<u64>,
    pub(super) edits: u64,
    pub(super) layout: Vec<(String, DType, Vec<usize>)>,
    /// A tensor that can't be overwritten.
    pub(super) frozen: Option<String>,
    pub(super) is_on_one_device: bool,
    /// The working groups of just the sync's actors, each with this actor's rank.
    pub(super) groups: Vec<(String, usize)>,
}

/// A run of tensors in name order. One that is larger than a bucket has buckets of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Bucket {
    pub(super) first: String,
    pub(super) count: usize,
    pub(super) rows: Option<Range<usize>>,
}

#[remote]
pub(super) fn summarize(name: &str, actors: &[ActorId]) -> Result<Summary> {
    let weights = Weights::named(name)?;
    let State { tensors, version, edits } = &*weights.0.read();
    let layout = tensors
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().to_vec()));
    let frozen =
        tensors.iter().find(|(_, tensor)| !tensor.is_writable()).map(|(name, _)| name.clone());

    let first_device = tensors.values().next().and_then(Tensor::device);
    let on_one_device = |group: &collective::Joined| {
        tensors.values().all(|tensor| tensor.device() == Some(group.communicator.device()))
    };
    let groups = actors.first().map(|first| groups_with(*first)).unwrap_or_default().into_iter();
    let groups = groups.map(|(group, _)| group).filter(|group| {
        group.peers.len() == actors.len()
            && group.peers.iter().all(|peer| actors.contains(&peer.actor))
            && on_one_device(group)
    });
    let groups =
        groups.map(|group| (group.communicator.name().to_owned(), group.communicator.rank()));
    Ok(Summary {
        version: *version,
        edits: *edits,
        layout: layout.collect(),
        frozen,
        is_on_one_device: tensors.values().all(|tensor| tensor.device() == first_device),
        groups: groups.collect(),
    })
}

#[remote]
pub(super) fn put_bucket(name: &str, edits: u64, bucket: &Bucket, id: Uuid) -> Result<Handle> {
    let weights = Weights::named(name)?;
    let state = weights.0.read();
    state.expect_edits(edits)?;
    let tensors = state.tensors.range::<str, _>(bucket.names()).take(bucket.count);
    let part = |(_, tensor): (_, &Tensor)| {
        bucket.rows.clone().map_or(Ok(tensor.clone()), |rows| tensor.slice(rows))
    };
    let parts = tensors.map(part).collect::<Result<Vec<_>, _>>()?;

    let owner = with_client(|client| client.put(&parts))?;
    let handle = owner.handle().clone();
    kept::keep(id, Kept::Stored { _owner: Arc::new(owner) });
    Ok(handle)
}

/// `_after` orders the buckets even in an actor that runs calls at once.
#[remote]
pub(super) fn get_bucket(
    name: &str,
    edits: u64,
    bucket: &Bucket,
    handle: &Handle,
    _after: (),
) -> Result<()> {
    let weights = Weights::named(name)?;
    let mut state = weights.0.write();
    state.expect_edits(edits)?;
    state.begin_edit();
    let mut tensors: Vec<_> = state
        .tensors
        .range_mut::<str, _>(bucket.names())
        .take(bucket.count)
        .map(|(_, tensor)| tensor)
        .collect();
    if let (Some(rows), [tensor]) = (bucket.rows.clone(), &mut *tensors) {
        let mut rows = tensor.slice_mut(rows)?;
        return with_client(|client| client.get_into(handle, [&mut *rows]));
    }
    with_client(|client| client.get_into(handle, tensors.iter_mut().map(|tensor| &mut **tensor)))
}

#[remote]
pub(super) fn commit(name: &str, edits: u64, version: u64, _after: ()) -> Result<()> {
    let weights = Weights::named(name)?;
    let mut state = weights.0.write();
    state.expect_edits(edits)?;
    state.begin_edit();
    state.version = Some(version);
    Ok(())
}

#[remote]
pub(super) fn broadcast(name: &str, edits: u64, group: &str, root: usize, id: Uuid) -> Result<()> {
    let group = collective::get(group)?;
    let mut roots_id =
        group.device().upload(&Tensor::from_slice(id.as_bytes(), &[size_of::<Uuid>()])?)?;
    group.broadcast(&mut roots_id, root)?;
    collective::check_pairing(&group, id, &roots_id)?;

    let weights = Weights::named(name)?;
    let mut state = weights.0.write();
    // Staying away would leave the others waiting, so this failure is reported afterwards.
    let unchanged = state.expect_edits(edits);
    if group.rank() != root {
        state.begin_edit();
    }
    group.broadcast_many(state.tensors.values_mut(), root)?;
    unchanged
}

impl Bucket {
    fn names(&self) -> (Bound<&str>, Bound<&str>) {
        (Bound::Included(&self.first), Bound::Unbounded)
    }
}

impl State {
    fn expect_edits(&self, expected: u64) -> Result<()> {
        if self.edits == expected {
            return Ok(());
        }
        Err(Error::invalid(
            "the weights were changed during the sync, or a bucket was lost. Sync again, with no \
             update or other sync meanwhile",
        ))
    }
}
