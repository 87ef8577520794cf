//! Reads and writes checkpoints in the safetensors format.
//!
//! A checkpoint's path may name one `.safetensors` file, the `model.safetensors.index.json` of a
//! model that is cut into shards, or the folder that holds either. [`load`] reads all of it, and a
//! [`Checkpoint`] reads only the tensors that you ask for.
//!
//! ```
//! use ray_ascend::Tensor;
//! use ray_ascend::safetensors::{self, Checkpoint};
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! let bias = Tensor::from_slice(&[0.5f32, 1.5], &[2])?;
//! safetensors::save(folder.join("model.safetensors"), [("bias", &bias)], &Default::default())?;
//!
//! let checkpoint = Checkpoint::open(folder)?;
//! for (name, dtype, shape) in checkpoint.tensors() {
//!     println!("{name}: {dtype} {shape:?}");
//! }
//! assert_eq!(checkpoint.read("bias")?.to_vec::<f32>()?, [0.5, 1.5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
#![doc = include_str!("rules.md")]

mod checkpoint;
mod dtypes;
mod folder;
mod header;
mod index;
mod json;
mod output;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

pub use checkpoint::Checkpoint;

use crate::Tensor;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    cause: Cause,
}

impl Error {
    fn reading(path: &Path, cause: impl Into<Cause>) -> Self {
        Self { action: "read", path: path.into(), cause: cause.into() }
    }
}

/// What a checkpoint holds.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Contents {
    /// Writable CPU tensors, by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// The `__metadata__` of its files.
    pub metadata: BTreeMap<String, String>,
}

/// Checks a checkpoint's index and headers against its files' sizes, and reads no tensor.
pub fn check(path: impl AsRef<Path>) -> Result<(), Error> {
    Checkpoint::open(path).map(drop)
}

/// Reads a whole checkpoint into memory.
pub fn load(path: impl AsRef<Path>) -> Result<Contents, Error> {
    Checkpoint::open(path)?.read_all()
}

/// Writes CPU tensors to one file, which is replaced only once the new one is whole.
///
/// If `path` is a link to a file, the link is replaced and that file keeps its bytes. The new file
/// is open to nobody whom the old one kept out. A device or a pipe is written through.
///
/// Metadata that names no `format` gets `"pt"`, since transformers refuses the file otherwise.
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    metadata: &BTreeMap<String, String>,
) -> Result<(), Error> {
    let path = path.as_ref();
    let write = || -> Result<(), Cause> {
        let mut metadata = metadata.clone();
        if !metadata.is_empty() {
            metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
        }
        let (header, data) = header::encode(tensors, &metadata)?;
        Ok(output::write(path, |file| {
            file.write_all(&header)?;
            data.iter().try_for_each(|bytes| file.write_all(bytes))
        })?)
    };
    write().map_err(|cause| Error { action: "write", path: path.into(), cause })
}

/// The start of some text from a file, short enough for an error message.
fn excerpt(text: impl Display) -> String {
    let mut buffer = [0; 160];
    let mut room = &mut buffer[..];
    let ellipsis = if write!(room, "{text}").is_err() { "…" } else { "" };
    let unused = room.len();
    String::from_utf8_lossy(&buffer[..buffer.len() - unused]).into_owned() + ellipsis
}

/// A name from a file, in quotes and short enough for an error message.
fn quoted(name: &str) -> String {
    excerpt(format_args!("{name:?}"))
}
