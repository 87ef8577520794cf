//! Reads and writes `.safetensors` files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use safetensors::{Dtype, View};

use crate::{DType, Tensor};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::Complex64),
    (Dtype::F8_E4M3, DType::F8E4M3Fn),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E8M0, DType::F8E8M0Fnu),
];

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: Cause,
}

/// What a file holds.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Contents {
    /// Writable CPU tensors, by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// The file's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

/// Checks a file's header against its size, and reads no tensor.
pub fn check(path: impl AsRef<Path>) -> Result<(), Error> {
    let path = path.as_ref();
    open(path).map(drop).map_err(|cause| Error { action: "read", path: path.into(), cause })
}

/// Reads a whole file.
pub fn load(path: impl AsRef<Path>) -> Result<Contents, Error> {
    let path = path.as_ref();
    read(path).map_err(|cause| Error { action: "read", path: path.into(), cause })
}

/// Writes CPU tensors to a file, which is replaced only once the new one is whole.
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let path = path.as_ref();
    write(path, tensors, metadata).map_err(|cause| Error {
        action: "write",
        path: path.into(),
        cause,
    })
}

/// The header, and the file at its first tensor.
fn open(path: &Path) -> Result<(Metadata, BufReader<File>), Cause> {
    let not_safetensors = |why: &dyn std::fmt::Display| {
        format!(
            "it is not a safetensors file ({why}). Give a model's .safetensors file; a PyTorch \
             .bin must be converted, and a Git LFS pointer pulled"
        )
    };
    let truncated = |size: u64, needed: u64| {
        format!(
            "it is truncated: it has {size} bytes and needs {needed}. Download or copy it again"
        )
    };

    // Asked before opening, since opening a pipe would wait.
    let stat = path.metadata().map_err(|error| format!("{error}. Check the path"))?;
    if !stat.is_file() {
        return Err("it is not a regular file. Give the .safetensors file itself".into());
    }
    let (mut file, size) = (BufReader::new(File::open(path)?), stat.len());
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| not_safetensors(&"it is shorter than a header"))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(not_safetensors(&"it does not start with a header's length").into());
    } else if size < 8 + length {
        return Err(truncated(size, 8 + length).into());
    }
    let header: Metadata =
        serde_json::from_reader(file.by_ref().take(length)).map_err(|why| not_safetensors(&why))?;

    let needed = (8 + length).saturating_add(header.data_len() as u64);
    if size < needed {
        return Err(truncated(size, needed).into());
    } else if size > needed {
        return Err(not_safetensors(&format!("{} bytes follow its tensors", size - needed)).into());
    }
    for (name, info) in header.tensors() {
        our_dtype(&name, info.dtype)?;
    }
    Ok((header, file))
}

fn read(path: &Path) -> Result<Contents, Cause> {
    let (header, mut file) = open(path)?;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    // A valid header leaves no gaps, so this is the order of the bytes.
    entries.sort_by_key(|(_, info)| info.data_offsets);

    let mut contents = Contents::default();
    contents.metadata.extend(header.metadata().clone().unwrap_or_default());
    for (name, info) in entries {
        let mut tensor = Tensor::zeros(our_dtype(&name, info.dtype)?, &info.shape)?;
        file.read_exact(tensor.as_bytes_mut()?)?;
        contents.tensors.insert(name, tensor);
    }
    Ok(contents)
}

fn our_dtype(name: &str, dtype: Dtype) -> Result<DType, String> {
    let pair = DTYPES.iter().find(|(theirs, _)| *theirs == dtype);
    let unknown = || format!("tensor {name:?} has the dtype {dtype}. Store its bytes as U8");
    pair.map(|(_, ours)| *ours).ok_or_else(unknown)
}

fn write<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<(), Cause> {
    let mut entries = BTreeMap::new();
    for (name, tensor) in tensors {
        let (name, ours) = (name.as_ref(), tensor.dtype());
        let (dtype, _) = *DTYPES.iter().find(|(_, dtype)| *dtype == ours).ok_or_else(|| {
            format!("safetensors has no {ours} for tensor {name:?}. View it as uint8")
        })?;
        let entry = Entry { dtype, shape: tensor.shape(), bytes: tensor.as_bytes()? };
        if name == "__metadata__" || entries.insert(name.to_owned(), entry).is_some() {
            return Err(format!("the name {name:?} is taken. Rename that tensor").into());
        }
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());

    // A device or a link is written through, not replaced.
    if path.symlink_metadata().is_ok_and(|stat| !stat.is_file()) {
        return Ok(std::fs::write(path, safetensors::serialize(entries, metadata)?)?);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let mut draft = tempfile::Builder::new();
    let draft = draft.permissions(Permissions::from_mode(0o666));
    let draft = draft.tempfile_in(folder.unwrap_or(Path::new(".")))?;
    safetensors::serialize_to_file(entries, metadata, draft.path())?;
    draft.persist(path)?;
    Ok(())
}

struct Entry<'a> {
    dtype: Dtype,
    shape: &'a [usize],
    bytes: &'a [u8],
}

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.bytes.into()
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}
