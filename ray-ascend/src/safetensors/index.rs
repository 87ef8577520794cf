//! A model's folder, and the index that tells which of its shards holds each tensor.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::json::{self, MOST_BYTES, Strings, over_limit};
use super::{Cause, excerpt, quoted};

/// Linux opens no longer path.
const LONGEST_PATH: usize = 4096;

/// The index or the single file that stands for the model in `folder`.
///
/// An index wins, because a folder can also hold a merged or an older copy of the weights.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf, Cause> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        // macOS puts a hidden `._name` beside each file that it copies to another file system.
        names.extend(entry?.file_name().into_string().ok().filter(|name| !name.starts_with('.')));
    }
    names.sort();
    for ending in [".safetensors.index.json", ".safetensors"] {
        let usual = format!("model{ending}");
        let found =
            Vec::from_iter(names.iter().map(String::as_str).filter(|n| n.ends_with(ending)));
        let problem = match found[..] {
            [] => continue,
            _ if found.contains(&usual.as_str()) => return Ok(folder.join(usual)),
            _ if found.iter().all(|name| is_one_of_several(name)) => {
                "it has shards but no model.safetensors.index.json. Download that too"
            }
            [only] => return Ok(folder.join(only)),
            _ => "it holds several checkpoints. Give the one that you mean",
        };
        return Err(format!("{problem} (found {})", excerpt(found.join(", "))).into());
    }
    Err("it has no model.safetensors.index.json and no .safetensors file. Give the folder that \
         does, which in a Hugging Face cache is snapshots/REVISION; a PyTorch .bin must be converted"
        .into())
}

/// Whether a name is like `model-00001-of-00004.safetensors`.
fn is_one_of_several(name: &str) -> bool {
    let total = name.strip_suffix(".safetensors").and_then(|stem| stem.rsplit_once("-of-"));
    total.is_some_and(|(_, total)| total.parse().is_ok_and(|total: u32| total > 1))
}

#[derive(Deserialize)]
struct Index {
    weight_map: Strings,
}

/// Each shard's path below the index's folder, with the names of the tensors to take from it.
pub(super) fn read(file: File) -> Result<BTreeMap<String, Vec<String>>, Cause> {
    if file.metadata()?.len() > MOST_BYTES {
        return Err(over_limit(100, "MB for an index").into());
    }
    let mut bytes = Vec::new();
    (&file).read_to_end(&mut bytes)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let Index { weight_map } = serde_json::from_str(&text).map_err(|error| {
        json::explain(&error, |why| {
            format!(
                "it is not a safetensors index ({why}). Give the model's folder or its \
                 model.safetensors.index.json, and download that again if it is damaged"
            )
        })
    })?;

    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (tensor, shard) in weight_map.0 {
        shards.entry(shard).or_default().push(tensor);
    }
    if let Some(shard) = shards.keys().find(|shard| !stays_inside(shard)) {
        return Err(format!(
            "it names the shard {}, which is not a path inside its folder. Put the shard or a \
             link to it there, and name that",
            quoted(shard)
        )
        .into());
    }
    Ok(shards)
}

/// This judges the text alone. Links may lead anywhere, as those of a Hugging Face cache do.
fn stays_inside(shard: &str) -> bool {
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    (1..LONGEST_PATH).contains(&shard.len()) && Path::new(shard).components().all(descends)
}
