//! Workers that go on serving: they lag behind, look, and bring versions ahead of their pulls.

use std::time::Duration;

use ascend_tensor::DType;
use ray_ascend_weights::{Listing, Prefetch, Published, PullOptions, list, newest, withdraw};
use yr_transport::ErrorKind::{Expired, StoreFull, TimedOut};

use crate::support::*;

fn prefetch(reader: &mut Reader, options: &PullOptions) -> Prefetch {
    reader.puller.prefetch(&reader.client, &reader.model, options).unwrap()
}

fn numbered(version: u64) -> PullOptions {
    PullOptions::new().version(version).wait(Duration::ZERO)
}

fn whole_versions(name: &str) -> Vec<u64> {
    Listing::of(&client(), name).unwrap().versions.iter().map(|one| one.version).collect()
}

#[test]
fn a_prefetched_share_is_pulled_with_nothing_left_in_the_store() {
    let (name, config) = ("prefetched", small_llama());
    let mut trainers = Trainer::all::<3>(&client(), name, &config.checkpoint());
    for (version, device) in [(1, None), (31, Some(npu()))] {
        let layout = config.vllm(1, 2).unwrap();
        let mut reader = Reader::new(&client(), name, layout, DType::BF16).on(device);
        let untouched = bytes(&reader.model);
        let ahead = prefetch(&mut reader, &numbered(version).wait(testkit::PATIENCE));
        assert!(ahead.outcome().is_none());
        publish(&mut trainers, version, Values::new(version));
        assert_eq!(ahead.wait().unwrap(), version);
        assert!(bytes(&reader.model) == untouched && reader.puller.version().is_none());

        publish(&mut trainers, version + 10, Values::new(0));
        publish(&mut trainers, version + 20, Values::new(7));
        assert_eq!(reader.pull_with(numbered(version)).unwrap(), version);
        assert!(reader.holds(Values::new(version)));
        reader.expect(version + 20, Values::new(7));
    }
}

#[test]
fn what_an_earlier_run_had_prefetched_is_not_taken_for_the_new_runs() {
    let (name, mut reader) = ("prefetched twice", small_reader("prefetched twice"));
    publish(&mut small_trainers::<2>(name), 5, Values::new(1));
    assert_eq!(prefetch(&mut reader, &numbered(5)).wait().unwrap(), 5);
    publish(&mut small_trainers::<2>(name), 5, Values::new(2));
    assert_eq!(reader.pull_with(numbered(5)).unwrap(), 5);
    assert!(reader.holds(Values::new(2)));
}

#[test]
fn a_prefetch_is_never_taken_for_another_version_of_its_number() {
    for (name, attempt) in [("gone back", None), ("withdrawn", Some(1))] {
        let trainers = small_trainers::<2>(name);
        let mut trainers = trainers.map(|one| attempt.into_iter().fold(one, Trainer::in_attempt));
        let mut reader = small_reader(name);
        publish(&mut trainers, 5, Values::new(1));
        assert_eq!(prefetch(&mut reader, &numbered(5)).wait().unwrap(), 5);
        if attempt.is_some() {
            withdraw(&client(), name).unwrap();
        }
        publish(&mut trainers, 3, Values::new(3));
        assert_fails(reader.pull_with(numbered(5)), TimedOut, "5");
        publish(&mut trainers, 5, Values::new(5));
        reader.expect(5, Values::new(5));
        (6..=7).for_each(|version| publish(&mut trainers, version, Values::new(version)));
        assert_fails(reader.pull_with(numbered(5)), Expired, "freed");
    }
}

#[test]
fn what_is_prefetched_or_kept_outlasts_a_restart() {
    let (name, mut reader) = ("lagged over a restart", small_reader("lagged over a restart"));
    let keeping =
        |keep| small_trainers::<2>(name).map(|one| one.with(|options| options.keep(keep)));
    publish(&mut small_trainers::<1>(name), 0, Values::new(0));
    assert_eq!(prefetch(&mut reader, &numbered(0)).wait().unwrap(), 0);
    let mut trainers = keeping(4);
    (1..=6).for_each(|version| publish(&mut trainers, version, Values::new(version)));
    assert!(reader.pull_with(numbered(0)).unwrap() == 0 && reader.holds(Values::new(0)));

    drop(trainers);
    let mut trainers = keeping(4);
    publish(&mut trainers, 5, Values::new(55));
    assert_eq!(whole_versions(name), [3, 4, 5]);
    assert!(reader.pull_with(numbered(3)).unwrap() == 3 && reader.holds(Values::new(3)));
    assert_fails(reader.pull_with(numbered(2)), Expired, "freed");
    reader.expect(5, Values::new(55));
    drop(trainers);
    publish(&mut keeping(2), 6, Values::new(66));
    assert_eq!(whole_versions(name), [5, 6]);
}

#[test]
fn a_team_takes_one_version_whatever_each_has_prefetched() {
    let (name, config) = ("team ahead", small_llama());
    let mut trainers = Trainer::all::<2>(&client(), name, &config.checkpoint());
    let reader = |rank| Reader::new(&client(), name, config.vllm(rank, 2).unwrap(), DType::BF16);
    let mut readers = [0, 1].map(reader);
    // First each has another version at hand, and then both the same.
    for (version, prefetching, taken) in [(1, 0..1, false), (2, 1..2, true), (3, 0..2, true)] {
        publish(&mut trainers, version, Values::new(version));
        for reader in &mut readers[prefetching] {
            assert_eq!(prefetch(reader, &PullOptions::new()).wait().unwrap(), version);
        }
        each_at_once(&mut readers[..if taken { 2 } else { 0 }], |rank, reader| {
            let options = patiently().team("engine", rank, 2);
            assert_eq!(reader.pull_with(options).unwrap(), version);
            assert!(reader.holds(Values::new(version)));
        });
    }
}

#[test]
fn a_prefetch_ends_the_one_before_and_deltas_keep_up() {
    let (name, mut reader) = ("superseded", small_reader("superseded"));
    let mut trainers =
        small_trainers::<2>(name).map(|one| one.with(|options| options.deltas(true)));
    let never = prefetch(&mut reader, &numbered(99).wait(testkit::PATIENCE));
    for step in 0..6 {
        let values = Values::new(1).after(step, 5);
        publish(&mut trainers, step, values);
        if step % 3 != 2 {
            assert_eq!(prefetch(&mut reader, &patiently()).wait().unwrap(), step);
        }
        reader.expect(step, values);
    }
    assert!(never.wait().unwrap_err().to_string().contains("another has begun"));
}

#[test]
fn the_last_versions_are_kept_and_the_rest_are_freed() {
    for (name, attempt) in [("kept", None), ("kept in an attempt", Some(1))] {
        let mut trainers = small_trainers::<2>(name).map(|one| {
            let one = one.with(|options| options.keep(3).deltas(true));
            attempt.into_iter().fold(one, Trainer::in_attempt)
        });
        let values = |version| Values::new(1).after(version, 10);
        let (mut reader, mut objects) = (small_reader(name), Vec::new());
        assert_eq!(newest(&client(), name).unwrap(), None);
        for version in 1..=7u64 {
            publish(&mut trainers, version, values(version));
            objects.push(newest_object(&client(), name, 1));
            let kept = Vec::from_iter(version.saturating_sub(2).max(1)..=version);
            assert_eq!(whole_versions(name), kept);
            for version in kept {
                assert_eq!(reader.pull_with(numbered(version)).unwrap(), version);
                assert!(reader.holds(values(version)));
            }
        }
        assert_eq!(newest(&client(), name).unwrap(), Some(7));
        assert_fails(reader.pull_with(numbered(4)), Expired, "");
        let is_stored = |at: usize| client().contains(&objects[at]).unwrap();
        testkit::wait_until("the oldest are freed", || !(0..3).any(is_stored));
        withdraw(&client(), name).unwrap();
        testkit::wait_until("all are freed", || !(0..7).any(is_stored));
    }
}

#[test]
fn a_listing_has_each_name_and_the_ranks_that_are_lacking() {
    let store = store(64);
    let client = connect(store.address());
    let trainers = Trainer::all::<3>(&client, "größe", &small_checkpoint());
    let mut trainers = trainers.map(|one| one.in_attempt(0));
    publish(&mut trainers, 1, Values::new(1));
    trainers[1].publish(2, Values::new(2));
    publish(&mut Trainer::all::<1>(&client, "other", &small_checkpoint()), 9, Values::new(9));

    let all = list(&client).unwrap();
    assert_eq!(Vec::from_iter(all.iter().map(|one| &one.name[..])), ["größe", "other"]);
    let ([whole], [unfinished]) = (&all[0].versions[..], &all[0].unfinished[..]) else { panic!() };
    assert!((whole.version, whole.ranks) == (1, 3) && whole.bytes >= 2 * 7 * 9 * 2);
    assert_eq!((unfinished.version, &unfinished.missing_ranks[..]), (2, &[0, 2][..]));

    let found = Published::find(&client, "größe", &PullOptions::new()).unwrap();
    let mut tensors = found.zeros().unwrap();
    found.read(&client, &mut tensors).unwrap();
    let expected = Values::new(1).local(&crate::support::whole(&small_checkpoint()), DType::BF16);
    assert_eq!(bytes(&tensors), bytes(&expected));

    withdraw(&client, "größe").unwrap();
    assert_eq!(list(&client).unwrap().len(), 1);
}

#[test]
fn a_publish_that_can_never_fit_asks_for_a_size_that_does() {
    let trainers = |store: &yr_transport::Worker| {
        let all = Trainer::all::<2>(&connect(store.address()), "large", &matrices(5, [2000, 1000]));
        all.map(|one| one.with(|options| options.keep(2).cast(DType::F32)))
    };
    let small = store(100);
    let errors = each_at_once(&mut trainers(&small), |_, one| one.try_publish(1, Values::new(1)));
    let asked = errors.into_iter().map(|outcome| {
        let text = outcome.as_ref().unwrap_err().to_string();
        assert_fails(outcome, StoreFull, "can never fit");
        text.split_once("size_mb=").unwrap().1.split_once(')').unwrap().0.parse().unwrap()
    });
    let enough = store(asked.max().unwrap());
    let mut trainers = trainers(&enough);
    (1..=4).for_each(|version| publish(&mut trainers, version, Values::new(version)));
    let layout = whole(&matrices(5, [2000, 1000]));
    Reader::new(&trainers[0].client, "large", layout, DType::F32).expect(4, Values::new(4));
}
