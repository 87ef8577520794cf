use std::thread;

use ascend_tensor::DType;
use ray_ascend_weights::{PullOptions, withdraw};
use yr_transport::Client;
use yr_transport::ErrorKind::{Expired, InvalidInput, Other, TimedOut};

use crate::support::*;

fn trainers<const N: usize>(client: &Client, name: &str) -> [Trainer; N] {
    Trainer::all(client, name, &matrices(2, [7, 9]))
}

fn reader(client: &Client, name: &str) -> Reader {
    Reader::new(client, name, whole(&matrices(2, [7, 9])), DType::BF16)
}

#[test]
fn a_version_is_absent_until_every_rank_has_published_it() {
    let client = client();
    let (mut trainers, mut reader) = (trainers::<3>(&client, "whole"), reader(&client, "whole"));
    assert_fails(reader.pull(), TimedOut, "rank 0 has published nothing");
    publish(&mut trainers[..2], 1, Values::new(1));
    assert_fails(reader.pull(), TimedOut, "ranks [2] of 3 have not published version 1");
    trainers[2].publish(1, Values::new(1));
    // A rank that runs ahead keeps what the others have yet to complete.
    (2..=4).for_each(|version| trainers[0].publish(version, Values::new(version)));
    reader.expect(1, Values::new(1));

    thread::scope(|scope| {
        let waiting = scope.spawn(|| reader.pull_with(PullOptions::new().version(3)));
        (2..=3).for_each(|version| publish(&mut trainers[1..], version, Values::new(version)));
        assert_eq!(waiting.join().unwrap().unwrap(), 3);
    });
    assert!(reader.holds(Values::new(3)));
    assert_fails(reader.pull_with(at_once().version(1)), Expired, "version 1 has been freed");
    assert_eq!(reader.puller.version(), Some(3));
}

#[test]
fn two_attempts_at_one_version_never_mix() {
    let client = client();
    let (mut first, mut reader) = (trainers::<2>(&client, "again"), reader(&client, "again"));
    publish(&mut first, 5, Values::new(5));
    first[0].publish(6, Values::new(60));

    let mut second = trainers::<2>(&client, "again");
    second[1].publish(6, Values::new(61));
    reader.expect(5, Values::new(5));
    second[0].publish(6, Values::new(61));
    reader.expect(6, Values::new(61));
    assert_fails(first[0].try_publish(7, Values::new(70)), Other, "taken this rank over");

    // The same processes go back to an earlier checkpoint.
    second[0].publish(2, Values::new(2));
    reader.expect(6, Values::new(61));
    // Or workers that ask for one number could get it from two attempts.
    assert_fails(reader.pull_with(at_once().version(6)), TimedOut, "ranks [0, 1] of 2");
    second[1].publish(2, Values::new(2));
    reader.expect(2, Values::new(2));
    assert_fails(reader.pull_with(at_once().version(6)), TimedOut, "ranks [0, 1] of 2");
}

#[test]
fn new_tensors_in_the_place_of_the_old_ones_are_filled() {
    let client = client();
    let mut reader = reader(&client, "reused");
    publish(&mut trainers::<2>(&client, "reused"), 1, Values::new(1));
    reader.expect(1, Values::new(1));
    let before = reader.puller.stats();
    assert_eq!(reader.pull_with(at_once().same_tensors(true)).unwrap(), 1);
    assert_eq!(reader.puller.stats(), before);

    for tensor in reader.model.values_mut() {
        tensor.write_bytes(&vec![0; tensor.byte_len()]).unwrap();
    }
    reader.expect(1, Values::new(1));
}

#[test]
fn a_rank_that_gives_the_attempt_rejoins_alone() {
    let client = client();
    let start = |attempt| {
        trainers::<2>(&client, "rejoin").map(|one| one.with(|options| options.attempt(attempt)))
    };
    let ([mut survivor, mut lost], mut reader) = (start(3), reader(&client, "rejoin"));
    lost.publish(1, Values::new(1));
    (1..=2).for_each(|version| survivor.publish(version, Values::new(version)));
    let [_, mut restarted] = start(3);
    restarted.publish(2, Values::new(2));
    reader.expect(2, Values::new(2));
    let words = "the store has version 2 of attempt 3 already";
    assert_fails(restarted.try_publish(2, Values::new(0)), InvalidInput, words);
    assert_fails(start(2)[0].try_publish(9, Values::new(0)), InvalidInput, words);
}

#[test]
fn a_job_may_grow_and_shrink_and_leaves_nothing_when_withdrawn() {
    let client = client();
    let mut reader = reader(&client, "resized");
    publish(&mut trainers::<2>(&client, "resized"), 1, Values::new(1));
    let mut larger = trainers::<4>(&client, "resized");
    larger.reverse();
    publish(&mut larger, 2, Values::new(2));
    reader.expect(2, Values::new(2));
    let newest_object = |rank| {
        let parts = &record(&client, "resized", rank).unwrap()["parts"];
        handle(&parts.as_array().unwrap().last().unwrap()["part"]["object"])
    };
    let of_last_rank = newest_object(3);

    let mut smaller = trainers::<2>(&client, "resized");
    smaller[0].publish(3, Values::new(3));
    crate::versions::reader(&client, "resized").expect(2, Values::new(2));
    smaller[1].publish(3, Values::new(3));
    publish(&mut smaller, 4, Values::new(4));
    reader.expect(4, Values::new(4));
    assert!(record(&client, "resized", 3).is_none() && !client.contains(&of_last_rank).unwrap());

    let newest = newest_object(1);
    withdraw(&client, "resized").unwrap();
    assert!(!client.contains(&newest).unwrap());
    assert_fails(reader.pull(), TimedOut, "published nothing");
    publish(&mut smaller, 1, Values::new(1));
    reader.expect(1, Values::new(1));
}

#[test]
fn old_versions_are_freed_while_workers_pull_only_whole_ones() {
    // Twenty versions of 8 MiB pass through a store of 64.
    let (store, checkpoint) = (store(64), matrices(2, [1024, 2048]));
    let client = connect(store.address());
    thread::scope(|scope| {
        let mut trainers = Trainer::all::<2>(&client, "busy", &checkpoint);
        let mut reader = Reader::new(&client, "busy", whole(&checkpoint), DType::BF16);
        scope.spawn(move || {
            (1..=20).for_each(|version| publish(&mut trainers, version, Values::new(version)))
        });
        while reader.puller.version() != Some(20) {
            let version = reader.pull_with(PullOptions::new().wait(testkit::PATIENCE)).unwrap();
            assert!(reader.holds(Values::new(version)));
        }
    });
}
