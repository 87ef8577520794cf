//! From a handle to read-only views of host memory.

use std::sync::Arc;

use ascend_tensor::Tensor;

use crate::device::fetch::request_staging;
use crate::format::packed::{Entry, Table};
use crate::format::{ALIGNMENT, malformed, upstream};
use crate::handle::{Packed, Place};
use crate::names::Names;
use crate::remote::Source;
use crate::store::{Buffer, Connection, FIRST_STEP_KEYS, STEP_BYTES, steps};
use crate::{Client, Handle, Result, Tensors};

impl Client {
    /// The tensors that are `wanted`, or all.
    pub(crate) fn read(&self, handle: &Handle, wanted: Option<Names>) -> Result<Tensors> {
        if let Some(copy) = self.read_copy(handle, wanted.as_ref())? {
            return Ok(copy.map(Tensor::into_read_only));
        }
        match &handle.0 {
            Place::Inline(bytes) => read_inline(bytes, wanted),
            Place::Packed(packed) => {
                Opened::new(&self.connection, packed, wanted)?.into_views(&self.connection)
            }
            Place::Upstream { names, keys } => read_upstream(&self.connection, names, keys, wanted),
        }
    }

    /// The same as writable tensors, if the object can be copied with no request.
    pub(crate) fn read_copy(
        &self,
        handle: &Handle,
        wanted: Option<&Names>,
    ) -> Result<Option<Tensors>> {
        let segment = handle.packed().map(|packed| self.connection.copy_marked(packed));
        let Some(segment) = segment.transpose()?.flatten() else { return Ok(None) };
        let table = Table::decode(segment.as_bytes()?)?;
        let parts =
            table.entries.iter().map(|entry| (entry.offset, entry.dtype, table.shape(entry)));
        let mut tensors = segment.split(parts)?;
        if wanted.is_some() {
            let selected = table.names.select(wanted)?;
            tensors = selected.into_iter().map(|place| tensors[place].clone()).collect();
        }
        Ok(Some(Tensors {
            names: wanted.cloned().unwrap_or(table.names),
            tensors,
            metadata: table.metadata,
        }))
    }
}

/// A packed object whose table has been read.
pub(crate) struct Opened<'a> {
    pub(crate) packed: &'a Packed,
    pub(crate) table: Table,
    /// Each segment's bytes, if they have been got.
    segments: Vec<Option<Tensor>>,
    /// The names that the caller asked for, or `None` for all.
    wanted: Option<Names>,
    /// Their positions in the table.
    selected: Vec<usize>,
}

impl<'a> Opened<'a> {
    pub(crate) fn new(
        connection: &Connection,
        packed: &'a Packed,
        wanted: Option<Names>,
    ) -> Result<Self> {
        // If every segment is wanted, ask for more than the table at once, to save a round trip.
        let at_once = if wanted.is_none() && packed.npu.is_none() { FIRST_STEP_KEYS } else { 1 };
        let first = match Source::of(connection, packed) {
            Some(source) => vec![aligned(source.segment(0, None)?)?],
            None => get_segments(connection, packed, 0..at_once.min(packed.segments))?,
        };
        connection.check_not_released(packed, first[0].as_bytes()?)?;
        Self::with_segments(packed, first, wanted)
    }

    fn with_segments(
        packed: &'a Packed,
        first: Vec<Tensor>,
        wanted: Option<Names>,
    ) -> Result<Self> {
        let table = Table::decode(first[0].as_bytes()?)?;
        if table.segments.len() != packed.segments {
            return Err(malformed("its handle counts other segments than its table"));
        }
        let mut segments: Vec<_> = first.into_iter().map(Some).collect();
        segments.resize(packed.segments, None);
        let selected = table.names.select(wanted.as_ref())?;
        Ok(Self { packed, table, segments, wanted, selected })
    }

    pub(crate) fn names(&self) -> &Names {
        self.wanted.as_ref().unwrap_or(&self.table.names)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.selected.iter().map(|&index| &self.table.entries[index])
    }

    /// Where each of those starts, with the segments laid end to end.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        let all: Vec<_> = self.table.positions().collect();
        self.selected.iter().map(move |&index| all[index])
    }

    /// Gets the segments that hold the wanted tensors, and gives a view of each tensor.
    pub(crate) fn into_views(mut self, connection: &Connection) -> Result<Tensors> {
        let needed = self.entries().map(|entry| entry.segment);
        let mut lacking: Vec<usize> =
            needed.filter(|&index| self.segments[index].is_none()).collect();
        lacking.sort_unstable();
        lacking.dedup();
        if self.packed.npu.is_some() && !lacking.is_empty() {
            request_staging(connection, self.packed, &self.table)?;
        }
        if let Some(source) = Source::of(connection, self.packed) {
            for (index, segment) in source.segments(&self.table.segments, lacking)? {
                self.segments[index] = Some(aligned(segment)?);
            }
            return self.cut();
        }
        let sizes: Vec<usize> = lacking.iter().map(|&index| self.table.segments[index]).collect();
        for count in steps(&sizes, STEP_BYTES) {
            let segments = get_segments(connection, self.packed, lacking[..count].iter().copied())?;
            for (index, segment) in lacking.drain(..count).zip(segments) {
                self.segments[index] = Some(segment);
            }
        }
        self.cut()
    }

    fn cut(self) -> Result<Tensors> {
        let mut tensors = Vec::with_capacity(self.selected.len());
        for entry in self.entries() {
            let stated = self.table.segments[entry.segment];
            let segment =
                self.segments[entry.segment].as_ref().filter(|got| got.byte_len() == stated);
            let segment =
                segment.ok_or_else(|| malformed("a segment is not of its stated size"))?;
            tensors.push(segment.view(entry.offset, entry.dtype, self.table.shape(entry))?);
        }
        Ok(self.describe(tensors))
    }

    pub(crate) fn describe(self, tensors: Vec<Tensor>) -> Tensors {
        Tensors {
            names: self.wanted.unwrap_or(self.table.names),
            tensors,
            metadata: self.table.metadata,
        }
    }
}

fn get_segments(
    connection: &Connection,
    packed: &Packed,
    indices: impl Iterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    let keys: Vec<String> = indices.map(|index| packed.key(index)).collect();
    as_segments(connection.get_step(&keys)?)
}

fn as_segments(buffers: Vec<Buffer>) -> Result<Vec<Tensor>> {
    buffers.into_iter().map(|buffer| aligned(Tensor::from_owner(buffer))).collect()
}

/// The tensors of an object, from all of its buffers.
pub(crate) fn whole(
    connection: &Connection,
    packed: &Packed,
    buffers: Vec<Buffer>,
) -> Result<Tensors> {
    let segments = as_segments(buffers)?;
    connection.check_not_released(packed, segments[0].as_bytes()?)?;
    Opened::with_segments(packed, segments, None)?.cut()
}

/// Copies a segment if it is misaligned. Shared memory never is, but an inline object's bytes may
/// be, and so may a value from a worker on another host.
fn aligned(segment: Tensor) -> Result<Tensor> {
    if segment.as_ptr().addr().is_multiple_of(ALIGNMENT) {
        return Ok(segment);
    }
    Ok(segment.duplicate()?.into_read_only())
}

pub(crate) fn read_inline(bytes: &Arc<[u8]>, wanted: Option<Names>) -> Result<Tensors> {
    let packed = Packed { segments: 1, ..Packed::default() };
    let segment = aligned(Tensor::from_owner(Arc::clone(bytes)))?;
    Opened::with_segments(&packed, vec![segment], wanted)?.cut()
}

fn read_upstream(
    connection: &Connection,
    names: &Names,
    keys: &[String],
    wanted: Option<Names>,
) -> Result<Tensors> {
    let selected = names.select(wanted.as_ref())?;
    let keys: Vec<String> = selected.iter().map(|&index| keys[index].clone()).collect();
    let mut shape = Vec::new();
    let values = connection.get(&keys)?.into_iter().map(Tensor::from_owner);
    let tensors =
        values.map(|value| upstream::decode(&value, &mut shape)).collect::<Result<_>>()?;
    Ok(Tensors { names: wanted.unwrap_or_else(|| names.clone()), tensors, ..Tensors::default() })
}
