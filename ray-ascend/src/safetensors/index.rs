//! The index that tells which of a model's shards holds each tensor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path};

use serde::Deserialize;

use super::json::{self, MOST_BYTES, Strings, over_limit};
use super::{Cause, quoted};

/// Linux opens no longer path.
const LONGEST_PATH: usize = 4096;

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
pub(super) fn stays_inside(shard: &str) -> bool {
    let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    (1..LONGEST_PATH).contains(&shard.len()) && Path::new(shard).components().all(descends)
}
