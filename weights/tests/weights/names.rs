//! DDP's `module.`, beside a child that is called so too.

use ascend_tensor::DType;
use ray_ascend_weights::{Layout, Published, Publisher, PullOptions};

use crate::support::*;

fn checkpoint() -> Vec<(String, Vec<usize>)> {
    ["module.w", "w"].map(|name| (name.to_owned(), vec![1024, 512])).into()
}

fn in_ddp(model: Model) -> Model {
    model.into_iter().map(|(name, tensor)| (format!("module.{name}"), tensor)).collect()
}

fn model(version: u64) -> Model {
    Values::new(version).local(&whole(&checkpoint()), DType::BF16)
}

#[test]
fn a_rank_that_holds_only_the_child_keeps_its_name() {
    let mut ranks = Vec::from_iter(model(1).into_iter().map(|one| Model::from([one])));
    each_at_once(&mut ranks, |rank, share| {
        let mut publisher = Publisher::new("child apart", Layout::new());
        publisher.publish(&client(), 1, &*share, &patient_rank(rank, 2)).unwrap();
    });
    for held in [&checkpoint()[..], &checkpoint()[..1], &checkpoint()[1..]] {
        Reader::new(&client(), "child apart", whole(held), DType::BF16).expect(1, Values::new(1));
    }
}

#[test]
fn each_listed_tensor_can_be_read_alone() {
    for (name, given) in [("child", model(1)), ("child in ddp", in_ddp(model(1)))] {
        let mut publisher = Publisher::new(name, Layout::new());
        publisher.publish(&client(), 1, &given, &patient_rank(0, 1)).unwrap();
        let found = Published::find(&client(), name, &PullOptions::new()).unwrap();
        let mut tensors = found.zeros().unwrap();
        tensors.iter_mut().for_each(|one| found.read(&client(), [one]).unwrap());
        assert!(tensors.keys().eq(model(1).keys()) && bytes(&tensors) == bytes(&model(1)));
    }
}

#[test]
fn trainers_in_ddp_cut_their_shares_for_a_plain_worker_on_another_host() {
    let (far, name) = (store_beside(&STORE, 64), "ddp far");
    let mut publisher = Publisher::new(name, Layout::new());
    let half = Layout::fsdp2(checkpoint(), 1, 2).unwrap();
    let mut reader = Reader::new(&connect(far.address()), name, half, DType::BF16);
    for version in 1..=3 {
        let given = in_ddp(model(version));
        publisher.publish(&client(), version, &given, &patient_rank(0, 1)).unwrap();
        reader.expect(version, Values::new(version));
    }
    assert_eq!(reader.puller.stats().plans, 2);
}
