//! The header of one safetensors file.
//!
//! A file is the header's length as 8 little-endian bytes, the header as JSON, and then the tensors'
//! bytes with no gaps. The `safetensors` crate wants a whole file in memory and sets no limit on
//! what a header holds, so we take only its types and its encoding of a header.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::{self, IntoDeserializer, MapAccess, Visitor};

use super::json::{self, MOST_BYTES, MOST_DIMENSIONS, MOST_ENTRIES, Shape, Strings, over_limit};
use super::{Cause, dtypes, excerpt, quoted};
use crate::Tensor;

const LENGTH_BYTES: u64 = 8;
const METADATA: &str = "__metadata__";

/// A header that agrees with itself and with its file's size.
pub(super) struct Header {
    pub(super) tensors: BTreeMap<String, TensorInfo>,
    pub(super) metadata: BTreeMap<String, String>,
    /// The position in the file from which the tensors' offsets count.
    pub(super) data_start: u64,
}

/// The length of the header, if the file starts as a safetensors file does. No text starts so.
pub(super) fn length(file: &File) -> Option<u64> {
    let mut bytes = [0; LENGTH_BYTES as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;
    Some(u64::from_le_bytes(bytes)).filter(|&length| length <= MOST_BYTES)
}

pub(super) fn read(file: &File) -> Result<Header, Cause> {
    let size = file.metadata()?.len();
    let truncated = |needed: u64| {
        format!(
            "it is truncated: it has {size} bytes and needs {needed}. Download or copy it again"
        )
    };
    let length = length(file).ok_or_else(|| {
        not_safetensors("it does not start with the length of a header of up to 100 MB")
    })?;
    let data_start = LENGTH_BYTES + length;
    if size < data_start {
        return Err(truncated(data_start).into());
    }
    let mut text = vec![0; length as usize];
    file.read_exact_at(&mut text, LENGTH_BYTES)?;
    let Written { tensors, metadata } =
        serde_json::from_slice(&text).map_err(|error| json::explain(&error, not_safetensors))?;

    let resolve = |(name, entry): (String, Entry)| entry.resolve(&name).map(|info| (name, info));
    let tensors = tensors.into_iter().map(resolve).collect::<Result<_, _>>()?;
    let needed = data_start.saturating_add(data_length(&tensors)? as u64);
    if size < needed {
        return Err(truncated(needed).into());
    } else if size > needed {
        return Err(not_safetensors(&format!("{} bytes follow its tensors", size - needed)).into());
    }
    Ok(Header { tensors, metadata, data_start })
}

fn not_safetensors(why: &str) -> String {
    format!(
        "it is not a safetensors file ({why}). Give a model's folder, index or .safetensors file; \
         a PyTorch .bin must be converted, and a Git LFS pointer pulled"
    )
}

/// Checks that the tensors follow one another, each with as many bytes as its shape needs.
fn data_length(tensors: &BTreeMap<String, TensorInfo>) -> Result<usize, String> {
    let mut in_file_order = Vec::from_iter(tensors);
    in_file_order.sort_by_key(|(_, info)| info.data_offsets);
    in_file_order.into_iter().try_fold(0, |position, (name, info)| {
        let (start, end) = info.data_offsets;
        let bits = info.shape.iter().try_fold(info.dtype.bitsize(), |bits, &n| bits.checked_mul(n));
        let bytes = bits.filter(|bits| bits.is_multiple_of(8)).map(|bits| bits / 8);
        let problem = if start != position {
            "leaves a gap or overlaps another"
        } else if bytes.and_then(|bytes| start.checked_add(bytes)) != Some(end) {
            "has offsets that don't fit its shape"
        } else {
            return Ok(end);
        };
        Err(not_safetensors(&format!("tensor {} {problem}", quoted(name))))
    })
}

/// A header as it is written, before any check but those of our limits.
#[derive(Default)]
struct Written {
    tensors: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Entry {
    /// Text, so that a dtype from a newer format is not taken for a broken file.
    dtype: String,
    shape: Shape,
    data_offsets: (usize, usize),
}

impl Entry {
    fn resolve(self, name: &str) -> Result<TensorInfo, String> {
        let dtype = Dtype::deserialize(self.dtype.as_str().into_deserializer());
        let dtype = dtype.map_err(|_: de::value::Error| {
            let (name, dtype) = (quoted(name), quoted(&self.dtype));
            format!("tensor {name} has the unknown dtype {dtype}. Store its bytes as U8")
        })?;
        Ok(TensorInfo { dtype, shape: self.shape.0, data_offsets: self.data_offsets })
    }
}

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Written {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            if name == METADATA {
                self.metadata = entries.next_value::<Option<Strings>>()?.unwrap_or_default().0;
            } else {
                self.tensors.insert(name, entries.next_value()?);
            }
            if self.tensors.len() > MOST_ENTRIES {
                return Err(de::Error::custom(over_limit(MOST_ENTRIES, "tensors")));
            }
        }
        Ok(self)
    }
}

/// The bytes that start a file of these tensors, and the tensors' own in the order that follows.
///
/// It refuses what [`read`] would, so that every file that we save can be loaded.
pub(super) fn encode<'a>(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<(Vec<u8>, Vec<&'a [u8]>), Cause> {
    let mut entries = BTreeMap::new();
    for (name, tensor) in tensors {
        let name = name.as_ref();
        let (dtype, shape) = dtypes::to_file(tensor.dtype(), tensor.shape())
            .map_err(|problem| format!("tensor {} {problem}", quoted(name)))?;
        if shape.len() > MOST_DIMENSIONS {
            let limit = over_limit(MOST_DIMENSIONS, "dimensions");
            return Err(format!("{limit} in tensor {}. Reshape it", quoted(name)).into());
        }
        let entry = (dtype, shape, tensor.as_bytes()?);
        if name == METADATA || entries.insert(name.to_owned(), entry).is_some() {
            return Err(format!("the name {} is taken. Rename that tensor", quoted(name)).into());
        }
    }
    let most_entries = entries.len().max(metadata.len());

    // With the widest dtypes first, each tensor is aligned in the file.
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(_, (dtype, ..))| Reverse(*dtype));
    let mut end = 0;
    let (infos, data) = (entries.into_iter())
        .map(|(name, (dtype, shape, bytes))| {
            end += bytes.len();
            ((name, TensorInfo { dtype, shape, data_offsets: (end - bytes.len(), end) }), bytes)
        })
        .unzip();
    let metadata = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    let mut text = serde_json::to_vec(&Metadata::new(metadata, infos).map_err(excerpt)?)?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES as usize), b' ');

    let length = text.len() as u64;
    if length > MOST_BYTES || most_entries > MOST_ENTRIES {
        let limit = over_limit(MOST_ENTRIES, "names or 100 MB in a header");
        return Err(format!("{limit}. Save it as several files").into());
    }
    Ok(([&length.to_le_bytes()[..], &text].concat(), data))
}
