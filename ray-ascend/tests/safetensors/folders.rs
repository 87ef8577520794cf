//! Folders that hold what several saves have left.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::tempdir;

use crate::{assert_loads, assert_refused, write_bytes};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const WHOLE: [(&str, &[u8]); 2] = [("a", &[1]), ("b", &[2])];
const SHARDED: [(&str, &[u8]); 2] = [("a", &[3]), ("b", &[4])];

/// Writes `SHARDED` with its index, and gives the shards' names.
fn save_shards(folder: &Path, stem: &str) -> [String; 2] {
    let names = [1, 2].map(|number| format!("{stem}-0000{number}-of-00002.safetensors"));
    save_shards_as(folder, stem, [&names[0], &names[1]]);
    names
}

fn save_shards_as(folder: &Path, stem: &str, [first, second]: [&str; 2]) {
    write_bytes(&folder.join(first), &SHARDED[..1]);
    write_bytes(&folder.join(second), &SHARDED[1..]);
    let index = json!({"weight_map": {"a": first, "b": second}});
    fs::write(folder.join(format!("{stem}.safetensors.index.json")), index.to_string()).unwrap();
}

#[test]
fn a_single_file_loads_only_once_no_shard_is_left_beside_it() {
    for stem in ["model", "diffusion_pytorch_model"] {
        let folder = tempdir().unwrap();
        let folder = folder.path();
        let single = format!("{stem}.safetensors");
        let index = format!("{single}.index.json");
        let shards = save_shards(folder, stem);
        write_bytes(&folder.join(&single), &WHOLE);
        assert_loads(&folder.join(&single), &WHOLE);
        assert_loads(&folder.join(&index), &SHARDED);
        for shard in &shards {
            assert_refused(folder, &["two checkpoints", &format!("{single},"), &index, shard]);
            fs::remove_file(folder.join(shard)).unwrap();
        }
        assert_loads(folder, &WHOLE);
    }
}

#[test]
fn shards_of_any_name_or_with_no_index_yet_rival_a_single_file() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    write_bytes(&folder.join(SINGLE), &WHOLE);
    save_shards_as(folder, "model", ["layers-0", "layers-1"]);
    assert_refused(folder, &["two checkpoints", "layers-0"]);
    let [first, _] = save_shards(folder, "model");
    fs::remove_file(folder.join(INDEX)).unwrap();
    assert_refused(folder, &["two checkpoints", SINGLE, &first]);
}

#[test]
fn an_index_that_names_the_single_file_does_not_hide_a_later_save() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    save_shards_as(folder, "model", [SINGLE, "head.safetensors"]);
    assert_loads(folder, &SHARDED);
    write_bytes(&folder.join(SINGLE), &WHOLE);
    assert_refused(folder, &["two checkpoints", "head.safetensors"]);
    fs::write(folder.join(INDEX), json!({"weight_map": {"a": SINGLE}}).to_string()).unwrap();
    assert_loads(folder, &WHOLE);
}

#[test]
fn among_several_names_only_that_of_transformers_is_chosen() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    save_shards_as(folder, "export", ["one.safetensors", "two.safetensors"]);
    assert_loads(folder, &SHARDED);
    write_bytes(&folder.join("merged.safetensors"), &WHOLE);
    assert_refused(folder, &["several", "export.safetensors.index.json", "merged.safetensors"]);
    fs::remove_file(folder.join("merged.safetensors")).unwrap();
    save_shards(folder, "other");
    assert_refused(folder, &["several", "export.safetensors.index", "other.safetensors.index"]);
    write_bytes(&folder.join(SINGLE), &WHOLE);
    assert_loads(folder, &WHOLE);
}

#[test]
fn the_config_may_name_the_weights() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let configure = |config: serde_json::Value| {
        fs::write(folder.join("config.json"), config.to_string()).unwrap();
    };
    save_shards(folder, "model");
    write_bytes(&folder.join("tuned.safetensors"), &WHOLE);
    configure(json!({"model_type": "llama", "transformers_weights": null}));
    assert_loads(folder, &SHARDED);
    configure(json!({"model_type": "llama", "transformers_weights": "tuned.safetensors"}));
    assert_loads(folder, &WHOLE);
    configure(json!({"transformers_weights": "../tuned.safetensors"}));
    assert_refused(folder, &["config.json", "not a path inside"]);
}
