//! Finds the checkpoint that a model's folder stands for.
//!
//! transformers' `save_pretrained` deletes an earlier save's shards, but leaves its index or its
//! single file. Files' times are lost in a copy, so if both saves may be whole, the user must choose.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::checkpoint::open_regular;
use super::{Cause, excerpt, header, index, quoted};

const FILE_ENDING: &str = ".safetensors";
const INDEX_ENDING: &str = ".safetensors.index.json";
/// The only name that transformers looks for, so others beside it are adapters or exports.
const USUAL_STEM: &str = "model";

/// Each shard that an index names, with its tensors.
type Shards = BTreeMap<String, Vec<String>>;

/// The index or the single file that stands for the model in `folder`.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf, Cause> {
    if let Some(name) = named_by_config(folder)? {
        return Ok(folder.join(name));
    }
    let listing = Listing::of(folder)?;
    Ok(folder.join(listing.choose(listing.stem()?)?))
}

fn named_by_config(folder: &Path) -> Result<Option<String>, Cause> {
    #[derive(Deserialize)]
    struct Config {
        transformers_weights: String,
    }
    let Ok(file) = open_regular(&folder.join("config.json")) else { return Ok(None) };
    match serde_json::from_reader(BufReader::new(file)) {
        Ok(Config { transformers_weights: name }) if index::stays_inside(&name) => Ok(Some(name)),
        Ok(Config { transformers_weights: name }) => Err(format!(
            "its config.json names the weights {}, which is not a path inside it. Give the \
             weights' own path",
            quoted(&name)
        )
        .into()),
        Err(_) => Ok(None),
    }
}

/// A folder's safetensors files and indexes.
struct Listing<'a> {
    folder: &'a Path,
    names: BTreeSet<String>,
}

impl<'a> Listing<'a> {
    fn of(folder: &'a Path) -> Result<Self, Cause> {
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(folder)? {
            names.extend(entry?.file_name().into_string());
        }
        // macOS puts a hidden `._name` beside each file that it copies to another file system.
        names.retain(|name| !name.starts_with('.') && stem_of(name).is_some());
        Ok(Self { folder, names })
    }

    /// What the names of the checkpoint's files start with.
    fn stem(&self) -> Result<&str, Cause> {
        if self.names.iter().any(|name| stem_of(name) == Some(USUAL_STEM)) {
            return Ok(USUAL_STEM);
        }
        let (indexes, files): (Vec<_>, Vec<_>) =
            self.names.iter().map(String::as_str).partition(|name| name.ends_with(INDEX_ENDING));
        let shards =
            BTreeSet::from_iter(indexes.iter().flat_map(|name| self.shards(name).into_keys()));
        let others = files.into_iter().filter(|name| !shards.contains(*name));
        let found = Vec::from_iter(indexes.into_iter().chain(others));
        match Vec::from_iter(BTreeSet::from_iter(found.iter().filter_map(|name| stem_of(name))))[..]
        {
            [only] => Ok(only),
            [] => Err("it has no model.safetensors.index.json and no .safetensors file. Give the \
                       folder that does, which in a Hugging Face cache is snapshots/REVISION; a \
                       PyTorch .bin must be converted"
                .into()),
            _ => Err(format!(
                "it holds several checkpoints. Give the one that you mean (found {})",
                excerpt(found.join(", "))
            )
            .into()),
        }
    }

    /// Chooses between the single file and the index that have this stem.
    fn choose(&self, stem: &str) -> Result<String, Cause> {
        let (single, index) = (format!("{stem}{FILE_ENDING}"), format!("{stem}{INDEX_ENDING}"));
        let has_index = self.names.contains(&index);
        let numbered = Vec::from_iter(
            self.names.iter().filter(|name| as_shard(name).is_some_and(|(of, _)| of == stem)),
        );
        if !self.names.contains(&single) {
            return match numbered[..] {
                _ if has_index => Ok(index),
                [only] if as_shard(only) == Some((stem, 1)) => Ok(only.clone()),
                _ => Err(format!(
                    "it has shards but no {index}. Download that too (found {})",
                    excerpt(Vec::from_iter(numbered.into_iter().cloned()).join(", "))
                )
                .into()),
            };
        }

        let mut shards = self.shards(&index);
        let is_a_shard = shards.remove(&single).is_some();
        if is_a_shard && !shards.is_empty() && !self.has_any_tensor(&single, &shards) {
            return Ok(index);
        }
        let is_there = |shard: &&String| self.folder.join(shard).symlink_metadata().is_ok();
        let Some(shard) = shards.keys().find(is_there).or(numbered.first().copied()) else {
            return Ok(single);
        };
        let other = if has_index { index } else { "shards with no index".into() };
        Err(format!(
            "it holds two checkpoints, and either may be the newer: {single}, and {other} (such as \
             the shard {}). Give the path of the one that you mean, or delete the other",
            quoted(shard)
        )
        .into())
    }

    /// Empty for a missing or damaged index, which is reported if it is chosen and opened.
    fn shards(&self, index: &str) -> Shards {
        let file = open_regular(&self.folder.join(index)).ok();
        file.and_then(|file| index::read(file).ok()).unwrap_or_default()
    }

    /// Whether a file has a tensor that belongs in these shards, and so was saved apart from them.
    fn has_any_tensor(&self, name: &str, shards: &Shards) -> bool {
        let file = open_regular(&self.folder.join(name)).ok();
        file.and_then(|file| header::read(&file).ok()).is_some_and(|header| {
            shards.values().flatten().any(|tensor| header.tensors.contains_key(tensor))
        })
    }
}

/// `model` for its index, its single file and each of its numbered shards.
fn stem_of(name: &str) -> Option<&str> {
    let whole = || name.strip_suffix(INDEX_ENDING).or(name.strip_suffix(FILE_ENDING));
    as_shard(name).map(|(stem, _)| stem).or_else(whole)
}

/// The stem and the number of shards, of a name like `model-00001-of-00004.safetensors`.
fn as_shard(name: &str) -> Option<(&str, u32)> {
    let (start, total) = name.strip_suffix(FILE_ENDING)?.rsplit_once("-of-")?;
    let stem = start.trim_end_matches(|letter: char| letter.is_ascii_digit());
    Some((stem.trim_end_matches(['-', '_']), total.parse().ok()?))
}
