use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::region::Region;
use crate::{Dims, Result, View, refuse};

/// A box of a checkpoint's tensor, and where it lies in a local tensor.
///
/// ```
/// # use reshard::Piece;
/// // The second half of `up`'s rows, which follow 512 rows of something else.
/// let fused = Piece::of("up", [1024, 256]).narrow(0, 512..1024).at([512, 0]);
/// // An expert's matrix, with its axes swapped, as number 3 of a stack.
/// let expert = Piece::of("experts.19.w2", [256, 1024]).axes([2, 1]).at([3, 0, 0]);
/// // The other way: expert 3 of a checkpoint's stack, as a matrix of its own.
/// let single = Piece::of("experts.w2", [8, 256, 1024]).select(0, 3);
/// ```
///
/// A piece is checked when it is put in a [`Layout`](crate::Layout).
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[must_use]
pub struct Piece {
    name: String,
    shape: Dims,
    offset: Dims,
    extent: Dims,
    /// Empty for the local tensor's first element.
    #[serde(default, skip_serializing_if = "Dims::is_empty")]
    at: Dims,
    /// Empty for the local tensor's last axes, in order.
    #[serde(default, skip_serializing_if = "Dims::is_empty")]
    axes: Dims,
    /// The axes that the local tensor lacks.
    #[serde(default, skip_serializing_if = "Dims::is_empty")]
    dropped: Dims,
    /// Set by [`Piece::tied`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_stated_tie: bool,
}

impl Piece {
    /// All of the checkpoint's tensor of this name and shape, at the start of a local tensor.
    pub fn of(name: impl Into<String>, shape: impl AsRef<[usize]>) -> Self {
        let shape = Dims::from_slice(shape.as_ref());
        let (offset, extent) = (Dims::from_elem(0, shape.len()), shape.clone());
        Self {
            name: name.into(),
            shape,
            offset,
            extent,
            at: Dims::new(),
            axes: Dims::new(),
            dropped: Dims::new(),
            is_stated_tie: false,
        }
    }

    /// Takes only this range along one axis of the checkpoint's tensor. It may be empty.
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        match self.offset.get_mut(axis).zip(self.extent.get_mut(axis)) {
            Some((offset, extent)) if range.start <= range.end => {
                (*offset, *extent) = (range.start, range.len());
            }
            // An axis too many, which `check` refuses.
            _ => self.extent.push(0),
        }
        self
    }

    /// Takes only this index along one axis of the checkpoint's tensor, and drops that axis: the local
    /// tensor need not have it. The other axes keep their numbers.
    pub fn select(mut self, axis: usize, index: usize) -> Self {
        if !self.dropped.contains(&axis) {
            self.dropped.push(axis);
        }
        self.narrow(axis, index..index.wrapping_add(1))
    }

    /// Where the piece's first element lies in the local tensor, along each of that one's axes.
    pub fn at(self, position: impl AsRef<[usize]>) -> Self {
        Self { at: Dims::from_slice(position.as_ref()), ..self }
    }

    /// For each axis of the checkpoint's tensor that is not [dropped](Self::select), the local axis
    /// that it runs along: `[1, 0]` for a transposed matrix. By default those are the local tensor's
    /// last axes, in order. Along any other local axis, the piece is one element thick.
    pub fn axes(self, local_axes: impl AsRef<[usize]>) -> Self {
        Self { axes: Dims::from_slice(local_axes.as_ref()), ..self }
    }

    /// The same piece of a checkpoint's tensor of another name.
    pub fn renamed(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The same piece under a second name, whose values should be the same. A target that has both
    /// is filled from the first that the sources have. If they hold the two apart, their values are
    /// compared in each sync, and a difference is refused.
    pub fn tied(self, name: impl Into<String>) -> Self {
        Self { is_stated_tie: true, ..self.renamed(name) }
    }

    /// The name of the checkpoint's tensor.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape of the checkpoint's tensor.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the piece starts in the checkpoint's tensor.
    pub fn offset(&self) -> &[usize] {
        &self.offset
    }

    /// The piece's length along each axis of the checkpoint's tensor.
    pub fn extent(&self) -> &[usize] {
        &self.extent
    }

    /// Where the piece's elements lie in a local tensor of the shape that it was checked against.
    pub fn view(&self, local_shape: &[usize]) -> View {
        let local = View::dense(0, local_shape).starting_at(&self.at);
        let mut strides = Dims::from_elem(1, self.shape.len());
        for (axis, local_axis) in self.kept_axes(local_shape.len()) {
            strides[axis] = local.strides[local_axis];
        }
        View { start: local.start, strides }
    }

    /// Whether the two differ in nothing but their names.
    pub(crate) fn is_tied_to(&self, other: &Self, local_shape: &[usize]) -> bool {
        (&self.shape, self.region(), self.view(local_shape))
            == (&other.shape, other.region(), other.view(local_shape))
    }

    pub(crate) fn region(&self) -> Region {
        Region { offset: self.offset.clone(), extent: self.extent.clone() }
    }

    /// What the piece covers of a local tensor with this many axes.
    pub(crate) fn local_region(&self, local_axes: usize) -> Region {
        let (mut offset, mut extent) = (self.at.clone(), Dims::from_elem(1, local_axes));
        offset.resize(local_axes, 0);
        for (axis, local_axis) in self.kept_axes(local_axes) {
            extent[local_axis] = self.extent[axis];
        }
        Region { offset, extent }
    }

    /// Each axis that is not dropped, with the local axis that it runs along.
    fn kept_axes(&self, local_axes: usize) -> impl Iterator<Item = (usize, usize)> {
        let first = local_axes + self.dropped.len() - self.shape.len();
        let kept = (0..self.shape.len()).filter(|axis| !self.dropped.contains(axis)).enumerate();
        kept.map(move |(place, axis)| (axis, self.axes.get(place).map_or(first + place, |&at| at)))
    }

    pub(crate) fn check(&self, local: &str, local_shape: &[usize]) -> Result<()> {
        let Self { name, shape, offset, extent, at, axes, dropped, .. } = self;
        if offset.len() != shape.len() || extent.len() != shape.len() {
            refuse!(
                "{local:?} has a piece of {name:?} with a range that runs backwards, or along an \
                 axis that its shape {shape:?} lacks. Check the piece's ranges"
            );
        }
        if !is_countable(shape) || !is_within(&self.region(), shape) {
            refuse!("{local:?} has the piece {self}, outside its shape {shape:?}. Check the range");
        }
        let is_thin = |axis: &usize| dropped.contains(axis) && extent[*axis] == 1;
        if (0..shape.len()).filter(is_thin).count() != dropped.len() {
            refuse!(
                "{local:?} has the piece {self}, which drops the axes {dropped:?} but is not one \
                 element thick along them. Narrow no axis that is selected"
            );
        }
        let (count, local_count) = (shape.len() - dropped.len(), local_shape.len());
        let is_new_axis =
            |(index, axis): (usize, &usize)| *axis < local_count && !axes[..index].contains(axis);
        let has_axes =
            axes.is_empty() || axes.len() == count && axes.iter().enumerate().all(is_new_axis);
        if count > local_count || !has_axes || ![0, local_count].contains(&at.len()) {
            refuse!(
                "{local:?} has the shape {local_shape:?}, which doesn't suit the axes {axes:?} and \
                 position {at:?} of its piece {self}. Give each of the piece's {count} axes a \
                 local axis of its own or drop it by `select`, and the position {local_count} numbers"
            );
        }
        let covered = self.local_region(local_count);
        if !is_within(&covered, local_shape) {
            refuse!(
                "{local:?} has the shape {local_shape:?}, but its piece {self} would lie at \
                 {covered}. Check the tensor's shape and the piece's position"
            );
        }
        Ok(())
    }
}

/// Whether the shape's elements could be in memory, at up to 16 bytes each.
pub(crate) fn is_countable(shape: &[usize]) -> bool {
    let bytes = shape.iter().try_fold(16usize, |bytes, &length| bytes.checked_mul(length.max(1)));
    bytes.is_some_and(|bytes| isize::try_from(bytes).is_ok())
}

fn is_within(region: &Region, shape: &[usize]) -> bool {
    let mut axes = region.offset.iter().zip(&region.extent).zip(shape);
    axes.all(|((start, length), size)| start <= size && *length <= size - start)
}

/// Like `"up"[512..1024, 0..256]`.
impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{}", self.name, self.region())
    }
}
