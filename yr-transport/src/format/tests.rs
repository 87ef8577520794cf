use std::fs;

use ascend_tensor::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;

use super::packed::{Metadata, Table};
use super::{pickle, upstream};
use crate::fuzzing::{check_packed, check_upstream};
use crate::handle::Place;
use crate::names::Names;
use crate::read::read_inline;
use crate::testing::seeded;
use crate::{ErrorKind, Handle};

fn golden(file: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/golden/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn json_lines(file: &str) -> Vec<Value> {
    let text = String::from_utf8(golden(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn hex(text: &Value) -> Vec<u8> {
    let pairs = text.as_str().unwrap().as_bytes().chunks(2);
    pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

/// The dtype, shape and bytes that a line of a golden file states.
fn stated(line: &Value) -> (DType, Vec<usize>, Vec<u8>) {
    let dtype = line["dtype"].as_str().unwrap().parse().unwrap();
    (dtype, serde_json::from_value(line["shape"].clone()).unwrap(), hex(&line["data_hex"]))
}

fn contents(tensor: &Tensor) -> (DType, Vec<usize>, Vec<u8>) {
    (tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes().unwrap())
}

fn plan(layouts: &[(DType, Vec<usize>)]) -> Table {
    let names = Names::unique(layouts.iter().map(|_| None)).unwrap();
    let layouts = layouts.iter().map(|(dtype, shape)| (*dtype, &shape[..]));
    Table::plan(names, layouts, Metadata::new()).unwrap().joined()
}

#[test]
fn the_golden_object_is_read_and_its_table_is_written_alike() {
    let (bytes, lines) = (golden("packed-v1.bin"), json_lines("packed-v1.jsonl"));
    let tensors = read_inline(&bytes[..].into(), None).unwrap();
    assert_eq!(tensors.len(), lines.len());
    for ((name, tensor), line) in tensors.iter().zip(&lines) {
        assert_eq!((name, contents(tensor)), (line["name"].as_str().unwrap(), stated(line)));
    }
    assert_eq!(tensors.metadata()["format"], "pt");

    let layouts = tensors.iter().map(|(_, tensor)| (tensor.dtype(), tensor.shape()));
    let table = Table::plan(tensors.names.clone(), layouts, tensors.metadata().clone()).unwrap();
    assert!(bytes.starts_with(&table.joined().encode()));
}

#[test]
fn the_golden_table_of_several_segments_is_read() {
    let table = Table::decode(&golden("packed-v1-table.bin")).unwrap();
    assert_eq!(table.segments[1..], [5 << 30, 128]);
    let places = table.entries.iter().map(|entry| (entry.segment, entry.offset, entry.length));
    assert!(places.eq([(1, 0, 5 << 30), (2, 0, 4), (2, 64, 6)]));
}

#[test]
fn the_golden_handles_are_read_and_written_alike() {
    for line in json_lines("handles-v1.jsonl") {
        let (json, msgpack) = (line["json"].as_str().unwrap(), hex(&line["msgpack_hex"]));
        let handle: Handle = serde_json::from_str(json).unwrap();
        assert_eq!(rmp_serde::from_slice::<Handle>(&msgpack).unwrap(), handle);
        assert_eq!(serde_json::to_string(&handle).unwrap(), json);
        assert_eq!(rmp_serde::to_vec(&handle).unwrap(), msgpack);
        assert_eq!(serde_json::json!(handle.keys()[..]), line["keys"]);
        if let Place::Inline(bytes) = handle.0 {
            assert_eq!(bytes[..], golden("packed-v1.bin"));
        }
    }
}

#[test]
fn upstreams_values_are_read_and_its_pickles_written_alike() {
    let lines = json_lines("upstream-values.jsonl");
    assert_eq!(lines.len(), 23);
    for line in lines {
        let value = hex(&line["value_hex"]);
        assert!(check_upstream(&value));
        let tensor = upstream::decode(&Tensor::from_owner(value.clone()), &mut Vec::new()).unwrap();
        assert_eq!(contents(&tensor), stated(&line));

        let mut ours = Vec::new();
        pickle::encode(tensor.dtype().name(), tensor.shape(), &mut ours);
        assert_eq!(ours, value[20..value.len() - tensor.byte_len()]);
    }
}

#[test]
fn a_pickle_that_would_run_code_or_has_a_negative_size_is_refused() {
    let framed =
        |body: &[u8]| [b"\x80\x05\x95", &(body.len() as u64).to_le_bytes()[..], body].concat();
    let calls_print = b"\x8c\x08builtins\x94\x8c\x05print\x94\x93\x94)R\x94.";
    let negative = b"\x8c\x04int8\x94J\xff\xff\xff\xff\x85\x94\x86\x94.";
    for body in [&calls_print[..], negative] {
        let error = pickle::decode(&framed(body), &mut Vec::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Malformed);
    }
}

#[test]
fn a_later_version_asks_for_an_upgrade() {
    let mut bytes = golden("packed-v1.bin");
    bytes[8] = 2;
    assert!(Table::decode(&bytes).unwrap_err().to_string().contains("Upgrade"));
    let handle = serde_json::from_str::<Handle>(r#"{"version": 2, "new": []}"#);
    assert!(handle.unwrap_err().to_string().contains("Upgrade"));
}

#[test]
fn what_is_no_handle_is_refused() {
    let id = r#""version": 1, "id": "000102030405060708090a0b0c0d0e0f""#;
    let counts = ["0", "65537", "-1"].map(|count| format!(r#"{{{id}, "segments": {count}}}"#));
    let others = ["{}", "7", r#"{"version": 1, "inline": "?"}"#, r#"{"keys": {"a": 1}}"#];
    for json in counts.iter().map(String::as_str).chain(others) {
        assert!(serde_json::from_str::<Handle>(json).is_err(), "{json}");
    }
}

#[test]
fn repeated_names_and_keys_are_refused() {
    for keys in [r#"["k", "k"]"#, r#"{"a": "k", "b": "k"}"#, r#"{"k": "a", "k": "b"}"#] {
        let handle = serde_json::from_str::<Handle>(&format!(r#"{{"keys": {keys}}}"#));
        assert!(handle.unwrap_err().to_string().contains(r#""k" twice"#), "{keys}");
    }
    let mut table = plan(&[(DType::U8, vec![1]), (DType::U8, vec![1])]);
    table.names = Names::default();
    (0..2).for_each(|_| table.names.push("k"));
    let mut bytes = table.encode();
    bytes.resize(table.segments[0], 0);
    assert!(Table::decode(&bytes).unwrap_err().to_string().contains(r#"named "k""#));
}

#[test]
fn every_cut_of_a_value_is_refused() {
    let packed = golden("packed-v1.bin");
    assert!((0..packed.len()).all(|length| !check_packed(&packed[..length])));
    let value = hex(&json_lines("upstream-values.jsonl")[0]["value_hex"]);
    assert!((0..value.len()).all(|length| !check_upstream(&value[..length])));
}

/// Bytes to overwrite, mostly with the values that make sizes huge, zero or negative.
fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    vec((any::<Index>(), prop_oneof![select(&[0, 1, 0x7f, 0x80, 0xff][..]), any::<u8>()]), 1..6)
}

/// Also checks that `parse` allocates no more than a small multiple of its input.
fn parse_damaged(mut bytes: Vec<u8>, damage: &[(Index, u8)], parse: impl FnOnce(&[u8])) {
    damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    let allocated = allocation_counter::measure(|| parse(&bytes)).bytes_max;
    assert!(allocated <= 4096 + 32 * bytes.len() as u64, "{allocated} bytes for {}", bytes.len());
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_plan_is_read_back(
        layouts in vec((select(DType::ALL), vec(prop_oneof![0..4usize, 0..3000usize], 0..4)), 0..12),
    ) {
        let table = plan(&layouts);
        prop_assert!(table.segments.iter().all(|&size| size > 0 && size % 64 == 0));
        prop_assume!(table.segments[0] < 1 << 20);
        let mut first_segment = table.encode();
        first_segment.resize(table.segments[0], 0);
        prop_assert_eq!(Table::decode(&first_segment).unwrap(), table);
    }

    #[test]
    fn any_shape_survives_pickling(shape in vec((0..63u32, 0..2usize), 0..7)) {
        let shape: Vec<usize> = shape.iter().map(|(bits, less)| (1 << bits) - less).collect();
        let (mut bytes, mut again) = (Vec::new(), Vec::new());
        pickle::encode("int8", &shape, &mut bytes);
        prop_assert_eq!(pickle::decode(&bytes, &mut again).unwrap(), "int8");
        prop_assert_eq!(again, shape);
    }

    #[test]
    fn damaged_objects_do_no_harm(damage in damage()) {
        for file in ["packed-v1.bin", "packed-v1-table.bin"] {
            parse_damaged(golden(file), &damage, |bytes| _ = check_packed(bytes));
        }
    }

    #[test]
    fn damaged_upstream_values_do_no_harm(line in select(json_lines("upstream-values.jsonl")), damage in damage()) {
        parse_damaged(hex(&line["value_hex"]), &damage, |bytes| _ = check_upstream(bytes));
    }

    #[test]
    fn damaged_handles_do_no_harm(line in select(json_lines("handles-v1.jsonl")), damage in damage()) {
        let json = line["json"].as_str().unwrap().into();
        parse_damaged(json, &damage, |bytes| _ = serde_json::from_slice::<Handle>(bytes));
        parse_damaged(hex(&line["msgpack_hex"]), &damage, |bytes| _ = rmp_serde::from_slice::<Handle>(bytes));
    }
}
