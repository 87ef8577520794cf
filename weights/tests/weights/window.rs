//! Pulls from another host of more than the worker's store holds.

use std::cell::RefCell;

use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::{Layout, PublishOptions, Publisher, PullOptions, Puller};
use yr_transport::{Client, ErrorKind, Result};

use crate::support::*;

const TENSORS: usize = 20;
const ELEMENTS: usize = 1 << 20;

/// 160 MiB, in which no two elements of any versions are the same.
fn model(version: u64) -> Model {
    let tensor = |place: usize| {
        let first = version << 32 | (place * ELEMENTS) as u64;
        let values = Vec::from_iter(first..first + ELEMENTS as u64);
        (format!("w{place}"), Tensor::from_vec(values, &[1024, 1024]).unwrap())
    };
    (0..TENSORS).map(tensor).collect()
}

fn blank() -> Model {
    let zeros = |place| (format!("w{place}"), Tensor::zeros(DType::U64, &[1024, 1024]).unwrap());
    (0..TENSORS).map(zeros).collect()
}

fn publish_each(client: &Client, publisher: &mut Publisher, versions: &[u64]) {
    for &version in versions {
        publisher.publish(client, version, &model(version), &PublishOptions::new(0, 1)).unwrap();
    }
}

/// Runs `pull`, and `meanwhile` once that has begun to write.
fn midway<T>(client: &Client, meanwhile: impl FnOnce() + 'static, pull: impl FnOnce() -> T) -> T {
    type Pending = (Client, u64, Box<dyn FnOnce()>);
    thread_local!(static PENDING: RefCell<Option<Pending>> = const { RefCell::new(None) });
    let enough = client.stats().bytes_got + (100 << 20);
    PENDING.set(Some((client.clone(), enough, Box::new(meanwhile))));
    let look = || {
        let is_due = |(client, enough, _): &mut Pending| client.stats().bytes_got > *enough;
        if let Some((.., meanwhile)) = PENDING.with_borrow_mut(|pending| pending.take_if(is_due)) {
            meanwhile();
        }
        false
    };
    deadline::interrupt::allow(look, pull)
}

#[test]
fn a_version_that_is_freed_midway_gives_way_to_the_newest_in_the_whole_team() {
    let head = store(400);
    let small = store_beside(&head, 96);
    let (near, mut publisher) = (connect(head.address()), Publisher::new("large", Layout::new()));
    publish_each(&near, &mut publisher, &[1]);

    let mut team = [&small, &head].map(|host| (connect(host.address()), blank(), None));
    team[0].2 = Some(publisher);
    let pulled = each_at_once(&mut team, |rank, (client, tensors, publisher)| {
        let (near, publisher) = (near.clone(), publisher.take());
        let overtake = move || {
            publisher.into_iter().for_each(|mut one| publish_each(&near, &mut one, &[2, 3]))
        };
        let options = patiently().team("engine", rank, 2);
        midway(client, overtake, || {
            Puller::new("large", Layout::new()).pull(client, tensors, &options)
        })
    });
    assert_eq!(pulled.into_iter().collect::<Result<Vec<_>>>().unwrap(), [3, 3]);
    assert!(team.iter().all(|(_, tensors, _)| bytes(tensors) == bytes(&model(3))));
}

#[test]
fn a_pull_that_fails_midway_says_that_the_tensors_hold_no_version() {
    let head = store(400);
    let small = store_beside(&head, 96);
    let [near, far] = [&head, &small].map(|host| connect(host.address()));
    let (mut publisher, mut puller) =
        (Publisher::new("large", Layout::new()), Puller::new("large", Layout::new()));
    let (mut tensors, number) = (blank(), |number| PullOptions::new().version(number));
    publish_each(&near, &mut publisher, &[1, 2]);
    puller.pull(&far, &mut tensors, &number(2)).unwrap();
    assert!(bytes(&tensors) == bytes(&model(2)));

    let free_the_first = move || publish_each(&near, &mut publisher, &[3]);
    let briefly = number(1).wait(std::time::Duration::from_secs(2));
    let outcome = midway(&far, free_the_first, || puller.pull(&far, &mut tensors, &briefly));
    assert_fails(outcome, ErrorKind::Expired, "hold no whole version");
    assert_eq!(puller.version(), None);
    puller.pull(&far, &mut tensors, &number(3)).unwrap();
    assert!(bytes(&tensors) == bytes(&model(3)));
}

#[test]
fn a_team_shares_a_store_that_is_smaller_than_its_first_windows() {
    let head = store(400);
    let small = store_beside(&head, 128);
    let (near, mut publisher) = (connect(head.address()), Publisher::new("large", Layout::new()));
    let mut team = [0, 1, 2, 3].map(|rank| {
        let tensors = Model::from_iter(blank().into_iter().skip(rank).step_by(4));
        (connect(small.address()), Puller::new("large", Layout::new()), tensors)
    });
    for version in 1..=2 {
        publish_each(&near, &mut publisher, &[version]);
        let expected = model(version);
        each_at_once(&mut team, |rank, (client, puller, tensors)| {
            puller.pull(client, &mut *tensors, &patiently().team("engine", rank, 4)).unwrap();
            let is_right = |(name, got): (&String, &Tensor)| {
                got.as_bytes().unwrap() == expected[name].as_bytes().unwrap()
            };
            assert!(tensors.iter().all(is_right));
        });
    }
}
