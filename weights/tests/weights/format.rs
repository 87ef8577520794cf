//! The stored formats, against golden files that must never change.
//!
//! Each has two ranks' records after two versions with deltas, the catalog from format 2 on, and the
//! tensors of each object that those name: an index as its text, and any other in hexadecimal.

use std::collections::BTreeMap;

use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::Piece;
use serde_json::{Value, json};
use twox_hash::XxHash3_64;
use yr_transport::ErrorKind::Malformed;
use yr_transport::{Client, Owner, PutOptions};

use crate::support::*;

fn golden(format: usize) -> Value {
    let files =
        [include_str!("../golden/weights-v1.json"), include_str!("../golden/weights-v2.json")];
    serde_json::from_str(files[format - 1]).unwrap()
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

fn leave_out(json: &mut Value, keys: &[&str]) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| leave_out(item, keys)),
        Value::Object(fields) => {
            fields.retain(|key, _| !keys.contains(&&**key));
            fields.values_mut().for_each(|value| leave_out(value, keys));
        }
        _ => (),
    }
}

/// What is stored under `name`, with the random ids numbered in the order in which they appear.
fn dump(client: &Client, name: &str) -> Value {
    let records = [0, 1].map(|rank| record(client, name, rank));
    let mut dump = json!({"records": records, "catalog": value(client, name, "catalog")});
    dump["catalog"]["run"] = "0000000000000000".into();
    let (mut objects, mut ids) = (Vec::new(), Vec::new());
    each(&mut dump, &["object"], &mut |object| {
        let text = |(name, tensor): (&str, &Tensor)| {
            let bytes = tensor.to_bytes().unwrap();
            let text = if name == "index" {
                String::from_utf8(bytes).unwrap()
            } else {
                hexadecimal(&bytes)
            };
            (name.to_owned(), text)
        };
        if !ids.contains(&object["id"]) {
            ids.push(object["id"].clone());
            objects.push(
                client.get(&handle(object)).unwrap().iter().map(text).collect::<BTreeMap<_, _>>(),
            );
        }
        // Its port differs from run to run.
        assert!(object.as_object_mut().unwrap().remove("worker").is_some());
        object["id"] =
            format!("{:032x}", ids.iter().position(|id| *id == object["id"]).unwrap()).into();
    });
    let mut seen = Vec::new();
    each(&mut dump, &["publisher", "id", "base", "call"], &mut |id| {
        if id.as_str().is_some_and(|id| id.contains('-')) {
            seen.push(id.clone());
            let number = seen.iter().position(|other| other == id).unwrap();
            *id = format!("00000000-0000-4000-8000-{number:012x}").into();
        }
    });
    dump["objects"] = json!(objects);
    dump
}

/// Stores what [`dump`] gave.
fn restore(client: &Client, name: &str, mut dump: Value) -> Vec<Owner> {
    let put = |tensors: &Value| {
        let tensors = tensors.as_object().unwrap().iter().map(|(name, text)| {
            let text = text.as_str().unwrap();
            let byte = |at: usize| u8::from_str_radix(&text[2 * at..][..2], 16).unwrap();
            let bytes = match &**name {
                "index" => text.into(),
                _ => Vec::from_iter((0..text.len() / 2).map(byte)),
            };
            (name.clone(), Tensor::from_owner(bytes))
        });
        client.put_with(&tensors.collect::<Model>(), &PutOptions::new().inline_limit(0)).unwrap()
    };
    let owners = Vec::from_iter(dump["objects"].take().as_array().unwrap().iter().map(put));
    each(&mut dump, &["object"], &mut |object| {
        let number = usize::from_str_radix(object["id"].as_str().unwrap(), 16).unwrap();
        *object = serde_json::to_value(owners[number].handle()).unwrap();
    });
    for (rank, record) in dump["records"].as_array().unwrap().iter().enumerate() {
        set_value(client, name, rank, record);
    }
    dump.get("catalog").inspect(|catalog| set_value(client, name, "catalog", catalog));
    owners
}

fn trainers(client: &Client, name: &str) -> [Trainer; 2] {
    Trainer::all(client, name, &checkpoint()).map(|one| one.with(|options| options.deltas(true)))
}

#[test]
fn what_is_written_is_format_2() {
    let (client, mut trainers) = (client(), trainers(&client(), "written"));
    (1..=2).for_each(|version| publish(&mut trainers, version, values(version)));
    let mut written = dump(&client, "written");
    // The golden file lacks the fields that are optional.
    assert!(written["catalog"]["newest"]["made"].is_u64());
    assert!(written["catalog"]["newest"]["parts"][0]["bytes"].is_u64());
    leave_out(&mut written, &["made", "bytes", "line"]);
    assert!(written == golden(2), "{written:#}");
}

#[test]
fn every_format_is_read_in_full_and_as_changes_and_can_be_published_over() {
    let client = client();
    for (name, format, attempt) in
        [("golden", 1, None), ("golden 1", 1, Some(0)), ("golden 2", 2, None)]
    {
        let (owners, mut reader) = (restore(&client, name, golden(format)), reader(&client, name));
        assert_eq!(reader.pull_with(at_once().version(1)).unwrap(), 1);
        assert!(reader.holds(values(1)));
        assert!(reader.expect(2, values(2)) < reader.byte_len() / 4);

        let mut trainers =
            trainers(&client, name).map(|one| attempt.into_iter().fold(one, Trainer::in_attempt));
        for version in 3..=4 {
            publish(&mut trainers, version, values(version));
            assert!(reader.expect(version, values(version)) < reader.byte_len() / 4);
        }
        assert!(owners.iter().all(|owner| !client.contains(owner.handle()).unwrap()));
    }
}

#[test]
fn format_1_is_read_with_the_wrappers_that_its_names_have_kept() {
    let (client, mut dump, mut hashes) = (client(), golden(1), BTreeMap::new());
    let hash = |text: &str| format!("{:016x}", XxHash3_64::oneshot(text.as_bytes()));
    each(&mut dump, &["index"], &mut |index| {
        let plain = index.as_str().unwrap();
        let wrapped = plain.replace(r#""name":""#, r#""name":"_orig_mod.module."#);
        assert_ne!(wrapped, plain);
        hashes.insert(hash(plain), hash(&wrapped));
        *index = wrapped.into();
    });
    each(&mut dump, &["index_hash"], &mut |old| *old = json!(hashes[old.as_str().unwrap()]));
    let _owners = restore(&client, "golden wrapped", dump);
    reader(&client, "golden wrapped").expect(2, values(2));
}

#[test]
fn a_later_format_or_damage_is_refused_before_a_byte_is_written() {
    let (client, later) = (client(), "format 3, but this version reads up to 2. Upgrade");
    for (format, pointer, value, words) in [
        (1, "/records/1/format", json!(3), later),
        (1, "/records/0/parts/1/world_size", json!(1u64 << 60), "impossible number of ranks"),
        (1, "/records/0/begun", json!("soon"), "damaged"),
        (1, "/records/1/parts/1/part/index_hash", json!("0"), "another hash"),
        (1, "/objects/5/0", json!("00"), "outside its buffer"),
        (2, "/catalog/format", json!(3), later),
        (2, "/catalog/newest/parts", json!(7), "damaged"),
    ] {
        let mut dump = golden(format);
        *dump.pointer_mut(pointer).unwrap() = value;
        let (_owners, mut reader) = (restore(&client, "harmed", dump), reader(&client, "harmed"));
        assert_fails(reader.pull(), Malformed, words);
        assert_eq!(reader.puller.stats().writes, 0);
    }
}
