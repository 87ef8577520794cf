//! Ranks that meet, so that a version is the shares of one call.

use std::thread;
use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::{Layout, PublishOptions, Publisher};
use testkit::{Process, hear, kill, role, say, wait_until};
use yr_transport::ErrorKind::{Expired, InvalidInput, TimedOut, WorkerUnavailable};

use crate::support::*;

const BRIEF: Duration = Duration::from_millis(300);

/// Each line that it hears is a version to publish, with the values of the seed that follows.
fn act_as_rank<const N: usize>(role: &str, name: &str) {
    let (address, rank) = role.split_once(' ').unwrap();
    let trainers = Trainer::all::<N>(&connect(address), name, &small_checkpoint());
    let mut trainer = trainers.into_iter().nth(rank.parse().unwrap()).unwrap();
    say("ready");
    while let Some(line) = hear() {
        let (version, seed) = line.split_once(' ').unwrap();
        let outcome =
            trainer.try_publish(version.parse().unwrap(), Values::new(seed.parse().unwrap()));
        say(outcome.map_or_else(|error| error.to_string(), |()| "published".to_owned()));
    }
}

fn start_rank(rank: usize) -> Process {
    let mut process = child_as(&format!("{} {rank}", STORE.address()));
    assert_eq!(process.hear(), "ready");
    process
}

fn wait_for_answer(name: &str, rank: usize) {
    wait_until("the rank has answered", || {
        let Some(call) = value(&client(), name, "call") else { return false };
        let key = format!("ra-call-{}-0-{rank}", call["id"].as_str().unwrap().replace('-', ""));
        client().values().get(&[key]).unwrap()[0].is_some()
    });
}

#[test]
fn a_rank_that_never_comes_is_named_and_nothing_is_stored() {
    let trainers = small_trainers::<3>("absent").map(|one| one.with(|options| options.wait(BRIEF)));
    let [mut first, mut second, mut third] = trainers;
    assert_fails(third.try_publish(1, Values::new(1)), TimedOut, "ranks [0] of 3 did not come");
    first.options = first.options.wait(testkit::PATIENCE);
    thread::scope(|scope| {
        let waiting = scope.spawn(|| first.try_publish(1, Values::new(1)));
        wait_until("rank 0 waits", || value(&client(), "absent", "call").is_some());
        assert_fails(
            second.try_publish(1, Values::new(1)),
            TimedOut,
            "ranks [2] of 3 did not come",
        );
        assert_fails(waiting.join().unwrap(), TimedOut, "give them all one `attempt`");
    });
    assert!((0..3).all(|rank| record(&client(), "absent", rank).is_none()));
}

#[test]
fn a_call_that_was_given_up_is_not_completed_by_a_later_one() {
    let (mut trainers, mut reader) = (small_trainers::<2>("rolled"), small_reader("rolled"));
    publish(&mut trainers, 2, Values::new(1));
    let mut trainers = trainers.map(|one| one.with(|options| options.wait(BRIEF)));
    for (trainer, seed) in trainers.iter_mut().zip([1, 2]) {
        assert_fails(trainer.try_publish(3, Values::new(seed)), TimedOut, "did not come");
    }
    reader.expect(2, Values::new(1));
}

#[test]
fn the_shares_of_a_run_that_crashed_are_never_completed() {
    if let Some(role) = role() {
        return act_as_rank::<2>(&role, "crashed");
    }
    let (mut reader, mut old) = (small_reader("crashed"), start_rank(0));
    old.say("3 1");
    wait_until("rank 0 waits", || value(&client(), "crashed", "call").is_some());
    kill(old.id());
    let mut new = [0, 1].map(start_rank);
    new[1].say("3 2");
    wait_for_answer("crashed", 1);
    assert_fails(reader.pull(), TimedOut, "version 3");
    new[0].say("3 2");
    new.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "published"));
    reader.expect(3, Values::new(2));
}

#[test]
fn a_rank_that_has_outlived_rank_0_does_not_join_its_successors_call() {
    if let Some(role) = role() {
        return act_as_rank::<3>(&role, "outlived");
    }
    let ([first, mut second, mut third], mut old) = (small_trainers("outlived"), start_rank(0));
    old.say("1 1");
    each_at_once(&mut [&mut second, &mut third], |_, one| one.publish(1, Values::new(1)));
    assert_eq!(old.hear(), "published");
    old.say("2 1");
    thread::scope(|scope| {
        let waiting = scope.spawn(|| second.try_publish(2, Values::new(1)));
        wait_for_answer("outlived", 1);
        kill(old.id());
        let mut successor = first.with(|options| options.wait(Duration::from_secs(8)));
        assert_fails(successor.try_publish(2, Values::new(2)), TimedOut, "ranks [1, 2] of 3");
        assert_fails(waiting.join().unwrap(), WorkerUnavailable, "rank 0 died");
    });
}

#[test]
fn a_rank_that_is_restarted_during_a_call_fails_that_call() {
    if let Some(role) = role() {
        return act_as_rank::<3>(&role, "restarted");
    }
    let ([mut first, mut second, mut third], mut old) =
        (small_trainers("restarted"), start_rank(1));
    let words = "rank 1 died, was frozen or was restarted";
    let fail_and_go_on = |survivor: &mut Trainer| {
        assert_fails(survivor.try_publish(1, Values::new(1)), WorkerUnavailable, words);
        survivor.publish(1, Values::new(2));
    };
    thread::scope(|scope| {
        scope.spawn(|| fail_and_go_on(&mut first));
        old.say("1 1");
        wait_for_answer("restarted", 1);
        kill(old.id());
        scope.spawn(|| fail_and_go_on(&mut third));
        wait_until("rank 2 has begun", || record(&client(), "restarted", 2).is_some());
        second.publish(1, Values::new(2));
    });
    small_reader("restarted").expect(1, Values::new(2));
}

#[test]
fn a_second_job_is_refused_while_the_first_lives_and_replaces_it_afterwards() {
    if let Some(role) = role() {
        return act_as_rank::<2>(&role, "two jobs");
    }
    let (mut first, mut second) = ([0, 1].map(start_rank), small_trainers::<2>("two jobs"));
    let mut reader = small_reader("two jobs");
    for version in 1..=3 {
        first[0].say(format!("{version} 1"));
        if version == 3 {
            let words = "two live processes claim rank 1. Give each trainer its own rank";
            assert_fails(second[1].try_publish(3, Values::new(2)), InvalidInput, words);
        }
        first[1].say(format!("{version} 1"));
        first.iter_mut().for_each(|rank| assert_eq!(rank.hear(), "published"));
        reader.expect(version, Values::new(1));
    }
    assert_fails(reader.pull_with(patiently().version(1)), Expired, "has been freed");

    first.iter().for_each(|rank| kill(rank.id()));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| reader.pull_with(patiently().version(1)));
        publish(&mut second, 1, Values::new(2));
        assert_eq!(waiting.join().unwrap().unwrap(), 1);
    });
    assert!(reader.holds(Values::new(2)));
}

#[test]
fn two_jobs_that_start_at_once_and_each_win_a_rank_publish_nothing() {
    if let Some(role) = role() {
        return act_as_rank::<2>(&role, "contested");
    }
    let (mut winner, [mut loser, mut other]) = (start_rank(0), small_trainers("contested"));
    winner.say("1 1");
    wait_until("rank 0 waits", || value(&client(), "contested", "call").is_some());
    let words = "two live processes claim rank 0";
    assert_fails(loser.try_publish(1, Values::new(2)), InvalidInput, words);
    assert_fails(other.try_publish(1, Values::new(2)), InvalidInput, words);
    assert!(winner.hear().contains(words));
    assert_fails(small_reader("contested").pull(), TimedOut, "published nothing");
}

#[test]
fn ranks_that_disagree_all_fail_and_can_then_agree() {
    let mut trainers = small_trainers::<3>("disagreeing");
    type Change = fn(&mut Trainer) -> u64;
    let changes: [(Change, &str); 3] = [
        (|_| 8, "rank 0 names version 7, but rank 1 names version 8"),
        (
            |one| (one.options = patient_rank(1, 4), 7).1,
            "rank 0 counts 3 ranks, but rank 1 counts 4",
        ),
        (|one| (one.options = patient_rank(1, 3).job("other"), 7).1, "belong to two jobs"),
    ];
    for (seed, (change, words)) in (1..).zip(changes) {
        trainers[0].options = patient_rank(0, 3).job("own");
        let version = change(&mut trainers[1]);
        let outcomes = each_at_once(&mut trainers, |rank, one| {
            one.try_publish(if rank == 1 { version } else { 7 }, Values::new(0))
        });
        outcomes.into_iter().for_each(|outcome| assert_fails(outcome, InvalidInput, words));
        if seed > 1 {
            assert_eq!(small_reader("disagreeing").pull_with(at_once().version(7)).unwrap(), 7);
        }
        trainers[1].options = patient_rank(1, 3);
        publish(&mut trainers, 7, Values::new(seed));
        small_reader("disagreeing").expect(7, Values::new(seed));
    }
}

#[test]
fn a_refusal_fails_each_rank_once_whenever_that_comes() {
    for (name, refuser) in [("refused by 0", 0), ("refused by 2", 2)] {
        let mut trainers = small_trainers::<3>(name);
        for version in 1..=3 {
            // The refuser goes straight on to its next call, and the others may come before or after.
            each_at_once(&mut trainers, |rank, one| {
                let good = one.options.clone();
                if rank == refuser {
                    one.options = good.clone().keep_float32(["unknown"]);
                }
                if (rank == refuser) == (version == 2) {
                    thread::sleep(BRIEF);
                }
                for _ in 0..version {
                    assert_fails(one.try_publish(version, Values::new(0)), InvalidInput, "unknown");
                }
                one.options = good;
                one.publish(version, Values::new(version));
            });
            small_reader(name).expect(version, Values::new(version));
        }
    }
}

#[test]
fn shards_that_have_no_layout_are_not_taken_for_replicas() {
    for (name, attempt) in [("unlaid", None), ("unlaid in an attempt", Some(0))] {
        let publish = |version, shard: fn(usize) -> f32| {
            each_at_once(&mut [(), ()], |rank, ()| {
                let filled =
                    |value, shape: &[usize]| Tensor::from_vec(vec![value; 6], shape).unwrap();
                let (matrix, mean) = (filled(shard(rank), &[2, 3]), filled(rank as f32, &[6]));
                let options = PublishOptions::new(rank, 2).wait(testkit::PATIENCE);
                let options = attempt.into_iter().fold(options, PublishOptions::attempt);
                let tensors = [("w", &matrix), ("mean", &mean)];
                Publisher::new(name, Layout::new()).publish(&client(), version, tensors, &options)
            })
        };
        let failures = publish(1, |rank| rank as f32).into_iter().filter(Result::is_err);
        let words = r#"ranks 0 and 1 each hold all of "w", but with different values"#;
        assert!(failures.map(|one| assert_fails(one, InvalidInput, words)).count() > 0);
        let layout = whole(&[("w".into(), vec![2, 3]), ("mean".into(), vec![6])]);
        assert_eq!(
            Reader::new(&client(), name, layout.clone(), DType::F32).pull().unwrap_err().kind(),
            TimedOut
        );

        assert!(publish(2, |_| 5.0).iter().all(Result::is_ok));
        for _ in 0..8 {
            let mut reader = Reader::new(&client(), name, layout.clone(), DType::F32);
            assert_eq!(reader.pull().unwrap(), 2);
            let held = ["w", "mean"].map(|name| reader.model[name].to_vec::<f32>().unwrap());
            assert_eq!(held, [[5.0; 6], [0.0; 6]]);
        }
    }
}
