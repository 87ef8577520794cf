//! Columns whose rows differ in length.

use std::ops::Range;

use ascend_tensor::Tensor;

use crate::{Error, ErrorKind, Result, Tensors};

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
        Ragged::new(name, part(VALUES)?, part(OFFSETS)?)
    }
}

impl<'a> Ragged<'a> {
    fn new(name: &'a str, values: &'a Tensor, offsets: &'a Tensor) -> Result<Self> {
        match (values.shape(), offsets.shape(), offsets.as_slice()) {
            ([_, ..], [_], Ok(offsets @ [_, ..])) => Ok(Self { name, values, offsets }),
            _ => Err(ErrorKind::InvalidInput
                .because(format!(
                    "the ragged column {name:?} has values of {:?} and offsets of {}{:?}. Give the \
                     values an axis, and one int64 offset more than there are rows, on the CPU",
                    values.shape(),
                    offsets.dtype(),
                    offsets.shape()
                ))
                .of_tensor(name)),
        }
    }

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
        let count = self.values.shape()[0];
        match (usize::try_from(start), usize::try_from(end)) {
            (Ok(start), Ok(end)) if start <= end && end <= count => Ok(start..end),
            _ => Err(ErrorKind::InvalidInput
                .because(format!(
                    "row {index} of {:?} runs from {start} to {end} among {count} values. Put \
                     offsets that rise, and stay within the values",
                    self.name
                ))
                .of_tensor(self.name)),
        }
    }
}

pub(super) fn no_row(column: &str, index: usize, rows: usize) -> Error {
    let message = format!("{column:?} has {rows} rows, and so no row {index}. Rows count from 0");
    ErrorKind::InvalidInput.because(message).of_tensor(column)
}
