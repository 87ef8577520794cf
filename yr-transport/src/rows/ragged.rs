//! Columns whose rows differ in length.

use std::ops::Range;

use ascend_tensor::Tensor;

use crate::{Error, Result, Tensors};

pub(super) const VALUES: &str = ":values";
pub(super) const OFFSETS: &str = ":offsets";

/// A column whose rows differ in length, such as the tokens of a batch of rollouts.
///
/// The column `tokens` is the two tensors `tokens:values` and `tokens:offsets`. The offsets are
/// `int64`, and row `i` is the values from `offsets[i]` up to `offsets[i + 1]` along their first
/// axis. Python puts a jagged nested tensor so.
///
/// ```
/// use ascend_tensor::Tensor;
/// use yr_transport::Tensors;
///
/// let values = Tensor::from_vec(vec![7i32, 8, 9], &[3])?;
/// let offsets = Tensor::from_vec(vec![0i64, 1, 3], &[3])?;
/// let batch = Tensors::new([("tokens:values", &values), ("tokens:offsets", &offsets)])?;
/// assert_eq!(batch.ragged("tokens")?.row(1)?.as_slice::<i32>()?, [8, 9]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Ragged<'a> {
    name: &'a str,
    values: &'a Tensor,
    offsets: &'a [i64],
}

impl Tensors {
    /// The ragged column of this name. Its offsets must be on the CPU.
    pub fn ragged<'a>(&'a self, name: &'a str) -> Result<Ragged<'a>> {
        let part = |ending| self.names.find(&format!("{name}{ending}")).map(|place| &self[place]);
        let (values, offsets) = (part(VALUES)?, part(OFFSETS)?);
        let (shape, offsets_shape, dtype) = (values.shape(), offsets.shape(), offsets.dtype());
        if let ([_, ..], [_], Ok(offsets @ [_, ..])) = (shape, offsets_shape, offsets.as_slice()) {
            return Ok(Ragged { name, values, offsets });
        }
        let message = format!(
            "the ragged column {name:?} has values of {shape:?} and offsets of \
             {dtype}{offsets_shape:?}. Give the values an axis, and one int64 offset more than \
             there are rows, on the CPU"
        );
        Err(Error::of_tensor(name, message))
    }
}

impl<'a> Ragged<'a> {
    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// All the rows, end to end.
    pub fn values(&self) -> &'a Tensor {
        self.values
    }

    /// Where each row starts in the values, and where the last ends.
    pub fn offsets(&self) -> &'a [i64] {
        self.offsets
    }

    /// A view of one row.
    pub fn row(&self, index: usize) -> Result<Tensor> {
        Ok(self.values.slice(self.span(index)?)?)
    }

    pub(super) fn span(&self, index: usize) -> Result<Range<usize>> {
        let Some(&[start, end, ..]) = self.offsets.get(index..) else {
            return Err(no_row(self.name, index, self.len()));
        };
        let (name, count) = (self.name, self.values.shape()[0]);
        if 0 <= start && start <= end && end as usize <= count {
            return Ok(start as usize..end as usize);
        }
        let message = format!(
            "row {index} of {name:?} runs from {start} to {end} among {count} values. Put offsets \
             that rise, and stay within the values"
        );
        Err(Error::of_tensor(name, message))
    }
}

pub(super) fn no_row(column: &str, index: usize, rows: usize) -> Error {
    let message = format!("{column:?} has {rows} rows, and so no row {index}. Rows count from 0");
    Error::of_tensor(column, message)
}
