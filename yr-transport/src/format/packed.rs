//! Our own layout: a table, then aligned payloads, cut between tensors into a few segments.

use std::collections::BTreeMap;
use std::ops::Range;

use ascend_tensor::DType;

use super::ALIGNMENT;
use super::cursor::{Cursor, malformed};
use crate::names::{Names, first_repeat};
use crate::{ErrorKind, Result};

const MAGIC: [u8; 8] = *b"RAYASCND";
const VERSION: usize = 1;
const HEADER_BYTES: usize = 24;
/// The size of an entry whose name, dtype and shape are all empty.
const ENTRY_BYTES: usize = 24;
/// Just under 64 MiB. The worker adds a header and rounds up to a size class, so a full 64 MiB
/// would take 80.
pub(crate) const SEGMENT_BYTES: usize = (64 << 20) - (128 << 10);
/// Any two segments in a row hold more than [`SEGMENT_BYTES`], so this allows about 2 TiB or more.
pub(crate) const MOST_SEGMENTS: usize = 1 << 16;
const MOST_BYTES: usize = 1 << 48;

pub(crate) type Metadata = BTreeMap<String, String>;

/// Describes an object: everything but its payloads, which are the tensors' elements.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    pub(crate) names: Names,
    pub(crate) entries: Vec<Entry>,
    dimensions: Vec<usize>,
    pub(crate) metadata: Metadata,
    /// The size of each. The first starts with the table.
    pub(crate) segments: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) dtype: DType,
    shape: Range<usize>,
    pub(crate) segment: usize,
    pub(crate) offset: usize,
    pub(crate) length: usize,
}

impl Table {
    /// Lays tensors out, with the table alone in the first segment.
    pub(crate) fn plan<'a>(
        names: Names,
        layouts: impl Iterator<Item = (DType, &'a [usize])>,
        metadata: Metadata,
    ) -> Result<Self> {
        let (entries, dimensions) =
            (Vec::with_capacity(names.len()), Vec::with_capacity(names.len()));
        let mut table = Self { names, entries, dimensions, metadata, ..Self::default() };
        table.segments.push(0);
        let (mut filled, mut total) = (0, 0);
        for (dtype, shape) in layouts {
            let length = dtype.byte_len(shape)?;
            total += length;
            if total > MOST_BYTES || table.segments.len() + 1 >= MOST_SEGMENTS {
                return Err(too_large());
            }
            if filled > 0 && length > 0 && filled + length > SEGMENT_BYTES {
                table.segments.push(filled);
                filled = 0;
            }
            let (segment, first) = (table.segments.len(), table.dimensions.len());
            table.dimensions.extend_from_slice(shape);
            let shape = first..table.dimensions.len();
            table.entries.push(Entry { dtype, shape, segment, offset: filled, length });
            filled += length.next_multiple_of(ALIGNMENT);
        }
        table.segments.push(filled);
        // If the table's length fits in 32 bits, so does every count and length inside it.
        let length = u32::try_from(table.encoded_len()).map_err(|_| too_large())?;
        table.segments[0] = (length as usize).next_multiple_of(ALIGNMENT);
        Ok(table)
    }

    /// Gives each payload of a [planned](Self::plan) table a segment of its own.
    pub(crate) fn apart(mut self) -> Result<Self> {
        self.segments.truncate(1);
        for entry in &mut self.entries {
            if entry.length > 0 {
                self.segments.push(entry.length.next_multiple_of(ALIGNMENT));
            }
            // An empty payload lies at the end of the one before.
            let segment = self.segments.len() - 1;
            entry.segment = segment;
            entry.offset = if entry.length > 0 { 0 } else { self.segments[segment] };
        }
        let table_bytes = self.encoded_len().next_multiple_of(ALIGNMENT);
        if self.segments.len() > MOST_SEGMENTS || u32::try_from(table_bytes).is_err() {
            return Err(too_large());
        }
        self.segments[0] = table_bytes;
        let in_first = self.entries.iter_mut().take_while(|entry| entry.segment == 0);
        in_first.for_each(|entry| entry.offset = table_bytes);
        Ok(self)
    }

    /// Merges the table's segment with the payloads' if there is only one of those. A larger object
    /// keeps its table apart, so that a reader of some tensors need not get others with the table.
    pub(crate) fn joined(mut self) -> Self {
        if let [_, payloads @ ..=SEGMENT_BYTES] = self.segments[..] {
            self.segments.pop();
            let start = self.encoded_len().next_multiple_of(ALIGNMENT);
            self.segments[0] = start + payloads;
            for entry in &mut self.entries {
                (entry.segment, entry.offset) = (0, start + entry.offset);
            }
        }
        self
    }

    pub(crate) fn shape(&self, entry: &Entry) -> &[usize] {
        &self.dimensions[entry.shape.clone()]
    }

    /// The size of all the segments but the table's.
    pub(crate) fn payload_bytes(&self) -> usize {
        self.segments[1..].iter().sum()
    }

    /// Where each payload starts, with the segments laid end to end.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        let starts = self.segments.iter().scan(0, |next, size| {
            *next += size;
            Some(*next - size)
        });
        let starts: Vec<usize> = starts.collect();
        self.entries.iter().map(move |entry| starts[entry.segment] + entry.offset)
    }

    fn encoded_len(&self) -> usize {
        let dtypes = self.entries.iter().map(|entry| ENTRY_BYTES + entry.dtype.name().len());
        let metadata = self.metadata.iter().map(|(key, value)| 8 + key.len() + value.len());
        let numbers = self.segments.len() + self.dimensions.len();
        HEADER_BYTES + 8 * numbers + self.names.byte_len() + dtypes.chain(metadata).sum::<usize>()
    }

    /// The start of what [`encode`](Self::encode) gives.
    pub(crate) fn header(&self) -> Vec<u8> {
        let mut out = Writer(MAGIC.to_vec());
        for number in [VERSION, self.segments.len(), self.entries.len(), self.metadata.len()] {
            out.u32(number);
        }
        out.0
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Writer(self.header());
        out.0.reserve(self.encoded_len() - HEADER_BYTES);
        self.segments.iter().for_each(|&size| out.u64(size));
        for (name, entry) in self.names.iter().zip(&self.entries) {
            out.text(name);
            out.text(entry.dtype.name());
            out.u32(entry.shape.len());
            self.shape(entry).iter().for_each(|&dimension| out.u64(dimension));
            out.u32(entry.segment);
            out.u64(entry.offset);
        }
        for (key, value) in &self.metadata {
            out.text(key);
            out.text(value);
        }
        out.0
    }

    /// Reads an object's first segment. A damaged count cannot make it allocate much more than
    /// the segment's size.
    pub(crate) fn decode(first_segment: &[u8]) -> Result<Self> {
        Self::decode_start(first_segment, first_segment.len())
    }

    /// The same, from as much of the segment as holds the table.
    pub(crate) fn decode_start(start: &[u8], first_segment_bytes: usize) -> Result<Self> {
        let mut cursor = Cursor(start);
        if cursor.array()? != MAGIC {
            return Err(malformed("it lacks the magic number"));
        }
        let version = cursor.u32()?;
        if version != VERSION {
            return Err(ErrorKind::Malformed.because(format!(
                "the object has format version {version}, and this build reads {VERSION}. \
                 Upgrade ray-ascend on this side"
            )));
        }
        let (segments, tensors, pairs) = (cursor.u32()?, cursor.u32()?, cursor.u32()?);

        let mut table = Self::default();
        for _ in 0..segments {
            table.segments.push(cursor.u64()?);
        }
        table.decode_entries(&mut cursor, tensors)?;
        if let Some(name) = first_repeat(table.names.iter()) {
            return Err(malformed(format_args!("it has two tensors named {name:?}")));
        }
        for _ in 0..pairs {
            table.metadata.insert(text(&mut cursor)?.to_owned(), text(&mut cursor)?.to_owned());
        }
        table.check_places(start.len() - cursor.0.len(), first_segment_bytes)?;
        Ok(table)
    }

    fn decode_entries(&mut self, cursor: &mut Cursor, count: usize) -> Result<()> {
        let room = count.min(cursor.0.len() / ENTRY_BYTES);
        let (mut names, mut ends) = (Vec::new(), Vec::with_capacity(room));
        self.entries.reserve(room);
        self.dimensions.reserve(room);
        let mut dtype = DType::U8;
        for _ in 0..count {
            names.extend_from_slice(counted(cursor)?);
            ends.push(names.len());
            // Most tensors have the dtype of the one before.
            let spelling = counted(cursor)?;
            if spelling != dtype.name().as_bytes() {
                dtype = String::from_utf8_lossy(spelling).parse().map_err(malformed)?;
            }
            let first = self.dimensions.len();
            for _ in 0..cursor.u32()? {
                self.dimensions.push(cursor.u64()?);
            }
            let shape = first..self.dimensions.len();
            let length = dtype.byte_len(&self.dimensions[first..]).map_err(malformed)?;
            let (segment, offset) = (cursor.u32()?, cursor.u64()?);
            self.entries.push(Entry { dtype, shape, segment, offset, length });
        }
        self.names =
            Names::from_bytes(names, ends).ok_or_else(|| malformed("a name is not UTF-8"))?;
        Ok(())
    }

    /// Payloads must be aligned, in order, apart, and inside their segments.
    fn check_places(&self, table_bytes: usize, first_segment_bytes: usize) -> Result<()> {
        let total = self.segments.iter().fold(0, |total, &size| size.saturating_add(total));
        if self.segments.first() != Some(&first_segment_bytes) || total > 2 * MOST_BYTES {
            return Err(malformed("its size is not the one that it states"));
        }
        let mut free_from = (0, table_bytes);
        for (index, entry) in self.entries.iter().enumerate() {
            let end = entry.offset.saturating_add(entry.length);
            let is_inside = self.segments.get(entry.segment).is_some_and(|&size| end <= size);
            let is_aligned = entry.offset.is_multiple_of(ALIGNMENT);
            if !is_inside || !is_aligned || (entry.segment, entry.offset) < free_from {
                let name = self.names.at(index);
                return Err(malformed(format_args!("tensor {name:?} is out of place")));
            }
            free_from = (entry.segment, end);
        }
        Ok(())
    }
}

fn too_large() -> crate::Error {
    ErrorKind::InvalidInput.because(
        "the object is too large: the limits are about 2 TiB of tensors and 4 GiB of names. \
         Put it in parts",
    )
}

fn counted<'a>(cursor: &mut Cursor<'a>) -> Result<&'a [u8]> {
    let length = cursor.u32()?;
    cursor.bytes(length)
}

fn text<'a>(cursor: &mut Cursor<'a>) -> Result<&'a str> {
    str::from_utf8(counted(cursor)?).map_err(malformed)
}

struct Writer(Vec<u8>);

impl Writer {
    fn u32(&mut self, number: usize) {
        self.0.extend((number as u32).to_le_bytes());
    }

    fn u64(&mut self, number: usize) {
        self.0.extend((number as u64).to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.u32(text.len());
        self.0.extend_from_slice(text.as_bytes());
    }
}
