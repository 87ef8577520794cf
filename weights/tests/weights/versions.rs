//! Which version a worker gets, and what stays in the store.

use std::thread;

use ascend_tensor::DType;
use ray_ascend_weights::{PullOptions, withdraw};
use testkit::{PATIENCE, wait_until};
use yr_transport::ErrorKind::{Expired, TimedOut};

use crate::support::*;

#[test]
fn a_number_that_a_live_run_has_passed_has_expired() {
    let (mut trainers, mut reader) = (small_trainers::<2>("passed"), small_reader("passed"));
    assert_fails(reader.pull(), TimedOut, "rank 0 has published nothing");
    [1, 2, 4, 5].into_iter().for_each(|number| publish(&mut trainers, number, Values::new(number)));
    assert_eq!(reader.pull_with(patiently().version(4)).unwrap(), 4);
    assert!(reader.holds(Values::new(4)));
    for number in [1, 3] {
        let words = format!("version {number} has been freed or was skipped");
        assert_fails(reader.pull_with(patiently().version(number)), Expired, &words);
    }
    assert_fails(reader.pull_with(at_once().version(6)), TimedOut, "have not published version 6");
    assert_eq!(reader.puller.version(), Some(4));
}

#[test]
fn a_worker_that_waits_for_a_new_jobs_number_is_not_failed_by_a_finished_job() {
    for (name, old) in [("resumed", 48..=50), ("from scratch", 1..=5)] {
        let (mut finished, mut reader) = (small_trainers::<2>(name), small_reader(name));
        old.for_each(|number| publish(&mut finished, number, Values::new(number)));
        drop(finished);
        wait_until("their seat is free", || value(&client(), name, "seat-0").is_none());
        thread::scope(|scope| {
            let looks = || reader_client().stats().requests;
            let (before, waiting) = (
                looks(),
                scope.spawn(|| {
                    reader.client = reader_client();
                    reader.pull_with(patiently().version(1))
                }),
            );
            wait_until("it has looked", || waiting.is_finished() || looks() > before + 10);
            publish(&mut small_trainers::<2>(name), 1, Values::new(100));
            assert_eq!(waiting.join().unwrap().unwrap(), 1);
        });
        assert!(reader.holds(Values::new(100)));
    }
}

/// One of its own, whose requests can be counted.
fn reader_client() -> yr_transport::Client {
    static CLIENT: std::sync::LazyLock<yr_transport::Client> =
        std::sync::LazyLock::new(|| connect(STORE.address()));
    CLIENT.clone()
}

#[test]
fn after_a_rollback_begins_a_number_means_the_new_runs() {
    let (mut trainers, mut reader) = (small_trainers::<2>("back"), small_reader("back"));
    (5..=6).for_each(|number| publish(&mut trainers, number, Values::new(number)));
    let [first, second] = &mut trainers;
    thread::scope(|scope| {
        scope.spawn(|| first.publish(5, Values::new(50)));
        wait_until("rank 0 waits", || value(&client(), "back", "call").is_some());
        reader.expect(6, Values::new(6));
        let words = "waiting for ranks [1] to publish version 5";
        assert_fails(reader.pull_with(at_once().version(5)), TimedOut, words);
        second.publish(5, Values::new(50));
    });
    reader.expect(5, Values::new(50));
    assert_fails(reader.pull_with(at_once().version(6)), TimedOut, "have not published version 6");
}

#[test]
fn a_pull_copies_again_unless_the_caller_vouches_for_the_tensors() {
    let mut reader = small_reader("reused");
    publish(&mut small_trainers::<2>("reused"), 1, Values::new(1));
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
fn a_job_may_grow_and_shrink_and_leaves_nothing_when_withdrawn() {
    fn job<const N: usize>(name: &str, attempt: Option<u64>) -> [Trainer; N] {
        small_trainers(name).map(|one| attempt.into_iter().fold(one, Trainer::in_attempt))
    }
    let client = client();
    for (name, gives_attempts) in [("resized", false), ("resized in attempts", true)] {
        let (mut reader, attempt) = (small_reader(name), |number| gives_attempts.then_some(number));
        publish(&mut job::<2>(name, attempt(0)), 1, Values::new(1));
        publish(&mut job::<4>(name, attempt(1)), 2, Values::new(2));
        reader.expect(2, Values::new(2));
        let of_last_rank = newest_object(&client, name, 3);

        let mut smaller = job::<2>(name, attempt(2));
        (3..=4).for_each(|number| publish(&mut smaller, number, Values::new(number)));
        reader.expect(4, Values::new(4));
        assert!(record(&client, name, 3).is_none() && !client.contains(&of_last_rank).unwrap());

        let newest = newest_object(&client, name, 1);
        withdraw(&client, name).unwrap();
        assert!(!client.contains(&newest).unwrap());
        assert_fails(reader.pull(), TimedOut, "published nothing");
        publish(&mut smaller, 1, Values::new(1));
        reader.expect(1, Values::new(1));
    }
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
            let version = reader.pull_with(PullOptions::new().wait(PATIENCE)).unwrap();
            assert!(reader.holds(Values::new(version)));
        }
    });
}
