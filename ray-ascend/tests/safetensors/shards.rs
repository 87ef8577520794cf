use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use ray_ascend::safetensors::{self, Checkpoint};
use ray_ascend::{DType, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_loads, assert_refused, write_bytes, write_raw};

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";
const NAMED: [(&str, &[u8]); 3] = [("a", &[1, 2]), ("b", &[3]), ("c", &[4, 5, 6])];

fn write_index(folder: &Path, weight_map: Value) {
    let index = json!({"metadata": {"total_size": 6}, "weight_map": weight_map});
    fs::write(folder.join(INDEX), format!("{index:#}")).unwrap();
}

/// Two shards that also hold a tensor which the index leaves out, and a stale copy of `b`.
fn model() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_bytes(&folder.path().join(FIRST), &[("unnamed", &[9]), NAMED[2], ("b", &[9]), NAMED[0]]);
    write_bytes(&folder.path().join(SECOND), &[NAMED[1]]);
    write_index(folder.path(), json!({"a": FIRST, "b": SECOND, "c": FIRST}));
    folder
}

#[test]
fn a_folder_and_its_index_give_exactly_what_the_index_names() {
    let model = model();
    assert_loads(model.path(), &NAMED);
    assert_loads(&model.path().join(INDEX), &NAMED);
    assert_loads(&model.path().join(SECOND), &NAMED[1..2]);
}

#[test]
fn a_snapshot_of_links_in_a_hugging_face_cache_loads() {
    let blobs = model();
    let snapshot = blobs.path().join("snapshots/main");
    fs::create_dir_all(&snapshot).unwrap();
    for (hash, name) in ["0a", "1b", "2c"].into_iter().zip([INDEX, FIRST, SECOND]) {
        fs::rename(blobs.path().join(name), blobs.path().join(hash)).unwrap();
        symlink(format!("../../{hash}"), snapshot.join(name)).unwrap();
    }
    assert_loads(&snapshot, &NAMED);
    assert_loads(&snapshot.join(INDEX), &NAMED);
    assert_refused(blobs.path(), &["snapshots/REVISION"]);
    fs::remove_file(blobs.path().join("2c")).unwrap();
    assert_refused(&snapshot, &[SECOND, "missing"]);
}

#[test]
fn an_index_saved_on_windows_loads() {
    let model = model();
    let text = fs::read_to_string(model.path().join(INDEX)).unwrap().replace('\n', "\r\n");
    let text = format!("\u{feff}{text}");
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        fs::write(model.path().join(INDEX), bytes).unwrap();
        assert_loads(model.path(), &NAMED);
    }
}

#[test]
fn a_folder_without_an_index_loads_only_if_one_file_is_plainly_the_model() {
    let model = model();
    let at = |name: &str| model.path().join(name);
    fs::remove_file(at(INDEX)).unwrap();
    fs::remove_file(at(FIRST)).unwrap();
    assert_refused(model.path(), &[INDEX, SECOND]);
    fs::rename(at(SECOND), at("adapter_model.safetensors")).unwrap();
    fs::write(at("._adapter_model.safetensors"), "from macOS").unwrap();
    assert_loads(model.path(), &NAMED[1..2]);
    write_bytes(&at("other.safetensors"), &NAMED[..1]);
    assert_refused(model.path(), &["several", "other.safetensors"]);
    write_bytes(&at("model.safetensors"), &NAMED);
    assert_loads(model.path(), &NAMED);
    fs::rename(at("model.safetensors"), at("misnamed.json")).unwrap();
    assert_loads(&at("misnamed.json"), &NAMED);
}

#[test]
fn a_fault_in_a_shard_names_it() {
    let model = model();
    let second = model.path().join(SECOND);
    let whole = fs::read(&second).unwrap();
    fs::write(&second, &whole[..whole.len() - 1]).unwrap();
    assert_refused(model.path(), &[SECOND, "truncated"]);
    fs::write(&second, "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_refused(model.path(), &[SECOND, "Git LFS"]);
    write_bytes(&second, &[("other", &[3])]);
    assert_refused(model.path(), &[SECOND, "tensor \"b\" is not there"]);
    fs::remove_file(&second).unwrap();
    assert_refused(model.path(), &[SECOND, "missing"]);
    fs::create_dir(&second).unwrap();
    assert_refused(model.path(), &[SECOND, "not a regular file"]);
    fs::write(model.path().join(INDEX), r#"{"model_type": "llama"}"#).unwrap();
    assert_refused(model.path(), &["not a safetensors index", "weight_map"]);
}

#[test]
fn tensors_that_overlap_or_leave_a_gap_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let entry =
        |start: u8, end: u8| json!({"dtype": "U8", "shape": [2], "data_offsets": [start, end]});
    for (second, expected) in
        [(entry(1, 3), "overlaps"), (entry(3, 5), "gap"), (entry(2, 1), "shape")]
    {
        write_raw(&folder.path().join("file"), json!({"a": entry(0, 2), "b": second}), &[0; 4]);
        assert_refused(&folder.path().join("file"), &["\"b\"", expected]);
    }
}

#[test]
fn an_index_reaches_nothing_outside_its_folder() {
    let outer = model();
    let inner = outer.path().join("inner");
    fs::create_dir_all(inner.join("sub")).unwrap();
    let absolute = outer.path().join(SECOND).display().to_string();
    for shard in [absolute, format!("../{SECOND}"), format!("sub/../../{SECOND}"), String::new()] {
        write_index(&inner, json!({"b": shard}));
        assert_refused(&inner, &["not a path inside its folder"]);
    }
    write_bytes(&inner.join("sub/file"), &NAMED);
    write_index(&inner, json!({"b": "./sub/file"}));
    assert_loads(&inner, &NAMED[1..2]);
}

#[test]
fn a_checkpoint_reads_tensors_and_parts_of_them_on_demand() {
    let model = model();
    let checkpoint = Checkpoint::open(model.path()).unwrap();
    assert_eq!(checkpoint.tensors().last(), Some(("c", DType::U8, &[3][..])));
    let mut part = [0; 2];
    checkpoint.read_bytes("c", 1, &mut part).unwrap();
    assert_eq!(part, [5, 6]);
    assert!(checkpoint.read_bytes("c", 2, &mut part).unwrap_err().to_string().contains("3 bytes"));
    assert!(checkpoint.read("unnamed").unwrap_err().to_string().contains("no tensor"));

    // SAFETY: nothing writes to the files.
    let mapped = unsafe { checkpoint.map() }.unwrap();
    let mapped = mapped.iter().map(|(name, tensor)| (name.as_str(), tensor.as_bytes().unwrap()));
    assert_eq!(Vec::from_iter(mapped), NAMED);
}

#[test]
fn shards_pool_their_metadata_and_a_replaced_one_is_never_mixed_in() {
    let folder = tempfile::tempdir().unwrap();
    let names = Vec::from_iter((0..300).map(|number| format!("{number:03}")));
    for name in &names {
        let metadata = json!({"first": name, name: "own"});
        let entry = json!({"dtype": "U8", "shape": [3], "data_offsets": [0, 3]});
        let header = json!({"__metadata__": metadata, name: entry});
        write_raw(&folder.path().join(name), header, name.as_bytes());
    }
    write_index(folder.path(), Value::from_iter(names.iter().map(|name| (name, name.as_str()))));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!((checkpoint.metadata().len(), &*checkpoint.metadata()["first"]), (301, "000"));

    let other = Tensor::zeros(DType::U8, &[200]).unwrap();
    for name in ["000", "299"] {
        safetensors::save(folder.path().join(name), [(name, &other)], &BTreeMap::new()).unwrap();
    }
    assert_eq!(checkpoint.read("000").unwrap().as_bytes().unwrap(), b"000");
    assert_eq!(checkpoint.read("298").unwrap().as_bytes().unwrap(), b"298");
    assert!(checkpoint.read("299").unwrap_err().to_string().contains("has changed"));
}

#[test]
fn a_file_that_is_written_into_is_not_read_as_a_mixture() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    crate::write_bytes(&path, &[("a", &[1]), ("b", &[1])]);
    let long_ago = std::time::SystemTime::UNIX_EPOCH;
    fs::File::options().write(true).open(&path).unwrap().set_modified(long_ago).unwrap();
    let checkpoint = ray_ascend::safetensors::Checkpoint::open(&path).unwrap();
    assert_eq!(checkpoint.read("a").unwrap().as_bytes().unwrap(), [1]);
    crate::write_bytes(&path, &[("a", &[2]), ("b", &[2])]);
    for error in [checkpoint.read("b").unwrap_err(), checkpoint.check_unchanged().unwrap_err()] {
        assert!(error.to_string().contains("it has changed"), "{error}");
    }
}
