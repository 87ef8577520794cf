//! The stored format, against a golden file that must never change.
//!
//! The file has two ranks' records after two versions with deltas, and the tensors of each object
//! that those name: an index as its text, and any other in hexadecimal.

use std::collections::BTreeMap;

use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::Piece;
use serde_json::{Value, json};
use yr_transport::ErrorKind::Malformed;
use yr_transport::{Client, Owner, PutOptions};

use crate::support::*;

fn golden() -> Value {
    serde_json::from_str(include_str!("../golden/weights-v1.json")).unwrap()
}

fn checkpoint() -> Vec<(String, Vec<usize>)> {
    vec![("matrix".into(), vec![5, 80]), ("scalar".into(), vec![]), ("权重".into(), vec![1])]
}

fn values(version: u64) -> Values {
    Values::new(1).after(version, 3)
}

fn reader(client: &Client, name: &str) -> Reader {
    let mut layout = whole(&checkpoint()[1..]);
    layout.insert("right", [5, 50], [Piece::of("matrix", [5, 80]).narrow(1, 30..80)]).unwrap();
    Reader::new(client, name, layout, DType::BF16)
}

/// Calls `visit` with each value under one of these keys, at any depth.
fn each(json: &mut Value, keys: &[&str], visit: &mut impl FnMut(&mut Value)) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| each(item, keys, visit)),
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, value)| match keys.contains(&&**key) {
                true => visit(value),
                false => each(value, keys, visit),
            })
        }
        _ => (),
    }
}

/// What is stored under `name`, with the random ids numbered in the order in which they appear.
fn dump(client: &Client, name: &str) -> Value {
    let mut records = json!([0, 1].map(|rank| record(client, name, rank)));
    let mut objects = Vec::new();
    each(&mut records, &["object"], &mut |object| {
        let text = |(name, tensor): (&str, &Tensor)| {
            let bytes = tensor.to_bytes().unwrap();
            let text = if name == "index" {
                String::from_utf8(bytes).unwrap()
            } else {
                hexadecimal(&bytes)
            };
            (name.to_owned(), text)
        };
        objects.push(
            client.get(&handle(object)).unwrap().iter().map(text).collect::<BTreeMap<_, _>>(),
        );
        object["id"] = format!("{:032x}", objects.len() - 1).into();
    });
    let mut seen = Vec::new();
    each(&mut records, &["publisher", "id", "base"], &mut |id| {
        if id.as_str().is_some_and(|id| id.contains('-')) {
            seen.push(id.clone());
            let number = seen.iter().position(|other| other == id).unwrap();
            *id = format!("00000000-0000-4000-8000-{number:012x}").into();
        }
    });
    json!({"records": records, "objects": objects})
}

/// Stores what [`dump`] gave.
fn restore(client: &Client, name: &str, mut dump: Value) -> Vec<Owner> {
    let (objects, mut owners) = (dump["objects"].take(), Vec::new());
    each(&mut dump, &["object"], &mut |object| {
        let tensors = objects[owners.len()].as_object().unwrap().iter().map(|(name, text)| {
            let text = text.as_str().unwrap();
            let bytes =
                (0..text.len() / 2).map(|at| u8::from_str_radix(&text[2 * at..][..2], 16).unwrap());
            (
                name.clone(),
                Tensor::from_owner(if name == "index" {
                    text.into()
                } else {
                    Vec::from_iter(bytes)
                }),
            )
        });
        let owner = client
            .put_with(&tensors.collect::<Model>(), &PutOptions::new().inline_limit(0))
            .unwrap();
        *object = serde_json::to_value(owner.handle()).unwrap();
        owners.push(owner);
    });
    for (rank, record) in dump["records"].as_array().unwrap().iter().enumerate() {
        client.set_value(&record_key(name, rank), record.to_string().into()).unwrap();
    }
    owners
}

#[test]
fn what_is_written_is_format_1() {
    let client = client();
    let mut trainers = Trainer::all::<2>(&client, "written", &checkpoint())
        .map(|one| one.with(|options| options.deltas(true)));
    (1..=2).for_each(|version| publish(&mut trainers, version, values(version)));
    let written = dump(&client, "written");
    assert!(written == golden(), "{written:#}");
}

#[test]
fn format_1_is_read_in_full_and_as_changes() {
    let client = client();
    let (_owners, mut reader) = (restore(&client, "golden", golden()), reader(&client, "golden"));
    assert_eq!(reader.pull_with(at_once().version(1)).unwrap(), 1);
    assert!(reader.holds(values(1)));
    assert!(reader.expect(2, values(2)) < reader.byte_len() / 4);
}

#[test]
fn a_later_format_or_damage_is_refused_before_a_byte_is_written() {
    let client = client();
    for (pointer, value, words) in [
        ("/records/1/format", json!(2), "format 2, but this version reads 1. Upgrade"),
        ("/records/0/parts/1/world_size", json!(1u64 << 60), "impossible number of ranks"),
        ("/records/0/begun", json!("soon"), "damaged"),
        ("/records/1/parts/1/part/index_hash", json!("0"), "another hash"),
        ("/objects/5/0", json!("00"), "outside its buffer"),
    ] {
        let mut dump = golden();
        *dump.pointer_mut(pointer).unwrap() = value;
        let (_owners, mut reader) = (restore(&client, "harmed", dump), reader(&client, "harmed"));
        assert_fails(reader.pull(), Malformed, words);
        assert_eq!(reader.puller.stats().writes, 0);
    }
}
