//! How many bytes a worker on another host fetches, against those that it holds.

use std::sync::LazyLock;

use ascend_tensor::DType;
use ray_ascend_weights::{Layout, ModelConfig, Piece, PullOptions, withdraw};
use testkit::wait_until;
use yr_transport::{ErrorKind, Worker};

use crate::support::*;

static FAR: LazyLock<Worker> = LazyLock::new(|| store_beside(&STORE, 512));

/// With a client of its own, which counts its bytes.
fn far_reader(name: &str, layout: Layout) -> Reader {
    Reader::new(&connect(FAR.address()), name, layout, DType::BF16)
}

/// Pulls the newest version, and gives the bytes that it fetched for each that it holds.
#[track_caller]
fn fetched(reader: &mut Reader, version: u64, values: Values) -> f64 {
    let before = reader.client.stats().bytes_got;
    reader.expect(version, values);
    (reader.client.stats().bytes_got - before) as f64 / reader.byte_len() as f64
}

fn columns(checkpoint: &[(String, Vec<usize>)], rank: usize, ranks: usize) -> Layout {
    let mut layout = Layout::new();
    for (name, shape) in checkpoint {
        let width = shape[1] / ranks;
        let piece = Piece::of(name, shape).narrow(1, rank * width..(rank + 1) * width);
        layout.insert(name, [width, shape[0]], [piece.axes([1, 0])]).unwrap();
    }
    layout
}

#[test]
fn from_its_second_version_a_worker_fetches_what_it_holds_beside_other_layouts() {
    let config = r#"{"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 1024,
        "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2,
        "vocab_size": 1024, "tie_word_embeddings": true}"#;
    let model = ModelConfig::from_json(config).unwrap();
    let mut trainers = Trainer::all::<3>(&client(), "engines", &model.checkpoint());
    let mut readers = [(1, 4), (3, 4), (0, 2)]
        .map(|(rank, size)| far_reader("engines", model.vllm(rank, size).unwrap()));
    let mut near = Reader::new(&client(), "engines", model.vllm(5, 8).unwrap(), DType::BF16);
    for version in 1..=3 {
        let values = Values::new(version);
        publish(&mut trainers, version, values);
        let ratios = each_at_once(&mut readers, |_, reader| fetched(reader, version, values));
        let is_as_expected = |&ratio: &f64| if version == 1 { ratio > 1.1 } else { ratio < 1.05 };
        assert!(ratios.iter().all(is_as_expected), "version {version}: {ratios:?}");
        near.expect(version, values);
    }
    assert_eq!(readers[0].puller.stats().plans, 2);
    // `ray-ascend bench plan` counts on this.
    assert!(record(&client(), "engines", 0).unwrap()["parts"][1]["part"].to_string().len() < 320);
}

#[test]
fn a_first_pull_fetches_no_tensor_of_which_the_worker_holds_nothing() {
    let checkpoint = matrices(240, [32, 256]);
    let mut trainers = Trainer::all::<2>(&client(), "experts", &checkpoint);
    let own = Vec::from_iter(checkpoint.iter().step_by(3).cloned());
    let mut reader = far_reader("experts", whole(&own));
    let index_bytes = |rank| {
        let index = client().get_some(&newest_object(&client(), "experts", rank), ["index"]);
        index.unwrap().byte_len()
    };
    publish(&mut trainers, 1, Values::new(1));
    fetched(&mut reader, 1, Values::new(1));
    let expected = reader.byte_len() + index_bytes(0) + index_bytes(1);
    assert_eq!(reader.client.stats().bytes_got, expected as u64);

    // It then reads only its own third of each index, and is still known to be part of an engine.
    publish(&mut trainers, 2, Values::new(2));
    let extra = (fetched(&mut reader, 2, Values::new(2)) - 1.0) * reader.byte_len() as f64;
    assert!(extra < index_bytes(0) as f64, "{extra}");
    let checkpoint = (0..240).map(|number| (format!("experts.{number}.w"), vec![32, 256]));
    let checkpoint = Vec::from_iter(checkpoint);
    let mut trainers = Trainer::all::<1>(&client(), "stage", &checkpoint);
    let mut stage = far_reader("stage", whole(&checkpoint[..100]));
    for version in 1..=2 {
        publish(&mut trainers, version, Values::new(version));
        stage.expect(version, Values::new(version));
        assert_fails(stage.pull_with(PullOptions::new()), ErrorKind::InvalidInput, "one part");
    }
}

#[test]
fn a_worker_inside_ddp_that_reads_only_its_own_lists_knows_what_it_has_not_taken() {
    let checkpoint = matrices(2, [256, 512]);
    let mut trainers = Trainer::all::<1>(&client(), "wrapped", &checkpoint);
    let in_ddp = [(format!("module.{}", checkpoint[0].0), checkpoint[0].1.clone())];
    let mut reader = far_reader("wrapped", columns(&in_ddp, 0, 4));
    for version in 1..=2 {
        publish(&mut trainers, version, Values::new(version));
        assert_eq!(reader.pull().unwrap(), version);
        assert_eq!(reader.puller.not_taken_if_known().is_some(), version == 1);
        assert_eq!(reader.puller.not_taken(&reader.client).unwrap(), [&*checkpoint[1].0]);
    }
}

#[test]
fn changes_are_fetched_only_for_the_columns_that_a_worker_holds() {
    let checkpoint = matrices(2, [1024, 2048]);
    let [trainer] = Trainer::all(&client(), "columns", &checkpoint);
    let mut trainer = trainer.with(|options| options.deltas(true));
    let mut readers = [0, 2].map(|rank| far_reader("columns", columns(&checkpoint, rank, 4)));
    let mut ratios = Vec::new();
    for version in 1..=3 {
        let values = Values::new(1).after(version, 4);
        trainer.publish(version, values);
        ratios.push(each_at_once(&mut readers, |_, reader| fetched(reader, version, values))[1]);
    }
    assert!(ratios[0] > 3.0 && ratios[1] < 1.01 && ratios[2] < 0.07, "{ratios:?}");
}

#[test]
fn replicas_that_have_heard_different_workers_still_give_the_right_bytes() {
    let mut checkpoint = matrices(3, [256, 512]);
    checkpoint.push(("vector".to_owned(), vec![4096]));
    let replica = |trainer| Trainer { layout: whole(&checkpoint), ..trainer };
    let mut trainers = Trainer::all::<2>(&client(), "replicas", &checkpoint).map(replica);
    trainers.iter_mut().for_each(|one| one.publisher.set_layout(one.layout.clone()));
    // This reader is on the second's host, and so tells only the first.
    trainers[1].client = connect(FAR.address());
    let mut layout = columns(&checkpoint[..3], 1, 4);
    layout.insert("vector", [1000], [Piece::of("vector", [4096]).narrow(0, 7..1007)]).unwrap();
    let mut reader = far_reader("replicas", layout);
    for version in 1..=3 {
        publish(&mut trainers, version, Values::new(version));
        reader.expect(version, Values::new(version));
    }
}

#[test]
fn a_withdrawal_leaves_no_wish_behind() {
    let checkpoint = matrices(1, [512, 1024]);
    let [mut trainer] = Trainer::all(&client(), "unheard", &checkpoint);
    trainer.publish(1, Values::new(1));
    far_reader("unheard", columns(&checkpoint, 0, 4)).expect(1, Values::new(1));
    let mail = || {
        let slots = (0..1024).map(|slot| format!("0-wish{slot}")).chain(["0-bell".to_owned()]);
        let found = client().values().get(&Vec::from_iter(slots.map(|one| key("unheard", one))));
        found.unwrap().iter().flatten().count()
    };
    assert_eq!(mail(), 2);
    withdraw(&client(), "unheard").unwrap();
    wait_until("the mailbox is empty", || mail() == 0);
}
