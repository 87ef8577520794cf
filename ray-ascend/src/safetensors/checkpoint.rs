//! A checkpoint whose headers have been read, and whose tensors are read on demand.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use memmap2::MmapOptions;
use safetensors::tensor::TensorInfo;

use super::header::{self, Header};
use super::json::{MOST_BYTES, MOST_ENTRIES, over_limit};
use super::{Cause, Contents, Error, dtypes, folder, index, quoted};
use crate::{DType, Tensor};

/// A process may often have only 1,024 open files, so further shards are opened for each read.
const MOST_OPEN_FILES: usize = 256;

/// The tensors of a safetensors file, an index or a model's folder, still on disk.
///
/// Opening it checks the index and every header. Any number of threads can then read from it.
pub struct Checkpoint {
    path: PathBuf,
    shards: Vec<Shard>,
    tensors: BTreeMap<String, Location>,
    metadata: BTreeMap<String, String>,
    metadata_bytes: usize,
}

/// What a tensor is, and where its bytes are.
struct Location {
    dtype: DType,
    shape: Vec<usize>,
    byte_len: usize,
    shard: usize,
    position: u64,
}

impl Checkpoint {
    /// Reads the headers. With an index, the checkpoint has exactly the tensors that it names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            path = folder::find_in(&path).map_err(|cause| Error::reading(&path, cause))?;
        }
        Self::open_file(&path).map_err(|cause| Error::reading(&path, cause))
    }

    /// Each tensor's name, dtype and shape, in the order of the names.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.dtype, &tensor.shape[..]))
    }

    /// The `__metadata__` of all the files. Where shards disagree, the first by name counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Reads one tensor into writable CPU memory.
    pub fn read(&self, name: &str) -> Result<Tensor, Error> {
        let Location { dtype, shape, .. } = self.locate(name)?;
        let failed = |error: ascend_tensor::Error| Error::reading(&self.path, error);
        let mut tensor = Tensor::zeros(*dtype, shape).map_err(failed)?;
        self.read_bytes(name, 0, tensor.as_bytes_mut().map_err(failed)?)?;
        Ok(tensor)
    }

    /// Fills `target` with a tensor's bytes from `byte_offset` on, such as some of its rows.
    pub fn read_bytes(
        &self,
        name: &str,
        byte_offset: usize,
        target: &mut [u8],
    ) -> Result<(), Error> {
        let &Location { byte_len, shard, position, .. } = self.locate(name)?;
        let end = byte_offset.saturating_add(target.len());
        if end > byte_len {
            let name = quoted(name);
            let problem = format!("tensor {name} has {byte_len} bytes, so none up to {end}");
            return Err(Error::reading(&self.path, problem));
        }
        self.shards[shard].with(|file| file.read_exact_at(target, position + byte_offset as u64))
    }

    /// Every tensor as a read-only view of its file, which need not be aligned for its dtype.
    ///
    /// The system reads pages as they are used and drops them when memory is short, so this suits
    /// one copy of a whole model to somewhere else.
    ///
    /// # Safety
    /// Nothing may write to the files or shorten them while one of the tensors lives. Replacing or
    /// deleting a file, as [`save`](super::save) does, is harmless.
    pub unsafe fn map(&self) -> Result<BTreeMap<String, Tensor>, Error> {
        // SAFETY: the caller promises that the files stay as they are.
        let map = |file: &File| unsafe { MmapOptions::new().map_copy_read_only(file) };
        let files = self.shards.iter().map(|shard| shard.with(map).map(Tensor::from_owner));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let views = self.tensors.iter().map(|(name, tensor)| {
            let view =
                files[tensor.shard].view(tensor.position as usize, tensor.dtype, &tensor.shape);
            Ok((name.clone(), view.map_err(|error| Error::reading(&self.path, error))?))
        });
        views.collect()
    }

    /// Fails if a file has been written into since it was opened. Reads check that by themselves,
    /// so call it after you have copied what [`map`](Self::map) gave.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        self.shards.iter().try_for_each(|shard| shard.with(|_| Ok(())))
    }

    pub(super) fn read_all(self) -> Result<Contents, Error> {
        // A disk is quickest when each file is read from its start to its end.
        let mut in_file_order = Vec::from_iter(&self.tensors);
        in_file_order.sort_by_key(|(_, tensor)| (tensor.shard, tensor.position));
        let mut tensors = BTreeMap::new();
        for (name, _) in in_file_order {
            tensors.insert(name.clone(), self.read(name)?);
        }
        Ok(Contents { tensors, metadata: self.metadata })
    }

    fn locate(&self, name: &str) -> Result<&Location, Error> {
        let missing = || format!("it has no tensor {}", quoted(name));
        self.tensors.get(name).ok_or_else(|| Error::reading(&self.path, missing()))
    }

    fn open_file(path: &Path) -> Result<Self, Cause> {
        let mut checkpoint = Self {
            path: path.into(),
            shards: Vec::new(),
            tensors: BTreeMap::new(),
            metadata: BTreeMap::new(),
            metadata_bytes: 0,
        };
        let file = open_regular(path).map_err(|error| format!("{error}. Check the path"))?;
        let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
        if !is_json || header::length(&file).is_some() {
            checkpoint.add_shard(path.into(), file, None)?;
            return Ok(checkpoint);
        }
        for (shard, names) in index::read(file)? {
            // The index's own link is not followed: a cache keeps the shards' names beside it.
            let shard_path = path.with_file_name(&shard);
            let added = match open_regular(&shard_path) {
                Ok(file) => checkpoint.add_shard(shard_path, file, Some(names)),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Err("it is missing. Download or copy it into the index's folder".into())
                }
                Err(error) => Err(error.into()),
            };
            added.map_err(|cause| format!("shard {}: {cause}", quoted(&shard)))?;
        }
        Ok(checkpoint)
    }

    /// Takes the tensors of these `names` from a file, or all of them.
    fn add_shard(
        &mut self,
        path: PathBuf,
        file: File,
        names: Option<Vec<String>>,
    ) -> Result<(), Cause> {
        let version = version_of(&file)?;
        let Header { mut tensors, metadata, data_start } = header::read(&file)?;
        for name in names.unwrap_or_else(|| tensors.keys().cloned().collect()) {
            let refuse = |problem: &str| format!("tensor {} {problem}", quoted(&name));
            let TensorInfo { dtype, shape, data_offsets: (start, _) } =
                tensors.remove(&name).ok_or_else(|| {
                    refuse("is not there, though the index says so. Take both from one revision")
                })?;
            let (dtype, shape) = dtypes::from_file(dtype, shape).map_err(|why| refuse(&why))?;
            let byte_len = dtype.byte_len(&shape).map_err(|_| refuse("has too large a shape"))?;
            let (shard, position) = (self.shards.len(), data_start + start as u64);
            self.tensors.insert(name, Location { dtype, shape, byte_len, shard, position });
        }
        for (key, value) in metadata {
            let bytes = key.len() + value.len();
            self.metadata.entry(key).or_insert_with(|| {
                self.metadata_bytes += bytes;
                value
            });
        }
        if self.metadata.len() > MOST_ENTRIES || self.metadata_bytes as u64 > MOST_BYTES {
            return Err(over_limit(MOST_ENTRIES, "keys or 100 MB of metadata in all").into());
        }
        let file = (self.shards.len() < MOST_OPEN_FILES).then_some(file);
        self.shards.push(Shard { path, version, file });
        Ok(())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Checkpoint({:?}, {} tensors)", self.path, self.tensors.len())
    }
}

/// One safetensors file of a checkpoint.
struct Shard {
    path: PathBuf,
    version: Version,
    /// `None` beyond [`MOST_OPEN_FILES`].
    file: Option<File>,
}

impl Shard {
    /// Runs `read` on the file whose header we know, never on one that has taken its name since. It
    /// fails if the file has been written into, since its bytes may then be of two saves.
    fn with<T>(&self, read: impl FnOnce(&File) -> io::Result<T>) -> Result<T, Error> {
        let checked = |file: &File| {
            let outcome = read(file);
            match version_of(file)? == self.version {
                true => outcome,
                false => Err(io::Error::other("it has changed. Open the checkpoint again")),
            }
        };
        let result = match &self.file {
            Some(file) => checked(file),
            None => open_regular(&self.path).and_then(|file| checked(&file)),
        };
        result.map_err(|error| Error::reading(&self.path, error))
    }
}

/// A file's inode, size and time of last write.
type Version = (u64, u64, i64, i64);

fn version_of(file: &File) -> io::Result<Version> {
    file.metadata().map(|stat| (stat.ino(), stat.len(), stat.mtime(), stat.mtime_nsec()))
}

pub(super) fn open_regular(path: &Path) -> io::Result<File> {
    // Asked before opening, since opening a pipe would wait.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path)
}
