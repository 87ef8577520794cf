//! What a part says of its chunks.
//!
//! The index lists the entries of one audience together, as a *section*. A part that was cut for
//! some wishes also has a *directory*, by which a worker with such a wish reads only its sections.

use std::ops::Range;

use ascend_tensor::{DType, Tensor};
use reshard::{LocalTensor, Piece};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::audience::Wish;
use super::cut::Audience;
use crate::names::Prefix;
use crate::{Result, json, malformed};

/// The names of the two in the main object. A chunk, and its changes, are named by its number.
pub(super) const INDEX: &str = "index";
pub(super) const DIRECTORY: &str = "directory";

/// A box of elements in row-major order. Each of its pieces is all of it, under another name.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) chunk: usize,
    pub(super) byte_offset: u32,
    pub(super) dtype: DType,
    pub(super) pieces: Vec<Piece>,
}

#[derive(Serialize, Deserialize)]
struct Directory {
    wishes: Vec<String>,
    sections: Vec<Section>,
}

#[derive(Serialize, Deserialize)]
struct Section {
    audience: Audience,
    /// Where its entries lie in the index, with commas between them.
    bytes: Range<usize>,
    hash: String,
}

/// The JSON of both.
#[derive(Debug, Default)]
pub(super) struct Stored {
    pub(super) index: String,
    pub(super) directory: Option<String>,
}

/// Parts with the same hashes have the same index and directory, which need not be read again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Hashes {
    pub(super) index_hash: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) directory_hash: Option<String>,
}

impl Stored {
    pub(super) fn hashes(&self) -> Hashes {
        Hashes { index_hash: hash(&self.index), directory_hash: self.directory.as_ref().map(hash) }
    }
}

/// Takes each audience's entries, none of them empty.
pub(super) fn store(entries: Vec<(Audience, Vec<Entry>)>, wishes: &[Wish]) -> Result<Stored> {
    let (mut index, mut sections) = (String::from("["), Vec::new());
    for (audience, entries) in entries {
        let list = json::encode(&entries)?;
        let text = &list[1..list.len() - 1];
        index += if sections.is_empty() { "" } else { "," };
        let bytes = index.len()..index.len() + text.len();
        sections.push(Section { audience, bytes, hash: hash(text) });
        index += text;
    }
    let directory = Directory { wishes: wishes.iter().map(name).collect(), sections };
    let directory = (!wishes.is_empty()).then(|| json::encode(&directory)).transpose()?;
    Ok(Stored { index: index + "]", directory })
}

/// The entries that a worker has read of one part.
pub(super) struct Found {
    pub(super) entries: Vec<Entry>,
    /// Whether the part was cut for its wish.
    pub(super) is_heard: bool,
    /// Whether they are all that the part has.
    pub(super) is_whole: bool,
}

/// Unless `needs_all`, it leaves out the sections that the part knows `wish` not to want.
/// `get` gives a tensor of the part's main object, of which it may fill only some ranges.
pub(super) fn read(
    hashes: &Hashes,
    wish: &Wish,
    needs_all: bool,
    get: impl Fn(&str, Option<&[Range<usize>]>) -> Result<Tensor>,
) -> Result<Found> {
    let mut own = None;
    if let Some(stated) = &hashes.directory_hash {
        let Directory { wishes, mut sections } =
            json::decode(checked(get(DIRECTORY, None)?.as_bytes()?, stated)?)?;
        let name = name(wish);
        if let Some(place) = wishes.iter().position(|one| *one == name) {
            sections.retain(|section| section.audience.contains(&place));
            own = Some(sections);
        }
    }
    let is_heard = own.is_some();
    let Some(sections) = own.filter(|_| !needs_all) else {
        return Ok(Found {
            entries: decode(hashes, &get(INDEX, None)?)?,
            is_heard,
            is_whole: true,
        });
    };
    let ranges = Vec::from_iter(sections.iter().map(|section| section.bytes.clone()));
    let (index, mut entries) = (get(INDEX, Some(&ranges))?, Vec::new());
    for Section { bytes, hash, .. } in sections {
        let text = checked(index.as_bytes()?.get(bytes).unwrap_or_default(), &hash)?;
        entries.append(&mut json::decode(&[b"[", text, b"]"].concat())?);
    }
    Ok(Found { entries, is_heard, is_whole: false })
}

/// All the entries of an index.
pub(super) fn decode(hashes: &Hashes, index: &Tensor) -> Result<Vec<Entry>> {
    let mut entries: Vec<Entry> = json::decode(checked(index.as_bytes()?, &hashes.index_hash)?)?;
    // Release 707c09e stored names as they came.
    let pieces = entries.iter_mut().flat_map(|entry| &mut entry.pieces);
    pieces.for_each(|piece| Prefix::default().strip_piece(piece));
    Ok(entries)
}

fn hash(json: impl AsRef<[u8]>) -> String {
    format!("{:016x}", XxHash3_64::oneshot(json.as_ref()))
}

fn name(wish: &Wish) -> String {
    format!("{:016x}", wish.id)
}

fn checked<'a>(json: &'a [u8], stated: &str) -> Result<&'a [u8]> {
    if hash(json) != stated {
        return Err(malformed("an index has another hash than its part states"));
    }
    Ok(json)
}

impl Entry {
    /// Where it lies in its chunk.
    pub(super) fn bytes(&self) -> Range<usize> {
        let extent = self.pieces.first().map_or(&[0][..], Piece::extent);
        let length = extent.iter().fold(self.dtype.size(), |bytes, &one| bytes.saturating_mul(one));
        let start = self.byte_offset as usize;
        start..start.saturating_add(length)
    }

    /// The entry as the planner sees it, which takes its pieces. It fails if they make no sense.
    pub(super) fn take_tensor(&mut self) -> Result<LocalTensor> {
        if !(self.byte_offset as usize).is_multiple_of(self.dtype.size()) {
            return Err(malformed("an entry of an index is not aligned"));
        }
        let extent = self.pieces.first().map(|piece| piece.extent().to_vec()).unwrap_or_default();
        LocalTensor::new("", extent, std::mem::take(&mut self.pieces)).map_err(malformed)
    }
}
