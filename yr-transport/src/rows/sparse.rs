//! A copy of another host's object, in which only the bytes that were asked for are filled in.

use std::ops::Range;

use ascend_tensor::cpu::try_in_parallel;
use ascend_tensor::{DType, Tensor};

use crate::format::packed::Table;
use crate::remote::Source;
use crate::store::marks::MARK_BYTES;
use crate::{Result, Tensors};

/// Enough for the table of some dozens of columns.
const FIRST_BYTES: usize = 4 << 10;
/// Ranges are joined across a gap of this size, or of a tenth of the bytes that follow it.
const SMALL_GAP: usize = 512;
/// Most of a small range's time is its round trips.
const AT_ONCE: usize = 4;

pub(super) struct Sparse<'a> {
    source: Source<'a>,
    table: Table,
    /// The kernel gives them memory only where they are written.
    segments: Vec<Tensor>,
    /// How much of the first segment came with the table.
    known: usize,
}

impl<'a> Sparse<'a> {
    pub(super) fn open(source: Source<'a>) -> Result<Self> {
        let Source { connection, packed, .. } = source;
        let size = packed.bytes.map_or_else(|| connection.size(&packed.key(0)), Ok)?;
        if packed.end.is_some() {
            let mut mark = [0; MARK_BYTES];
            source.fill(0, size, size.saturating_sub(MARK_BYTES), &mut mark)?;
            connection.check_not_released(packed, &mark)?;
        }
        let (mut first, mut known) = (Tensor::zeros(DType::U8, &[size])?, 0);
        let table = loop {
            let end = if packed.segments > 1 { size } else { size.min(FIRST_BYTES.max(8 * known)) };
            source.fill(0, size, known, &mut first.as_bytes_mut()?[known..end])?;
            known = end;
            match Table::decode_start(&first.as_bytes()?[..known], size) {
                Err(_) if known < size => (),
                table => break table?,
            }
        };
        let others = table.segments[1..].iter().map(|&size| Tensor::zeros(DType::U8, &[size]));
        let segments = [Ok(first)].into_iter().chain(others).collect::<Result<_, _>>()?;
        Ok(Self { source, table, segments, known })
    }

    /// Views of its tensors. They must be gone before more is brought.
    pub(super) fn views(&self) -> Result<Tensors> {
        let Table { names, entries, metadata, .. } = &self.table;
        let views = entries.iter().map(|entry| {
            self.segments[entry.segment].view(entry.offset, entry.dtype, self.table.shape(entry))
        });
        Ok(Tensors {
            names: names.clone(),
            tensors: views.collect::<Result<_, _>>()?,
            metadata: metadata.clone(),
        })
    }

    /// Fills in these bytes of the tensors at these places.
    pub(super) fn bring(
        &mut self,
        wanted: impl Iterator<Item = (usize, Range<usize>)>,
    ) -> Result<()> {
        let mut ranges = vec![Vec::new(); self.segments.len()];
        for (place, bytes) in wanted {
            let entry = &self.table.entries[place];
            let known = if entry.segment == 0 { self.known } else { 0 };
            ranges[entry.segment]
                .push(known.max(entry.offset + bytes.start)..entry.offset + bytes.end);
        }
        let mut requests = Vec::new();
        for (index, (segment, ranges)) in self.segments.iter_mut().zip(ranges).enumerate() {
            let (size, mut rest) = (segment.byte_len(), segment.as_bytes_mut()?);
            for range in joined(ranges) {
                let (_, from_start) = rest.split_at_mut(range.start - (size - rest.len()));
                let bytes;
                (bytes, rest) = from_start.split_at_mut(range.len());
                requests.push((index, size, range.start, bytes));
            }
        }
        let fill = |(index, size, start, bytes)| self.source.fill(index, size, start, bytes);
        try_in_parallel(AT_ONCE, requests, fill).map(drop)
    }
}

/// Ranges in order and apart, which cover these and little else.
fn joined(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let is_near = next.start <= last.end + SMALL_GAP.max(next.len() / 10);
        if is_near {
            last.end = last.end.max(next.end);
        }
        is_near
    });
    ranges
}
