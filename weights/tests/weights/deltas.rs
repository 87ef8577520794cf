use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::{Layout, Piece};

use crate::support::*;

const SHAPE: [usize; 2] = [1024, 512];

fn trainers(name: &str) -> [Trainer; 2] {
    Trainer::all(&client(), name, &matrices(4, SHAPE))
        .map(|one| one.with(|options| options.deltas(true)))
}

/// Half of the rows of three matrices, and half of the columns of the fourth, transposed.
fn reader(name: &str) -> Reader {
    let mut layout = Layout::fsdp2(matrices(3, SHAPE), 1, 2).unwrap();
    layout
        .insert("w3", [256, 1024], [Piece::of("w3", SHAPE).narrow(1, 256..512).axes([1, 0])])
        .unwrap();
    Reader::new(&client(), name, layout, DType::BF16)
}

fn step(number: u64) -> Values {
    Values::new(1).after(number, 1)
}

#[test]
fn a_worker_with_the_base_reads_only_changes_and_any_other_reads_all() {
    let mut trainers = trainers("sparse");
    let mut readers = [None, Some(npu())].map(|device| reader("sparse").on(device));
    let (mut late, full) = (reader("sparse"), readers[0].byte_len());
    for version in 0..4 {
        publish(&mut trainers, version, step(version));
        for reader in &mut readers {
            let read = reader.expect(version, step(version));
            assert!(if version == 0 { read == full } else { read < full * 3 / 100 }, "{read}");
        }
        if version % 2 == 1 {
            assert_eq!(late.expect(version, step(version)), full);
        }
    }
    publish(&mut trainers, 4, step(3));
    assert!(late.expect(4, step(3)) < 1000);
    publish(&mut trainers, 5, Values::new(1).after(1, 40));
    assert_eq!(late.expect(5, Values::new(1).after(1, 40)), full);
}

#[test]
fn a_tensor_that_was_written_behind_the_pullers_back_is_read_in_full() {
    let (mut trainers, mut reader) = (trainers("meddled"), reader("meddled"));
    publish(&mut trainers, 0, step(0));
    reader.expect(0, step(0));
    reader.model.get_mut("w1").unwrap().as_bytes_mut().unwrap()[777] ^= 1;
    publish(&mut trainers, 1, step(1));
    assert!(reader.expect(1, step(1)) > reader.model["w1"].byte_len());

    reader.model.get_mut("w1").unwrap().as_bytes_mut().unwrap().fill(0);
    reader.puller.forget();
    assert_eq!(reader.expect(1, step(1)), reader.byte_len());
    let elsewhere = Tensor::zeros(DType::BF16, &[512, 512]).unwrap();
    reader.model.insert("w0".into(), elsewhere);
    assert_eq!(reader.expect(1, step(1)), reader.byte_len());
}

#[test]
fn changes_that_are_damaged_or_gone_give_way_to_the_full_weights() {
    let (client, mut trainers, mut reader) = (client(), trainers("damaged"), reader("damaged"));
    publish(&mut trainers, 0, step(0));
    reader.expect(0, step(0));
    publish(&mut trainers, 1, step(1));

    let mut catalog = value(&client, "damaged", "catalog").unwrap();
    let parts = &mut catalog["newest"]["parts"];
    client.delete(&handle(&parts[0]["changes"][0]["object"])).unwrap();
    let object = &mut parts[1]["changes"][0]["object"];
    let mut changes = client.get(&handle(object)).unwrap().as_slice()[0].duplicate().unwrap();
    *changes.as_bytes_mut().unwrap().last_mut().unwrap() ^= 1;
    let damaged = client.put([&changes]).unwrap();
    *object = serde_json::to_value(damaged.handle()).unwrap();
    set_value(&client, "damaged", "catalog", &catalog);
    assert_eq!(reader.expect(1, step(1)), reader.byte_len());
}
