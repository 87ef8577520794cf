//! Tensors inside arguments and results.

use std::collections::BTreeMap;

use anyhow::Result;
use ray_ascend::ray::ObjectRef;
use ray_ascend::{Group, Tensor, Tensors, Transport, Via, actor, actors, remote, store_client};
use serde::{Deserialize, Serialize};
use testkit::wait_until;

use crate::support::{Peer, contents, misuse, owned_objects, ray, value};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    step: u8,
    tokens: Vec<Tensor>,
    extras: BTreeMap<String, Option<Tensor>>,
}

/// Each tensor's bytes, and whether it is on an NPU.
pub(crate) type Seen = (u8, Vec<(Vec<u8>, bool)>);

fn pattern(step: u8, place: usize) -> Vec<u8> {
    (0..700_001 * place).map(|at| (at % 251) as u8 ^ step).collect()
}

/// Every other tensor is on the NPU, if asked.
pub(crate) fn batch(step: u8, mixed: bool) -> Result<Batch> {
    let make = |place| -> Result<_> {
        let tensor = Tensor::from_vec(pattern(step, place), &[place, 700_001])?;
        Ok(if mixed && place % 2 == 1 { ray_ascend::device()?.upload(&tensor)? } else { tensor })
    };
    let extras = [("mask".into(), Some(make(3)?)), ("none".into(), None)].into();
    Ok(Batch { step, tokens: (0..3).map(make).collect::<Result<_>>()?, extras })
}

pub(crate) fn expected(step: u8, mixed: bool) -> Seen {
    (step, (0..4).map(|place| (pattern(step, place), mixed && place % 2 == 1)).collect())
}

pub(crate) fn seen(batch: &Batch) -> Seen {
    let all = batch.tokens.iter().chain(batch.extras.values().flatten());
    (batch.step, all.map(|one| (one.to_bytes().unwrap(), !one.is_cpu())).collect())
}

/// Its type does not show whether it holds a tensor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Loose {
    Number(i64),
    Tensor(Tensor),
}

#[remote]
fn echo(values: Vec<Loose>) -> Vec<Loose> {
    values
}

#[derive(Default)]
pub(crate) struct Stage {
    replay: Vec<ObjectRef<Batch>>,
}

#[actor]
impl Stage {
    pub(crate) fn new() -> Self {
        Self::default()
    }

    fn make(&self, step: u8, mixed: bool) -> Result<Batch> {
        batch(step, mixed)
    }

    /// Comparing here keeps the bytes out of Ray's store.
    fn check(&self, batch: &Batch, step: u8, mixed: bool) -> bool {
        seen(batch) == expected(step, mixed)
    }

    fn swap(&self, pair: (Tensor, String)) -> (String, Tensor) {
        (pair.1, pair.0)
    }

    fn second(&self, batch: Batch) -> Option<Tensor> {
        batch.tokens.into_iter().nth(1).filter(|_| batch.step > 0)
    }

    fn count(&self, tensor: Option<Tensor>) -> usize {
        tensor.map_or(0, |tensor| tensor.len())
    }

    fn remember(&mut self, batches: Vec<ObjectRef<Batch>>) {
        self.replay = batches;
    }

    fn replay(&self, checker: StageHandle) -> Result<Vec<bool>> {
        let check = |(step, one): (u8, &ObjectRef<Batch>)| {
            Ok(seen(&one.get()?) == expected(step, false)
                && checker.check(one, step, false).get()?)
        };
        (0..).zip(&self.replay).map(check).collect()
    }
}

pub(crate) fn stages<const N: usize>(npus: f64) -> [StageHandle; N] {
    [(); N].map(|()| Stage::remote().resource("NPU", npus).max_restarts(1).spawn(ray()).unwrap())
}

#[remote]
fn puts() -> Result<u64> {
    Ok(store_client()?.stats().puts)
}

#[test]
fn a_struct_with_cpu_and_npu_tensors_is_one_object_by_either_transport() {
    let ([sender, reader], [without_npu]) = (stages(1.0), stages(0.0));
    let made = sender.make(1, true);
    assert!(value(reader.check(&made, 1, true)) && value(without_npu.check(&made, 1, false)));
    assert!(seen(&value(made)) == expected(1, false));
    assert_eq!(value(puts::remote().run_in(&sender)), 1);
    wait_until("it is freed", || value(owned_objects::remote().run_in(&sender)) == 0);

    // The group also has an actor of another type.
    let others = [Peer::remote().resource("NPU", 1).spawn(ray()).unwrap()];
    let _group = Group::create(ray(), "mixed", actors![sender, ..&others, reader]).unwrap();
    let direct = sender.via(Transport::Hccl);
    assert!(value(reader.check(direct.make(2, true), 2, true)));
    let counts = [1, 0].map(|step| value(reader.count(direct.second(direct.make(step, true)))));
    assert_eq!((counts, value(puts::remote().run_in(&sender))), ([700_001, 0], 1));
    [sender, reader]
        .iter()
        .for_each(|one| assert_eq!(value(misuse::remote().run_in(one)), [""; 0]));
}

#[test]
fn tensors_are_given_by_value_bare_in_a_tuple_and_by_a_put() {
    let [stage] = stages(0.0);
    let own = batch(3, false).unwrap();
    assert!(value(stage.check(&own, 3, false)));
    assert!(value(stage.check(ray().put(&own).unwrap(), 3, false)));

    let bare = value(stage.second(&own)).unwrap();
    assert!(bare.shape() == [1, 700_001] && bare.as_bytes().unwrap() == pattern(3, 1));
    let (name, back) = value(stage.swap((bare, "name".to_owned())));
    assert!(name == "name" && back.as_bytes().unwrap() == pattern(3, 1));

    let peer = Peer::remote().spawn(ray()).unwrap();
    let named: Tensors = value(peer.produce(4, false));
    assert!(value(peer.consume(&named, ())) == (contents(4), false));
    assert_eq!(named["bias"].as_bytes().unwrap(), named[0].as_bytes().unwrap());
    assert!((&named).into_iter().map(|(name, _)| name).eq(contents(4).iter().map(|one| &one.0)));
    assert!(
        named
            .into_iter()
            .map(|(_, one)| one.to_bytes().unwrap())
            .eq(contents(4).into_iter().map(|one| one.3))
    );
}

#[test]
fn a_list_of_refs_may_be_kept_and_passed_on_after_their_sender_has_freed_them() {
    let [sender, keeper, checker] = stages(0.0);
    value(keeper.remember((0..3).map(|step| sender.make(step, false))));
    wait_until("they are freed", || value(owned_objects::remote().run_in(&sender)) == 0);
    assert_eq!(value(keeper.replay(&checker)), [true; 3]);
    wait_until("its copies are freed", || value(owned_objects::remote().run_in(&keeper)) == 0);
}

#[test]
fn an_untagged_enum_keeps_its_numbers_and_tensors_apart() {
    let [stage] = stages(0.0);
    let tensor = Tensor::from_slice(&[5u8], &[1]).unwrap();
    let echoed = value(echo::remote(vec![Loose::Number(0), Loose::Tensor(tensor)]).run_in(&stage));
    assert!(
        matches!(&echoed[..], [Loose::Number(0), Loose::Tensor(one)] if one.as_bytes().unwrap() == [5])
    );

    // A result with no tensors needs no group.
    let plain = echo::remote(vec![Loose::Number(3)]).run_in(&stage.via(Transport::Hccl));
    for again in [echo::remote(&plain).submit(ray()), echo::remote(&plain).run_in(&stage)] {
        assert!(matches!(value(again)[..], [Loose::Number(3)]));
    }
}
