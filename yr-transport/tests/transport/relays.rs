//! Objects that are read a tensor at a time, by readers that take those from each other.

use ascend_tensor::{DType, Tensor};
use testkit::{freeze, thaw, wait_until};
use yr_transport::{Client, ErrorKind, Owner, Worker, WorkerOptions};

use crate::support::*;

fn joined(head: &Worker) -> WorkerOptions {
    WorkerOptions::new().size_mb(256).join(head.metastore().unwrap())
}

fn put_apart(client: &Client, tensors: &[Tensor]) -> Owner {
    let sizes = tensors.iter().enumerate();
    let sizes = sizes.map(|(place, one)| (place.to_string(), DType::U8, [one.byte_len()]));
    let mut draft = client.allocate_apart(sizes).unwrap();
    draft.tensors_mut().iter_mut().zip(tensors).for_each(|(to, from)| to.copy_from(from).unwrap());
    draft.publish().unwrap()
}

fn wait_until_empty(worker: &Worker) {
    let buffers = || worker.store_stats().and_then(|stats| stats.buffers);
    // Its report is some seconds old, and must be seen to be from after the gets.
    let marker = patient(worker).connect().unwrap().put(&patterns(1, 1, MIB)).unwrap();
    wait_until("it reports the marker", || buffers() > Some(0));
    marker.release().unwrap();
    wait_until("its copies and nodes have ended", || buffers() == Some(0));
}

#[test]
fn a_reader_takes_a_tensor_from_one_on_its_own_host_or_another() {
    let head = worker(256);
    let workers = [(); 2].map(|()| joined(&head).start().unwrap());
    let connect = |worker| patient(worker).connect().unwrap();
    let (sender, tensors) = (connect(&head), patterns(1, 2, 2 * MIB + 1));
    // Once the sender has none, only a copy can serve. That lasts a few seconds.
    wait_until("the copy serves both", || {
        let (owner, readers) =
            (put_apart(&sender, &tensors), [0, 0, 1].map(|one| connect(&workers[one])));
        let handle = owner.handle().clone();
        let objects = readers.each_ref().map(|reader| reader.open(&handle).unwrap());
        objects[0].bytes("1").unwrap();
        owner.release().unwrap();
        assert_fails(objects[2].bytes("0"), ErrorKind::Expired, "not in the store");
        let mut got = objects[1..].iter().map(|object| object.bytes("1"));
        got.all(|got| got.map(|got| assert_same(&[got], &tensors[1..])).is_ok())
    });
}

#[test]
#[ignore = "slow"]
fn a_frozen_relay_costs_no_get_and_no_release_and_copies_end_by_themselves() {
    let head = worker(256);
    let workers = [(); 2].map(|()| joined(&head).start().unwrap());
    let [sender, relay, reader] =
        [&head, &workers[0], &workers[1]].map(|one| patient(one).connect().unwrap());
    let tensors = patterns(1, 3, 2 * MIB + 1);
    let owner = put_apart(&sender, &tensors);
    let get_all = |client: &Client| {
        let object = client.open(owner.handle()).unwrap();
        assert_same(&["0", "1", "2"].map(|name| object.bytes(name).unwrap()), &tensors);
    };
    get_all(&relay);
    freeze(workers[0].stats().pid.unwrap());
    get_all(&reader);
    owner.release().unwrap();
    thaw(workers[0].stats().pid.unwrap());
    workers.iter().for_each(wait_until_empty);
}

#[test]
fn an_open_object_gives_tensors_and_ranges_on_any_host() {
    let head = worker(64);
    let other = joined(&head).start().unwrap();
    let [near, far] = [&head, &other].map(|one| patient(one).connect().unwrap());
    let sizes = [0, MIB + 3, 0, 70, 3 * MIB, 0];
    let tensors = Vec::from_iter(sizes.map(|bytes| pattern(bytes, DType::U8, &[bytes])));
    for owner in [put_apart(&near, &tensors), near.put(&tensors).unwrap()] {
        for client in [&near, &far] {
            assert_same(client.get(owner.handle()).unwrap().as_slice(), &tensors);
            let object = client.open(owner.handle()).unwrap();
            let each = (0..sizes.len()).map(|place| object.bytes(&place.to_string()).unwrap());
            assert_same(&Vec::from_iter(each), &tensors);

            let ranges = [5..9, 9..9, MIB..3 * MIB];
            let got = object.some_bytes("4", &ranges).unwrap();
            let [got, sent] = [&got, &tensors[4]].map(|one| one.as_bytes().unwrap());
            assert!(ranges.into_iter().all(|range| got[range.clone()] == sent[range]));
            assert_fails(object.bytes("6"), ErrorKind::InvalidInput, "has no tensor");
        }
    }
    let owner = put_apart(&near, &tensors);
    let object = far.open(owner.handle()).unwrap();
    assert_fails(object.some_bytes("3", &[0..1, 60..71]), ErrorKind::InvalidInput, "lacks 60..71");
}
