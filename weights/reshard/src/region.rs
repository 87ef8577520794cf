//! Boxes of a tensor's elements.

use std::fmt;
use std::ops::Range;

use crate::Dims;

/// The elements from `offset` on, for `extent` along each axis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Region {
    pub(crate) offset: Dims,
    pub(crate) extent: Dims,
}

impl Region {
    pub(crate) fn len(&self) -> usize {
        self.extent.iter().product()
    }

    /// A scalar has no axis, and counts as one element along any.
    pub(crate) fn along(&self, axis: usize) -> Range<usize> {
        self.offset.get(axis).map_or(0..1, |&start| start..start + self.extent[axis])
    }

    fn set(&mut self, axis: usize, range: Range<usize>) {
        (self.offset[axis], self.extent[axis]) = (range.start, range.len());
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let mut shared = self.clone();
        for axis in 0..self.offset.len() {
            let (ours, theirs) = (self.along(axis), other.along(axis));
            let range = ours.start.max(theirs.start)..ours.end.min(theirs.end);
            if range.is_empty() {
                return None;
            }
            shared.set(axis, range);
        }
        Some(shared)
    }

    /// Disjoint regions that hold what is in this one and in none of `holes`.
    pub(crate) fn without<'a>(self, holes: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        holes.into_iter().fold(vec![self], |parts, hole| {
            parts.into_iter().flat_map(|part| part.around(hole)).collect()
        })
    }

    fn around(mut self, hole: &Self) -> Vec<Self> {
        let Some(hole) = self.intersection(hole) else { return vec![self] };
        let mut parts = Vec::new();
        for axis in 0..self.offset.len() {
            let (all, cut) = (self.along(axis), hole.along(axis));
            for side in [all.start..cut.start, cut.end..all.end] {
                if !side.is_empty() {
                    self.set(axis, side);
                    parts.push(self.clone());
                }
            }
            self.set(axis, cut);
        }
        parts
    }
}

/// The axis that the regions are cut along most often. Sorted along it, each has few neighbours
/// that it could overlap.
pub(crate) fn most_cut_axis<'a>(regions: impl Iterator<Item = &'a Region> + Clone) -> usize {
    let cuts = |&axis: &usize| {
        let mut starts: Vec<_> = regions.clone().map(|region| region.offset[axis]).collect();
        starts.sort_unstable();
        starts.dedup();
        starts.len()
    };
    let axes = regions.clone().next().map_or(0, |region| region.offset.len());
    (0..axes).max_by_key(cuts).unwrap_or(0)
}

/// Like `[0..4, 8..16]`.
impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |(&start, &length): (&usize, &usize)| start..start.saturating_add(length);
        f.debug_list().entries(self.offset.iter().zip(&self.extent).map(range)).finish()
    }
}
