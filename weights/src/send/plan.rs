//! A worker's plan: what it orders from each trainer, and where that goes.

use std::collections::HashSet;

use ascend_tensor::DType;
use reshard::{Block, Move, Piece, Planner};

use super::message::Order;
use super::slots::{Direction, Parcel, Wish};
use crate::copy::Job;
use crate::description::{Binding, Description, hash};
use crate::equality::Tie;
use crate::names::Surplus;
use crate::{Result, invalid};

#[derive(Debug)]
pub(super) struct Plan {
    /// For each trainer.
    pub(super) shares: Vec<Share>,
    pub(super) ties: Vec<Tie>,
}

#[derive(Debug)]
pub(super) struct Share {
    pub(super) order: Order,
    pub(super) hash: u64,
    /// The order's boxes in the worker's own tensors.
    pub(super) parcel: Parcel,
}

impl Plan {
    /// Takes each trainer's description, and the cast that it allows. One that `wants_all` fails if
    /// the worker has no place for some tensor.
    pub(super) fn new(
        trainers: &[(&Description, Option<DType>)],
        worker: &Binding,
        wants_all: bool,
    ) -> Result<Self> {
        let offered = trainers.iter().flat_map(|(one, _)| one.pieces()).map(Piece::name);
        let surplus = Surplus::between(worker.description.pieces().map(Piece::name), offered);
        let own = &*surplus.wanted.strip_description(&worker.description)?;
        let aligned = |&(one, cast)| Ok((surplus.offered.strip_description(one)?, cast));
        let trainers = trainers.iter().map(aligned).collect::<Result<Vec<_>>>()?;
        if wants_all {
            trainers.iter().try_for_each(|(trainer, _)| check_wants_all(trainer, own))?;
        }
        let tensors = trainers.iter().map(|(description, _)| &description.tensors[..]);
        let planner = Planner::new(tensors).map_err(invalid)?;
        let job = |Move { source, from_tensor, to_tensor, block, .. }| Job {
            from: (from_tensor, trainers[source].0.dtypes[from_tensor]),
            to: (to_tensor, own.dtypes[to_tensor]),
            block,
        };
        // Replicas of a worker then give the same orders, and can share what the store holds.
        let moves = planner.plan(&own.tensors, worker.fingerprint as usize);
        let mut wishes = vec![(Vec::new(), Vec::new()); trainers.len()];
        for copy in moves.map_err(invalid)? {
            let ((description, cast), (theirs, ours)) =
                (&trainers[copy.source], &mut wishes[copy.source]);
            own.check_dtype(&copy, description.dtypes[copy.from_tensor], *cast)?;
            let Job { from, to, block: Block { extent, from: read, to: written } } = job(copy);
            theirs.push(Wish { tensor: from, dtype: to.1, view: read, extent: extent.clone() });
            ours.push(Wish { tensor: to, dtype: to.1, view: written, extent });
        }
        let ties = Tie::all(&planner, &own.tensors, job)?;
        let shares = wishes.into_iter().enumerate().map(|(trainer, (wishes, ours))| {
            let its_jobs = |side: &Vec<(usize, Job)>| {
                side.iter()
                    .filter(|(source, _)| *source == trainer)
                    .map(|one| one.1.clone())
                    .collect()
            };
            let ties = ties.iter().map(|tie| tie.sides.each_ref().map(its_jobs)).collect();
            let order = Order { wishes, ties };
            Share { hash: hash(&order), order, parcel: Parcel::new(ours, Direction::OutOfSlots) }
        });
        Ok(Self { shares: shares.collect(), ties })
    }
}

/// Fails if the worker lacks a tensor of the trainer, under all of the names that it is tied to.
fn check_wants_all(trainer: &Description, worker: &Description) -> Result<()> {
    let held: HashSet<_> = worker.pieces().map(Piece::name).collect();
    let mut tensors = trainer.tensors.iter().zip(&trainer.dtypes);
    match tensors.find(|(one, _)| !one.pieces().iter().any(|piece| held.contains(piece.name()))) {
        None => Ok(()),
        Some((tensor, dtype)) => Err(invalid(format!(
            "there is no {:?}, which the source has as {dtype}{:?}. Register the same model in \
             both, or use `send_from` to send some of it",
            tensor.name(),
            tensor.shape()
        ))),
    }
}
