//! `ray-ascend bench sync`, as a user runs it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use ray_ascend::weights::ModelConfig;
use ray_ascend::{Tensor, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

const CONFIG: &str = r#"{"model_type": "qwen2", "hidden_size": 128, "intermediate_size": 1000,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1,
    "vocab_size": 5001, "tie_word_embeddings": true}"#;

/// What torch gives for this model at a tensor-parallel size of 2, by
/// `dev/xtask/python/sync_peers.py`.
const HASHES: [&str; 2] = [
    "753b096323e7b8868c66c396dd0510633fadbb15bc9e2ee4989ef02f5016bd58",
    "8a2c510859bf662546c24e56dbc6b41e850d862d7d741f132ba1e78ad51faf29",
];

/// A folder with the model in one file, or in two with an index.
fn model(is_sharded: bool) -> TempDir {
    let (folder, mut state) = (tempfile::tempdir().unwrap(), 1u32);
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 24) as f32 - 0.5
    };
    let (mut files, mut index) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for (name, shape) in ModelConfig::from_json(CONFIG).unwrap().checkpoint() {
        let file = if is_sharded && name.contains("mlp") {
            "mlp.safetensors"
        } else if is_sharded {
            "rest.safetensors"
        } else {
            "model.safetensors"
        };
        let values = (0..shape.iter().product()).map(|_: usize| next()).collect();
        index.insert(name.clone(), file);
        files.entry(file).or_default().push((name, Tensor::from_vec(values, &shape).unwrap()));
    }
    for (file, tensors) in &files {
        let tensors = tensors.iter().map(|(name, tensor)| (&**name, tensor));
        safetensors::save(folder.path().join(file), tensors, &BTreeMap::new()).unwrap();
    }
    if is_sharded {
        let index = json!({"weight_map": index}).to_string();
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    }
    fs::write(folder.path().join("config.json"), CONFIG).unwrap();
    folder
}

fn bench(model: &Path, words: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ray-ascend"));
    command.args(["bench", "sync", "--json"]).arg(model).args(words.split_whitespace());
    command.env_remove("RAY_ADDRESS").env_remove("RAY_ASCEND_SIM").output().unwrap()
}

/// Expects torch's bytes, and gives what the workers read as a share of what they hold.
fn share_read(model: &Path, words: &str) -> f64 {
    let output = bench(model, words);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        report["sha256"] == json!(HASHES) && report["correct"] == true && report["plans"] == 0,
        "{report}"
    );
    assert_eq!(report["simulated"], words.contains("npu"));
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!(
        ["median_s", "memcpy_s", "extra_bytes"].iter().all(|name| figure(name) > 0.0),
        "{report}"
    );
    figure("sent_bytes") / figure("held_bytes")
}

#[test]
fn a_folder_reaches_the_workers_as_torch_would_cut_it() {
    assert!((0.99..=1.02).contains(&share_read(model(false).path(), "--trainers 3")));
}

#[test]
fn an_index_of_shards_goes_between_npus_by_hccl() {
    let folder = model(true);
    let share =
        share_read(&folder.path().join("model.safetensors.index.json"), "--device npu --via hccl");
    assert!((0.99..=1.02).contains(&share));
}

#[test]
fn one_file_with_few_changes_is_sent_as_deltas() {
    let folder = model(false);
    let share = share_read(&folder.path().join("model.safetensors"), "--changed 0.01");
    assert!((0.014..=0.03).contains(&share), "{share}");
}

#[test]
fn what_cannot_work_is_refused_at_once() {
    let folder = model(false);
    let refused = |words, code, text: &str| {
        let output = bench(folder.path(), words);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && errors.contains(text), "{errors}");
        assert!(output.stdout.is_empty());
    };
    refused("--tp 3", 1, "4 attention heads of q_proj don't divide among 3 ranks");
    refused("--changed 1.5", 2, "from 0 to 1");
    refused("--changed 0.01 --via hccl", 2, "through the store");
    fs::remove_file(folder.path().join("config.json")).unwrap();
    refused("", 1, "config.json, which must lie beside the weights");
}
