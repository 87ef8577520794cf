//! Strided copies, counted in elements.

use std::cmp::Reverse;
use std::iter;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Dims;

/// Where a box's elements lie in flat memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    /// The first element.
    pub start: usize,
    /// How far it is to the next along each axis.
    pub strides: Dims,
}

/// A box of elements that goes from one place to another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Block {
    /// Its length along each axis, none of them 0.
    pub extent: Dims,
    /// Where it is read.
    pub from: View,
    /// Where it is written.
    pub to: View,
}

/// A line of a [`Block`] along its last axis, by its first element on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where it is read.
    pub from: usize,
    /// Where it is written.
    pub to: usize,
}

impl View {
    /// Row-major, with no gaps.
    pub fn dense(start: usize, extent: &[usize]) -> Self {
        let mut strides = Dims::from_elem(1, extent.len());
        for axis in (1..extent.len()).rev() {
            strides[axis - 1] = strides[axis] * extent[axis];
        }
        Self { start, strides }
    }

    /// The same view, starting at the element of this index.
    #[must_use]
    pub fn starting_at(&self, index: &[usize]) -> Self {
        let skipped: usize = index.iter().zip(&self.strides).map(|(at, stride)| at * stride).sum();
        Self { start: self.start + skipped, strides: self.strides.clone() }
    }

    /// From the first to the last element of a box that is not empty.
    pub fn span(&self, extent: &[usize]) -> Range<usize> {
        let reach = extent.iter().zip(&self.strides).map(|(length, stride)| (length - 1) * stride);
        self.start..self.start + reach.sum::<usize>() + 1
    }
}

impl Block {
    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.extent.iter().product()
    }

    /// The same copy the other way.
    #[must_use]
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    /// The same copy with as few axes as can be, ordered so that [`runs`](Self::runs) writes from
    /// low addresses to high. There is at least one axis, and the last is contiguous where it is
    /// written.
    #[must_use]
    pub fn in_writing_order(&self) -> Self {
        let mut axes: Dims = (0..self.extent.len()).filter(|&axis| self.extent[axis] > 1).collect();
        axes.sort_by_key(|&axis| self.to.strides[axis]);
        // Built from the innermost axis outwards.
        let [mut extent, mut from, mut to] = [(); 3].map(|()| Dims::from_elem(1, 1));
        for axis in axes {
            let (from_stride, to_stride) = (self.from.strides[axis], self.to.strides[axis]);
            let last = extent.len() - 1;
            if extent[last] == 1 && to_stride == 1 {
                (extent[last], from[last]) = (self.extent[axis], from_stride);
            } else if (from_stride, to_stride)
                == (extent[last] * from[last], extent[last] * to[last])
            {
                extent[last] *= self.extent[axis];
            } else {
                extent.push(self.extent[axis]);
                from.push(from_stride);
                to.push(to_stride);
            }
        }
        [&mut extent, &mut from, &mut to].into_iter().for_each(|dims| dims.reverse());
        let (from, to) = (View { strides: from, ..self.from }, View { strides: to, ..self.to });
        Self { extent, from, to }
    }

    /// Each line along the last axis, in row-major order.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        let outer = &self.extent[..self.extent.len().saturating_sub(1)];
        let mut index = Dims::from_elem(0, outer.len());
        let first = Run { from: self.from.start, to: self.to.start };
        iter::successors(Some(first), move |&(mut run)| {
            for axis in (0..outer.len()).rev() {
                let (from, to) = (self.from.strides[axis], self.to.strides[axis]);
                if index[axis] + 1 < outer[axis] {
                    index[axis] += 1;
                    return Some(Run { from: run.from + from, to: run.to + to });
                }
                run = Run { from: run.from - index[axis] * from, to: run.to - index[axis] * to };
                index[axis] = 0;
            }
            None
        })
    }

    /// Cuts the block until no part's span is longer than `most_read` elements where it is read, or
    /// `most_written` where it is written.
    pub fn split(&self, most_read: usize, most_written: usize) -> Vec<Self> {
        let (mut parts, mut pending) = (Vec::new(), vec![self.clone()]);
        while let Some(mut block) = pending.pop() {
            let sides = [(&block.to, most_written), (&block.from, most_read)];
            let too_long = sides.iter().find(|(view, most)| view.span(&block.extent).len() > *most);
            let widest_axis = too_long.and_then(|(view, _)| {
                let axes = (0..block.extent.len()).filter(|&axis| block.extent[axis] > 1);
                axes.min_by_key(|&axis| Reverse(view.strides[axis]))
            });
            let Some(axis) = widest_axis else {
                parts.push(block);
                continue;
            };
            let (half, mut rest) = (block.extent[axis] / 2, block.clone());
            rest.extent[axis] -= half;
            rest.from.start += half * rest.from.strides[axis];
            rest.to.start += half * rest.to.strides[axis];
            block.extent[axis] = half;
            pending.extend([rest, block]);
        }
        parts
    }
}

/// Cuts a box that is not empty into boxes that follow each other in row-major order, and gives
/// each one's offset and extent. The first has at most `first` elements, and the others at most
/// `most`. None has fewer than one.
pub fn tiles(extent: &[usize], first: usize, most: usize) -> impl Iterator<Item = (Dims, Dims)> {
    let (strides, total) = (View::dense(0, extent).strides, extent.iter().product::<usize>());
    let (mut done, mut room) = (0, first.max(1));
    iter::from_fn(move || {
        if done == total {
            return None;
        }
        let offset: Dims =
            strides.iter().zip(extent).map(|(step, all)| done / step % all).collect();
        // The outermost axis of which whole slices can be taken from here.
        let axis = strides.iter().position(|&step| step <= room && done.is_multiple_of(step));
        let mut size = Dims::from_slice(extent);
        if let Some(axis) = axis {
            size[..axis].fill(1);
            size[axis] = (room / strides[axis]).min(extent[axis] - offset[axis]);
        }
        done += size.iter().product::<usize>();
        room = most.max(1);
        Some((offset, size))
    })
}
