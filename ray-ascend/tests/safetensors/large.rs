use std::fs::{self, File};

use ray_ascend::safetensors::Checkpoint;
use serde_json::json;

use crate::{assert_refused, write_raw};

#[test]
fn a_model_larger_than_any_memory_opens_and_gives_its_last_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let (path, size) = (folder.path().join("model.safetensors"), 1usize << 40);
    write_raw(
        &path,
        json!({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}),
        &[],
    );
    let file = File::options().write(true).open(&path).unwrap();
    file.set_len(file.metadata().unwrap().len() + size as u64).unwrap();
    let mut last = [1; 4];
    Checkpoint::open(folder.path()).unwrap().read_bytes("a", size - 4, &mut last).unwrap();
    assert_eq!(last, [0; 4]);
}

#[test]
fn a_header_past_a_limit_is_refused_in_a_few_lines() {
    let folder = tempfile::tempdir().unwrap();
    let (path, long) = (folder.path().join("file"), "长".repeat(100_000));
    let keys = String::from_iter((0..=1_000_000).map(|key| format!(r#""{key}":"","#)));
    let shape = "1,".repeat(1_000_000);
    for (header, expected) in [
        (format!(r#"{{"a":{{"shape":[{shape}1]}}}}"#), "limit of 64 dimensions"),
        (format!(r#"{{"__metadata__":{{{keys}"":""}}}}"#), "limit of 1000000 names"),
        (json!({"a": {"dtype": long, "shape": [], "data_offsets": [0, 0]}}).to_string(), "dtype"),
        (json!({&long: {"dtype": "U8", "shape": [], "data_offsets": [1, 2]}}).to_string(), "gap"),
        (json!({"a": {"shape": long}}).to_string(), "not a safetensors file"),
        (format!(r#"{{"a":{{"other":{}"#, "[".repeat(1_000_000)), "not a safetensors file"),
    ] {
        write_raw(&path, header, &[]);
        assert_refused(&path, &[expected]);
    }
}

#[test]
fn an_index_past_a_limit_is_refused_in_a_few_lines() {
    let folder = tempfile::tempdir().unwrap();
    let (path, long) = (folder.path().join("index.json"), "x".repeat(100_000));
    for (index, expected) in [
        (json!({"weight_map": {"a": long}}), "inside its folder"),
        (json!({"weight_map": {"a": long[..4000]}}), "too long"),
        (json!({"weight_map": long}), "not a safetensors index"),
    ] {
        fs::write(&path, index.to_string()).unwrap();
        assert_refused(&path, &[expected]);
    }
    File::options().write(true).open(&path).unwrap().set_len(100_000_001).unwrap();
    assert_refused(&path, &["limit of 100 MB"]);
}
