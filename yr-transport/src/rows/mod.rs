//! Gets of some rows of a batch.
//!
//! A *column* is a tensor whose first axis counts the rows, or a [`Ragged`] pair of tensors. The
//! wanted rows of each are planned as runs of bytes. Of an object on another host, first the
//! offsets of those rows are [brought](sparse), and then the runs.

mod ragged;
mod sparse;

use std::borrow::Borrow;
use std::ops::Range;

use ascend_tensor::{DType, Tensor};

pub use self::ragged::Ragged;
use self::ragged::{OFFSETS, VALUES, no_row};
use self::sparse::Sparse;
use crate::copy::{self, Destination, Part};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::remote::Source;
use crate::store::marks::COPIED_UP_TO;
use crate::writable::make_writable;
use crate::{Client, Description, Error, ErrorKind, Handle, Result, Tensors};

/// Another host's object of up to this size crosses whole, in less time than its ranges would.
const WHOLE_UP_TO: usize = 256 << 10;

/// One row of one of the objects that [`Client::gather`] is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// Its handle's place in the list.
    pub object: usize,
    /// Its place in that object's column.
    pub index: usize,
}

/// What [`Client::gather`] takes of one column.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    /// The name of a tensor, or of a [`Ragged`] column.
    pub column: &'a str,
    /// The result's rows, in any order and with any repeats. `None` is for a whole tensor of the
    /// first object.
    pub rows: Option<&'a [Row]>,
}

/// One column of the result.
struct Plan {
    dtype: DType,
    shape: Vec<usize>,
    runs: Vec<Run>,
    /// Only a ragged one has them.
    offsets: Option<Vec<i64>>,
}

/// Bytes of the tensor at a place in an object.
struct Run {
    object: usize,
    place: usize,
    bytes: Range<usize>,
}

/// The objects that rows are taken from.
struct Objects<'a> {
    views: Vec<Tensors>,
    /// For those whose views show only what has been brought.
    remote: Vec<Option<Sparse<'a>>>,
}

impl Client {
    /// These rows of each of an object's columns, dense or [ragged](Ragged), as writable tensors.
    /// A scalar arrives as it is. From another host, little more than those rows' bytes crosses.
    pub fn get_rows(&self, handle: &Handle, rows: &[usize]) -> Result<Tensors> {
        let rows = Vec::from_iter(rows.iter().map(|&index| Row { object: 0, index }));
        let get = || {
            let objects = self.open_all(&[handle])?;
            let columns = columns_of(&objects.views[0])?;
            let selections = columns
                .iter()
                .map(|(column, has_rows)| Selection { column, rows: has_rows.then_some(&rows) });
            self.take(objects, &Vec::from_iter(selections))
        };
        self.copying(handle, get, Tensors::byte_len)
    }

    /// Makes one batch from the rows of many objects, as [`Client::get_rows`] does from one. The
    /// rows of a column must all be of one dtype and shape, but for a ragged one's length.
    pub fn gather(
        &self,
        handles: &[impl Borrow<Handle>],
        selections: &[Selection],
    ) -> Result<Tensors> {
        let handles = Vec::from_iter(handles.iter().map(Borrow::borrow));
        let stored = handles.iter().find(|handle| !matches!(handle.0, Place::Inline(_)));
        let Some(first) = stored.or(handles.first()) else {
            return Err(
                ErrorKind::InvalidInput.because("there is no object. Give a handle or more")
            );
        };
        self.copying(first, || self.take(self.open_all(&handles)?, selections), Tensors::byte_len)
    }

    /// What an object holds. Of a large one on another host, only the table crosses.
    pub fn describe(&self, handle: &Handle) -> Result<Description> {
        let views = self.open_all(&[handle])?.views.remove(0);
        let tensors =
            views.iter().map(|(name, view)| (name.to_owned(), view.dtype(), view.shape().to_vec()));
        Ok(Description { tensors: tensors.collect(), metadata: views.metadata })
    }

    fn open_all<'a>(&'a self, handles: &[&'a Handle]) -> Result<Objects<'a>> {
        let open = |handle: &&'a Handle| match &handle.0 {
            Place::Packed(packed @ Packed { npu: None, .. })
                if packed.bytes.is_none_or(|bytes| bytes > WHOLE_UP_TO) =>
            {
                Source::of(&self.connection, packed).map(Sparse::open).transpose()
            }
            _ => Ok(None),
        };
        let remote = handles.iter().map(open).collect::<Result<Vec<_>>>()?;
        let views = remote.iter().map(|remote| remote.as_ref().map(Sparse::views).transpose());
        Ok(Objects { views: self.read_missing(handles, views.collect::<Result<_>>()?)?, remote })
    }

    fn take(&self, mut objects: Objects, selections: &[Selection]) -> Result<Tensors> {
        objects.bring(&objects.offsets_to_bring(selections))?;
        let plans = selections.iter().map(|selection| objects.plan(selection));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        objects.bring(plans.iter().flat_map(|plan| &plan.runs))?;

        let (mut names, mut tensors) = (Vec::new(), Vec::new());
        for (plan, Selection { column, .. }) in plans.into_iter().zip(selections) {
            tensors.push(objects.assemble(&plan)?);
            match plan.offsets {
                None => names.push((*column).to_owned()),
                Some(offsets) => {
                    names.extend([VALUES, OFFSETS].map(|ending| format!("{column}{ending}")));
                    tensors.push(Tensor::from_slice(&offsets, &[offsets.len()])?);
                }
            }
        }
        let names = Names::unique(names.iter().map(|name| Some(name.as_str())))?;
        let batch = Tensors { names, tensors, metadata: objects.views.swap_remove(0).metadata };
        Ok(make_writable(vec![batch], &self.private_mappings)?.remove(0))
    }
}

/// Each column's name, and whether it has rows. All that do must have as many.
fn columns_of(views: &Tensors) -> Result<Vec<(String, bool)>> {
    let (mut columns, mut first) = (Vec::new(), None);
    for (name, view) in views.iter() {
        let is_paired = |ending, other| {
            name.strip_suffix(ending).filter(|stem| views.get(&format!("{stem}{other}")).is_some())
        };
        let (column, rows) = match is_paired(VALUES, OFFSETS) {
            Some(column) => (column, Some(views.ragged(column)?.len())),
            None if is_paired(OFFSETS, VALUES).is_some() => continue,
            None => (name, view.shape().first().copied()),
        };
        if let Some(rows) = rows
            && let (other, its_rows) = *first.get_or_insert((column, rows))
            && rows != its_rows
        {
            let message = format!(
                "{column:?} has {rows} rows, but {other:?} has {its_rows}. Put what is no column of \
                 the batch in an object of its own"
            );
            return Err(Error::of_tensor(column, message));
        }
        columns.push((column.to_owned(), rows.is_some()));
    }
    Ok(columns)
}

impl Objects<'_> {
    fn offsets_to_bring(&self, selections: &[Selection]) -> Vec<Run> {
        let mut runs = Vec::new();
        for Selection { column, rows } in selections {
            let name = format!("{column}{OFFSETS}");
            for &Row { object, index } in rows.unwrap_or_default() {
                if let Some(Some(_)) = self.remote.get(object)
                    && let Some(place) = self.views[object].names.position(&name)
                {
                    let end = self.views[object][place].byte_len();
                    let at = |offset: usize| offset.saturating_mul(size_of::<i64>()).min(end);
                    runs.push(Run { object, place, bytes: at(index)..at(index.saturating_add(2)) });
                }
            }
        }
        runs
    }

    fn bring<'a>(&mut self, runs: impl IntoIterator<Item = &'a Run>) -> Result<()> {
        let mut wanted = vec![Vec::new(); self.remote.len()];
        for run in runs.into_iter().filter(|run| self.remote[run.object].is_some()) {
            wanted[run.object].push((run.place, run.bytes.clone()));
        }
        for ((remote, views), wanted) in self.remote.iter_mut().zip(&mut self.views).zip(wanted) {
            let Some(remote) = remote else { continue };
            *views = Tensors::default();
            remote.bring(wanted.into_iter())?;
            *views = remote.views()?;
        }
        Ok(())
    }

    fn plan(&self, &Selection { column, rows }: &Selection) -> Result<Plan> {
        let Some(rows) = rows else {
            let place = self.views[0].names.find(column)?;
            let view = &self.views[0][place];
            let runs = vec![Run { object: 0, place, bytes: 0..view.byte_len() }];
            let (dtype, shape) = (view.dtype(), view.shape().to_vec());
            return Ok(Plan { dtype, shape, runs, offsets: None });
        };
        let first = self.column(rows.first().map_or(0, |row| row.object), column)?;
        let (mut runs, mut offsets) = (Vec::<Run>::new(), vec![0]);
        let mut length = 0;
        for of_one in rows.chunk_by(|a, b| a.object == b.object) {
            let object = of_one[0].object;
            let source = self.column(object, column)?;
            source.check_like(&first)?;
            for row in of_one {
                let span = source.span(row.index)?;
                length += span.len();
                offsets.push(length as i64);
                let bytes = span.start * source.stride()..span.end * source.stride();
                match runs.last_mut() {
                    Some(last) if (last.object, last.bytes.end) == (object, bytes.start) => {
                        last.bytes.end = bytes.end
                    }
                    _ => runs.push(Run { object, place: source.place, bytes }),
                }
            }
        }
        let (dtype, shape) = (first.values.dtype(), [&[length], first.inner_shape()].concat());
        Ok(Plan { dtype, shape, runs, offsets: first.ragged.map(|_| offsets) })
    }

    fn column<'a>(&'a self, object: usize, name: &'a str) -> Result<Column<'a>> {
        let views = self.views.get(object).ok_or_else(|| {
            let count = self.views.len();
            ErrorKind::InvalidInput
                .because(format!("there is no object {object} among {count}. They count from 0"))
        })?;
        let of_ragged =
            views.names.position(&format!("{name}{VALUES}")).filter(|_| views.get(name).is_none());
        let place = of_ragged.map_or_else(|| views.names.find(name), Ok)?;
        if views[place].shape().is_empty() {
            let message = format!("{name:?} is a scalar, which has no rows. Take it whole");
            return Err(Error::of_tensor(name, message));
        }
        let ragged = of_ragged.map(|_| views.ragged(name)).transpose()?;
        Ok(Column { name, place, values: &views[place], ragged })
    }

    /// A view of the store if the rows lie there as they are wanted, and otherwise a copy.
    fn assemble(&self, Plan { dtype, shape, runs, .. }: &Plan) -> Result<Tensor> {
        if let [Run { object, place, bytes }] = &runs[..]
            && self.remote[*object].is_none()
            && bytes.len() > COPIED_UP_TO
        {
            return Ok(self.views[*object][*place].view(bytes.start, *dtype, shape)?);
        }
        let (mut parts, mut offset) = (Vec::with_capacity(runs.len()), 0);
        for run in runs {
            let bytes = &self.views[run.object][run.place].as_bytes()?[run.bytes.clone()];
            parts.push(Part { offset, bytes });
            offset += run.bytes.len();
        }
        let mut tensor = Tensor::zeros(*dtype, shape)?;
        copy::pages::prefer_huge(tensor.as_bytes_mut()?);
        copy::gather(vec![tensor.as_bytes_mut()?], Destination::Private, &parts);
        Ok(tensor)
    }
}

/// One object's column.
struct Column<'a> {
    name: &'a str,
    place: usize,
    /// It has an axis.
    values: &'a Tensor,
    ragged: Option<Ragged<'a>>,
}

impl Column<'_> {
    fn inner_shape(&self) -> &[usize] {
        &self.values.shape()[1..]
    }

    /// The bytes from one place on the first axis to the next.
    fn stride(&self) -> usize {
        self.values.byte_len().checked_div(self.values.shape()[0]).unwrap_or(0)
    }

    /// The places of a row on the first axis.
    fn span(&self, index: usize) -> Result<Range<usize>> {
        match (self.ragged, self.values.shape()[0]) {
            (Some(ragged), _) => ragged.span(index),
            (None, rows) if index < rows => Ok(index..index + 1),
            (None, rows) => Err(no_row(self.name, index, rows)),
        }
    }

    fn check_like(&self, other: &Self) -> Result<()> {
        let [own, others] =
            [self, other].map(|one| (one.ragged.is_some(), one.values.dtype(), one.inner_shape()));
        if own == others {
            return Ok(());
        }
        let text = |(is_ragged, dtype, shape)| {
            format!("{} {dtype}{shape:?}", if is_ragged { "ragged" } else { "dense" })
        };
        let message = format!(
            "the rows of {:?} are {} in one object, but {} in another. Gather those apart",
            self.name,
            text(others),
            text(own)
        );
        Err(Error::of_tensor(self.name, message))
    }
}
