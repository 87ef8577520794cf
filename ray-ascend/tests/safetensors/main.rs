//! Checkpoints as people have them: their dtypes, shards and sizes, and the places they are saved to.

mod dtypes;
mod folders;
mod large;
mod saving;
mod shards;

use std::fs;
use std::path::Path;

use ray_ascend::safetensors;
use serde_json::{Map, Value, json};

/// Writes a file by the format's rules, without the code under test.
fn write_raw(path: &Path, header: impl ToString, data: &[u8]) {
    let header = header.to_string();
    fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())
        .unwrap();
}

/// Writes a file of U8 vectors.
fn write_bytes(path: &Path, tensors: &[(&str, &[u8])]) {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for &(name, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        let entry = json!({"dtype": "U8", "shape": [bytes.len()], "data_offsets": offsets});
        header.insert(name.to_owned(), entry);
        data.extend(bytes);
    }
    write_raw(path, Value::Object(header), &data);
}

#[track_caller]
fn assert_loads(path: &Path, expected: &[(&str, &[u8])]) {
    let tensors = safetensors::load(path).unwrap().tensors;
    let found = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.as_bytes().unwrap()));
    assert_eq!(Vec::from_iter(found), expected);
}

/// Opening fails with a short message that has these parts.
#[track_caller]
fn assert_refused(path: &Path, parts: &[&str]) -> String {
    let message = safetensors::check(path).unwrap_err().to_string();
    assert!(message.len() < 700, "a message of {} bytes", message.len());
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in {message}");
    message
}
