//! Ranks that give an attempt, and so publish without waiting for each other.

use std::thread;

use yr_transport::ErrorKind::{InvalidInput, Other, TimedOut};

use crate::support::*;

fn trainers<const N: usize>(name: &str, attempt: u64) -> [Trainer; N] {
    small_trainers(name).map(|one| one.in_attempt(attempt))
}

#[test]
fn a_version_is_absent_until_every_rank_has_published_it() {
    let (mut trainers, mut reader) = (trainers::<3>("whole", 0), small_reader("whole"));
    publish(&mut trainers[..2], 1, Values::new(1));
    assert_fails(reader.pull(), TimedOut, "ranks [2] of 3 have not published version 1");
    trainers[2].publish(1, Values::new(1));
    (2..=4).for_each(|version| trainers[0].publish(version, Values::new(version)));
    reader.expect(1, Values::new(1));

    thread::scope(|scope| {
        let waiting = scope.spawn(|| reader.pull_with(patiently().version(3)));
        (2..=3).for_each(|version| publish(&mut trainers[1..], version, Values::new(version)));
        assert_eq!(waiting.join().unwrap().unwrap(), 3);
    });
    assert!(reader.holds(Values::new(3)));
}

#[test]
fn a_rank_that_runs_ahead_keeps_few_versions_and_the_others_still_complete_some() {
    let ([mut quick, mut slow], mut reader) = (trainers("ahead", 0), small_reader("ahead"));
    let mut objects = Vec::new();
    for version in 1..=10 {
        quick.publish(version, Values::new(version));
        objects.push(newest_object(&client(), "ahead", 0));
    }
    let kept = (1..).zip(&objects).filter(|(_, object)| client().contains(object).unwrap());
    assert_eq!(Vec::from_iter(kept.map(|(version, _)| version)), [1, 9, 10]);
    for (version, newest) in [(1, 1), (2, 1), (10, 10)] {
        slow.publish(version, Values::new(version));
        reader.expect(newest, Values::new(newest));
    }
}

#[test]
fn two_attempts_at_one_version_never_mix() {
    let (mut first, mut reader) = (trainers::<2>("again", 0), small_reader("again"));
    publish(&mut first, 5, Values::new(5));
    first[0].publish(6, Values::new(60));

    let mut second = trainers::<2>("again", 1);
    second[1].publish(6, Values::new(61));
    reader.expect(5, Values::new(5));
    second[0].publish(6, Values::new(61));
    reader.expect(6, Values::new(61));
    assert_fails(first[0].try_publish(7, Values::new(70)), Other, "taken this rank over");

    // The same processes go back to an earlier checkpoint.
    let mut third = second.map(|one| one.in_attempt(2));
    third[0].publish(2, Values::new(2));
    reader.expect(6, Values::new(61));
    assert_fails(reader.pull_with(at_once().version(6)), TimedOut, "ranks [0, 1] of 2");
    third[1].publish(2, Values::new(2));
    reader.expect(2, Values::new(2));
}

#[test]
fn a_rank_rejoins_alone() {
    let ([mut survivor, mut lost], mut reader) = (trainers("rejoin", 3), small_reader("rejoin"));
    lost.publish(1, Values::new(1));
    (1..=2).for_each(|version| survivor.publish(version, Values::new(version)));
    let [_, mut restarted] = trainers("rejoin", 3);
    restarted.publish(2, Values::new(2));
    reader.expect(2, Values::new(2));
    let words = "the store has version 2 of attempt 3 already";
    assert_fails(restarted.try_publish(2, Values::new(0)), InvalidInput, words);
    assert_fails(trainers::<2>("rejoin", 2)[0].try_publish(9, Values::new(0)), InvalidInput, words);
}

#[test]
fn jobs_with_and_without_attempts_follow_each_other() {
    let mut reader = small_reader("either");
    for (seed, version) in [(1, 5), (3, 1)] {
        publish(&mut trainers::<2>("either", 0), version, Values::new(seed));
        reader.expect(version, Values::new(seed));
        publish(&mut small_trainers::<2>("either"), 3, Values::new(seed + 1));
        reader.expect(3, Values::new(seed + 1));
    }
}

#[test]
fn two_jobs_that_give_one_attempt_do_not_mix_if_they_know_their_jobs() {
    let job = |id| trainers::<2>("same attempt", 0).map(|one| one.with(|options| options.job(id)));
    job("first")[1].publish(1, Values::new(1));
    job("second")[0].publish(1, Values::new(2));
    assert_eq!(small_reader("same attempt").pull().unwrap_err().kind(), TimedOut);
}
