//! Cuts a rank's pieces where the workers' [wishes](super::audience) cut them.

use std::collections::HashMap;
use std::ops::Range;

use reshard::{Dims, Piece};

use super::audience::Wish;
use crate::names::stem;

/// A box that would have more cells is left whole.
const MOST_CELLS: usize = 4096;

/// The places of the wishes that want some elements, rising.
pub(super) type Audience = Vec<usize>;

/// Some of a box, all of which has the same audience.
#[derive(Debug, PartialEq)]
pub(super) struct Cell {
    pub(super) audience: Audience,
    /// Where it starts in the box.
    pub(super) offset: Dims,
    pub(super) extent: Dims,
}

/// Each wished box, after its wish's place, by the stem of its name. Only the worker can tell which
/// of the names with that stem it means, so it must see them all.
pub(super) struct Cutter<'a>(HashMap<&'a str, Vec<(usize, &'a Piece)>>);

impl<'a> Cutter<'a> {
    pub(super) fn new(wishes: &'a [Wish]) -> Self {
        let mut boxes = HashMap::<_, Vec<_>>::new();
        for (place, wish) in wishes.iter().enumerate() {
            wish.boxes
                .iter()
                .for_each(|one| boxes.entry(stem(one.name())).or_default().push((place, one)));
        }
        Self(boxes)
    }

    /// The cells of a box that is not empty, and is all of each of these pieces.
    pub(super) fn cells(&self, tied: &[&Piece]) -> Vec<Cell> {
        let extent = tied[0].extent();
        let wished = tied.iter().flat_map(|&held| {
            let boxes = self.0.get(stem(held.name())).into_iter().flatten();
            boxes.filter_map(move |&(wish, wished)| Some((wish, overlap(held, wished)?)))
        });
        let wished = Vec::from_iter(wished);
        let edges_along = |axis: usize| {
            let ends = wished.iter().flat_map(|(_, ranges)| [ranges[axis].start, ranges[axis].end]);
            let mut edges = Vec::from_iter(ends.chain([0, extent[axis]]));
            edges.sort_unstable();
            edges.dedup();
            edges
        };
        let mut edges = Vec::from_iter((0..extent.len()).map(edges_along));
        let count = edges.iter().fold(1usize, |count, edges| count.saturating_mul(edges.len() - 1));
        // The planner takes a vector from the lowest rank only if all ranks cut it alike.
        if extent.len() < 2 || count > MOST_CELLS {
            edges = extent.iter().map(|&length| vec![0, length]).collect();
        }

        let mut cells = vec![Vec::new()];
        for edges in &edges {
            let longer = |cell: Vec<Range<usize>>| {
                let ranges = edges.windows(2).map(|pair| pair[0]..pair[1]);
                ranges.map(move |range| Vec::from_iter(cell.iter().cloned().chain([range])))
            };
            cells = cells.into_iter().flat_map(longer).collect();
        }
        let describe = |cell: Vec<Range<usize>>| {
            let meets = |ranges: &[Range<usize>]| {
                ranges.iter().zip(&cell).all(|(a, b)| a.start < b.end && b.start < a.end)
            };
            let wanting = wished.iter().filter(|(_, ranges)| meets(ranges));
            let mut audience = Vec::from_iter(wanting.map(|(wish, _)| *wish));
            audience.sort_unstable();
            audience.dedup();
            let offset = cell.iter().map(|range| range.start).collect();
            Cell { audience, offset, extent: cell.iter().map(Range::len).collect() }
        };
        cells.into_iter().map(describe).collect()
    }
}

/// What `wished` has of `held`, along each axis and from the start of `held`.
fn overlap(held: &Piece, wished: &Piece) -> Option<Vec<Range<usize>>> {
    let axes = held.extent().len();
    // The worker must see a piece of another shape, to say what is wrong.
    if wished.shape() != held.shape() || [wished.offset().len(), wished.extent().len()] != [axes; 2]
    {
        return Some(held.extent().iter().map(|&length| 0..length).collect());
    }
    let along = |axis: usize| {
        let (start, from) = (wished.offset()[axis], held.offset()[axis]);
        let end = start.saturating_add(wished.extent()[axis]).saturating_sub(from);
        Some(start.saturating_sub(from)..end.min(held.extent()[axis])).filter(|one| !one.is_empty())
    };
    (0..axes).map(along).collect()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn any_box() -> impl Strategy<Value = Piece> {
        [0..5usize, 1..5, 0..5, 1..5].prop_map(|[top, rows, left, columns]| {
            Piece::of("w", [9, 9]).narrow(0, top..top + rows).narrow(1, left..left + columns)
        })
    }

    fn has(offset: &[usize], extent: &[usize], element: [usize; 2]) -> bool {
        (0..2).all(|axis| (offset[axis]..offset[axis] + extent[axis]).contains(&element[axis]))
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn each_element_is_in_one_cell_whose_audience_is_those_who_want_it(
            held in any_box(),
            wishes in vec(vec(any_box(), 0..3), 0..5),
        ) {
            let wishes = Vec::from_iter(wishes.into_iter().map(|boxes| Wish { id: 0, boxes }));
            let cells = Cutter::new(&wishes).cells(&[&held]);
            let elements = |extent: &[usize]| extent.iter().product::<usize>();
            let total: usize = cells.iter().map(|cell| elements(&cell.extent)).sum();
            assert_eq!(total, elements(held.extent()));
            for at in 0..total {
                let within = [at / held.extent()[1], at % held.extent()[1]];
                let element = [0, 1].map(|axis| held.offset()[axis] + within[axis]);
                let wants = |wish: &usize| {
                    wishes[*wish].boxes.iter().any(|one| has(one.offset(), one.extent(), element))
                };
                let cell = cells.iter().find(|cell| has(&cell.offset, &cell.extent, within));
                assert_eq!(cell.unwrap().audience, Vec::from_iter((0..wishes.len()).filter(wants)));
            }
        }
    }
}
