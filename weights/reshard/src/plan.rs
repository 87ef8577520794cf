//! From both sides' pieces to a list of copies.
//!
//! The sources' pieces of each checkpoint's tensor are indexed once: equal ones become replicas of
//! one *cell*, any other overlap is cut away, and the cells are sorted along one axis. A target's
//! piece then finds its cells by binary search. So a plan's time grows with the number of pieces
//! and copies, and not with sources times targets.
//!
//! Cells are disjoint. So each element of a target is written once, and a piece is complete exactly
//! if its copies have as many elements as it has.

use std::collections::HashMap;
use std::ops::Range;

use crate::nearest::nearest;
use crate::region::{Region, most_cut_axis};
use crate::{Block, Dims, LocalTensor, Piece, Result, View, refuse};

/// One copy of a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// The source's place in the list of sources.
    pub source: usize,
    /// The tensor's place in that source's list.
    pub from_tensor: usize,
    /// The tensor's place in the target's list.
    pub to_tensor: usize,
    /// Which of that tensor's pieces this fills some of.
    pub piece: usize,
    /// The elements, along the axes of the checkpoint's tensor.
    pub block: Block,
}

/// The sources' pieces, indexed for planning any number of targets.
#[derive(Debug)]
pub struct Planner<'a> {
    checkpoint: HashMap<&'a str, Cells<'a>>,
    /// Of the sources' tensors that it was not given.
    other_names: Vec<&'a str>,
}

#[derive(Debug)]
struct Holder<'a> {
    source: usize,
    index: usize,
    tensor: &'a LocalTensor,
    piece: &'a Piece,
}

/// All that the sources hold of one checkpoint's tensor.
#[derive(Debug)]
struct Cells<'a> {
    shape: &'a [usize],
    holders: Vec<Holder<'a>>,
    axis: usize,
    /// In the order of their starts along `axis`.
    cells: Vec<Cell>,
}

#[derive(Debug)]
struct Cell {
    region: Region,
    replicas: Range<usize>,
    /// The furthest end along the axis, of this cell and those before it.
    reach: usize,
}

impl<'a> Planner<'a> {
    /// Takes each source's tensors. It fails if two pieces disagree about a shape.
    pub fn new(sources: impl IntoIterator<Item = &'a [LocalTensor]>) -> Result<Self> {
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (source, tensors) in sources.into_iter().enumerate() {
            for (index, tensor) in tensors.iter().enumerate() {
                for piece in tensor.pieces() {
                    let known = holders.entry(piece.name()).or_default();
                    let holder = Holder { source, index, tensor, piece };
                    known.first().map_or(Ok(()), |first| holder.check_agrees_with(first))?;
                    known.push(holder);
                }
            }
        }
        let checkpoint = holders.into_iter().map(|(name, holders)| (name, Cells::new(holders)));
        Ok(Self { checkpoint: checkpoint.collect(), other_names: Vec::new() })
    }

    /// Tells it of more of the sources' names, which an error can then suggest.
    pub fn mention(&mut self, names: impl IntoIterator<Item = &'a str>) {
        self.other_names.extend(names);
    }

    /// The copies that fill every piece of a target's tensors, in the order of those pieces.
    ///
    /// Where several sources hold the same piece, it reads the one numbered `replica`, modulo their
    /// count. A vector always comes from the first.
    ///
    /// It fails if no source holds some element, if the sides disagree about a shape, or if two of
    /// the target's pieces overlap.
    pub fn plan(&self, target: &[LocalTensor], replica: usize) -> Result<Vec<Move>> {
        let mut moves = Vec::new();
        for (to_tensor, tensor) in target.iter().enumerate() {
            for index in self.pieces_to_fill(tensor, |_, _| ())? {
                let piece = &tensor.pieces()[index];
                let (wanted, to) = (piece.region(), piece.view(tensor.shape()));
                let Some(cells) = self.cells_for(tensor, piece)?.filter(|_| wanted.len() > 0)
                else {
                    continue;
                };
                // Statistics may differ between ranks, and all targets should agree.
                let replica = if piece.shape().len() < 2 { 0 } else { replica };
                let mut found = 0;
                for (shared, holders) in cells.overlapping(&wanted) {
                    let holder = &holders[replica % holders.len()];
                    found += shared.len();
                    let from = holder.piece.view(holder.tensor.shape());
                    let (from, to) =
                        (within(&from, holder.piece, &shared), within(&to, piece, &shared));
                    let block = Block { extent: shared.extent, from, to };
                    let (source, from_tensor) = (holder.source, holder.index);
                    moves.push(Move { source, from_tensor, to_tensor, piece: index, block });
                }
                if found < wanted.len() {
                    let held: Vec<_> = cells.overlapping(&wanted).map(|(held, _)| held).collect();
                    let gap = wanted.without(&held).swap_remove(0);
                    refuse!(
                        "no source holds {:?}{gap}, which {:?} needs. Check that every rank is a \
                         source, and that their layouts are right",
                        piece.name(),
                        tensor.name()
                    );
                }
            }
        }
        Ok(moves)
    }

    /// The [stated ties](Piece::tied) whose two names the sources hold apart. A plan reads only one
    /// name, so the caller must compare their values. Each is the tensor's place in the target, and
    /// the tensor with only the piece that is read, and with only the other.
    pub fn ties_held_apart(
        &self,
        target: &[LocalTensor],
    ) -> Result<Vec<(usize, [LocalTensor; 2])>> {
        let mut ties = Vec::new();
        for (place, tensor) in target.iter().enumerate() {
            let mut pairs = Vec::new();
            self.pieces_to_fill(tensor, |taken, dropped| pairs.push((taken, dropped)))?;
            let only =
                |piece: &Piece| LocalTensor::new(tensor.name(), tensor.shape(), [piece.clone()]);
            for (taken, dropped) in pairs {
                ties.push((place, [only(taken)?, only(dropped)?]));
            }
        }
        Ok(ties)
    }

    /// The cells of the piece's tensor. Only an empty piece may have none.
    fn cells_for(&self, tensor: &LocalTensor, piece: &Piece) -> Result<Option<&Cells<'a>>> {
        let (local, name, shape) = (tensor.name(), piece.name(), piece.shape());
        match self.checkpoint.get(name) {
            Some(cells) if cells.shape == shape => Ok(Some(cells)),
            Some(Cells { shape: theirs, .. }) => refuse!(
                "{local:?} needs {piece} of the shape {shape:?}, but the sources' {name:?} has the \
                 shape {theirs:?}. Use the same model on both sides, and give a shard its layout"
            ),
            None if piece.extent().contains(&0) => Ok(None),
            None => refuse!(
                "no source holds any of {piece}, which {local:?} needs. The nearest names that the \
                 sources have are {:?}. Use the checkpoint's names on both sides, or rename it",
                nearest(name, self.checkpoint.keys().chain(&self.other_names).copied())
            ),
        }
    }

    /// Whether the sources have both names, and none of them has the two tied.
    fn holds_apart(&self, taken: &Piece, dropped: &Piece) -> bool {
        let [Some(first), Some(second)] =
            [taken, dropped].map(|one| self.checkpoint.get(one.name()))
        else {
            return false;
        };
        let has_both = |holder: &Holder| {
            let mut own = holder.tensor.pieces().iter().filter(|one| one.name() == dropped.name());
            own.any(|one| one.is_tied_to(holder.piece, holder.tensor.shape()))
        };
        !second.holders.is_empty() && !first.holders.iter().any(has_both)
    }

    /// The places of the tensor's pieces, less those that are tied to one that is taken. `apart` is
    /// told of each stated tie that the sources don't have.
    fn pieces_to_fill<'t>(
        &self,
        tensor: &'t LocalTensor,
        mut apart: impl FnMut(&'t Piece, &'t Piece),
    ) -> Result<Dims> {
        let (pieces, shape) = (tensor.pieces(), tensor.shape());
        let mut order: Dims = (0..pieces.len()).collect();
        if pieces.len() < 2 {
            return Ok(order);
        }
        let regions: Vec<_> = pieces.iter().map(|piece| piece.local_region(shape.len())).collect();
        let axis = most_cut_axis(regions.iter());
        let is_unknown = |index: usize| !self.checkpoint.contains_key(pieces[index].name());
        order.sort_by_key(|&index| (regions[index].along(axis).start, is_unknown(index)));

        let (mut taken, mut near) = (Dims::new(), Dims::new());
        for index in order {
            let (piece, region) = (&pieces[index], &regions[index]);
            near.retain(|other| regions[*other].along(axis).end > region.along(axis).start);
            let overlap =
                |&other: &usize| Some((&pieces[other], regions[other].intersection(region)?));
            match near.iter().find_map(overlap) {
                Some((other, _)) if other.is_tied_to(piece, shape) => {
                    if !self.holds_apart(other, piece) {
                        continue;
                    }
                    // Two pieces in one place may also be a mistake, so the tie must be stated.
                    if !other.is_stated_tie && !piece.is_stated_tie {
                        refuse!(
                            "{:?} would be written by both {other} and {piece}, which the sources \
                             hold apart. Give each its own position or its own tensor, not a clone. \
                             If their values are always equal, say so with `Piece::tied`",
                            tensor.name()
                        );
                    }
                    apart(other, piece);
                }
                Some((other, shared)) => refuse!(
                    "{:?}{shared} would be written by both {other} and {piece}. Give each piece \
                     its own position",
                    tensor.name()
                ),
                None => {
                    near.push(index);
                    taken.push(index);
                }
            }
        }
        taken.sort_unstable();
        Ok(taken)
    }
}

/// A piece's view, from the start of a region inside the piece.
fn within(view: &View, piece: &Piece, region: &Region) -> View {
    let index: Dims =
        region.offset.iter().zip(piece.offset()).map(|(at, start)| at - start).collect();
    view.starting_at(&index)
}

impl Holder<'_> {
    fn check_agrees_with(&self, first: &Self) -> Result<()> {
        if self.piece.shape() == first.piece.shape() {
            return Ok(());
        }
        let [first, second] = [first, self].map(|Self { source, piece, .. }| {
            format!("source {source} has {piece} of the shape {:?}", piece.shape())
        });
        refuse!("{first}, but {second}. Use one model in all, and give a shard its layout")
    }
}

impl<'a> Cells<'a> {
    /// Takes at least one holder.
    fn new(mut holders: Vec<Holder<'a>>) -> Self {
        let shape = holders[0].piece.shape();
        let place = |holder: &Holder<'a>| (holder.piece.offset(), holder.piece.extent());
        holders.retain(|holder| !holder.piece.extent().contains(&0));
        holders.sort_by_key(place);
        let mut end = 0;
        let distinct = holders.chunk_by(|a, b| place(a) == place(b)).map(|replicas| {
            end += replicas.len();
            (replicas[0].piece.region(), end - replicas.len()..end)
        });
        let mut distinct: Vec<_> = distinct.collect();
        let axis = most_cut_axis(distinct.iter().map(|(region, _)| region));
        distinct.sort_by_key(|(region, _)| region.along(axis).start);

        let (mut cells, mut near) = (Vec::<Cell>::with_capacity(distinct.len()), Vec::new());
        for (region, replicas) in distinct {
            near.retain(|&cell: &usize| {
                cells[cell].region.along(axis).end > region.along(axis).start
            });
            let earlier = near.iter().map(|&cell| &cells[cell].region);
            let overlapped: Vec<_> =
                earlier.filter_map(|other| other.intersection(&region)).collect();
            for region in region.without(&overlapped) {
                near.push(cells.len());
                cells.push(Cell { region, replicas: replicas.clone(), reach: 0 });
            }
        }
        cells.sort_by_key(|cell| cell.region.along(axis).start);
        let mut reach = 0;
        for cell in &mut cells {
            reach = cell.region.along(axis).end.max(reach);
            cell.reach = reach;
        }
        Self { shape, holders, axis, cells }
    }

    /// What each cell has of `wanted`, and who holds that.
    fn overlapping(&self, wanted: &Region) -> impl Iterator<Item = (Region, &[Holder<'a>])> {
        let Range { start, end } = wanted.along(self.axis);
        let later = &self.cells[self.cells.partition_point(|cell| cell.reach <= start)..];
        let near = later.iter().take_while(move |cell| cell.region.along(self.axis).start < end);
        near.filter_map(|cell| {
            Some((cell.region.intersection(wanted)?, &self.holders[cell.replicas.clone()]))
        })
    }
}
