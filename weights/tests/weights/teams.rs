//! The workers of one engine, which must end on one version.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use ascend_tensor::DType;
use ray_ascend_weights::{Layout, PullOptions};
use yr_transport::ErrorKind::{InvalidInput, TimedOut};

use crate::support::*;

fn engine<const N: usize>(name: &str) -> [Reader; N] {
    let layout = |rank| small_llama().vllm(rank, N).unwrap();
    std::array::from_fn(|rank| Reader::new(&client(), name, layout(rank), DType::BF16))
}

fn trainer(name: &str) -> [Trainer; 1] {
    Trainer::all(&client(), name, &small_llama().checkpoint())
}

#[test]
fn a_team_takes_one_version_while_the_trainer_publishes_back_to_back() {
    let (mut trainer, mut workers) = (trainer("agreed"), engine::<4>("agreed"));
    let is_done = AtomicBool::new(false);
    let rounds = thread::scope(|scope| {
        scope.spawn(|| {
            let versions = (1..).take_while(|_| !is_done.load(Ordering::Relaxed));
            versions.for_each(|version| publish(&mut trainer, version, Values::new(version)));
        });
        let round = |_| {
            each_at_once(&mut workers, |rank, worker| {
                thread::sleep(Duration::from_millis(10) * rank as u32);
                let pulled = worker.pull_with(patiently().team("engine", rank, 4));
                pulled.map(|version| (version, worker.holds(Values::new(version))))
            })
        };
        let rounds = Vec::from_iter((0..25).map(round));
        is_done.store(true, Ordering::Relaxed);
        rounds
    });
    let versions = Vec::from_iter(rounds.into_iter().map(|round| {
        let round = Vec::from_iter(round.into_iter().map(Result::unwrap));
        assert_eq!(round, [(round[0].0, true); 4]);
        round[0].0
    }));
    assert!(versions.is_sorted() && versions[0] < versions[24], "{versions:?}");
}

#[test]
fn a_part_of_a_model_may_not_take_the_newest_by_itself() {
    publish(&mut trainer("alone"), 1, Values::new(1));
    let stage = small_llama().stage(1..2).unwrap();
    for (layout, words) in [
        (small_llama().vllm(0, 2), "holds only the slice"),
        (stage.vllm(0, 1), r#" but not "model.layers.0."#),
    ] {
        let mut worker = Reader::new(&client(), "alone", layout.unwrap(), DType::BF16);
        for words in [words, "Give them all one `team`"] {
            assert_fails(worker.pull_with(PullOptions::new()), InvalidInput, words);
        }
        assert_eq!(worker.puller.stats().writes, 0);
        assert_eq!(worker.pull_with(PullOptions::new().version(1)).unwrap(), 1);
        assert!(worker.holds(Values::new(1)));
    }
    // One that merely does without some tensors is no stage.
    let mut layout = small_llama().vllm(0, 1).unwrap();
    layout.remove("model.norm.weight");
    let mut worker = Reader::new(&client(), "alone", layout, DType::BF16);
    assert_eq!(worker.pull_with(PullOptions::new()).unwrap(), 1);
    assert!(worker.holds(Values::new(1)));
}

#[test]
fn a_team_fails_as_a_whole_before_any_worker_writes() {
    let (mut trainer, mut workers) = (trainer("failing"), engine::<2>("failing"));
    let pull = |rank, worker: &mut Reader| worker.pull_with(patiently().team("engine", rank, 2));
    publish(&mut trainer, 1, Values::new(1));
    assert!(each_at_once(&mut workers, pull).iter().all(Result::is_ok));
    publish(&mut trainer, 2, Values::new(2));

    let brief = PullOptions::new().wait(Duration::from_millis(300)).team("engine", 0, 2);
    assert_fails(workers[0].pull_with(brief), TimedOut, "ranks [1] of 2 did not come");
    // One is found only in the plan, and the other before the worker looks at the store.
    let name = "model.norm.weight";
    let right = workers[1].model[name].duplicate().unwrap();
    for (wrong, words) in
        [(right.cast(DType::F32), "comes as bfloat16"), (right.narrow(0, 0..1), "[1]")]
    {
        workers[1].model.insert(name.into(), wrong.unwrap());
        let outcomes = each_at_once(&mut workers, pull);
        outcomes.into_iter().for_each(|outcome| assert_fails(outcome, InvalidInput, words));
        assert!(workers[0].holds(Values::new(1)) && workers[0].puller.version() == Some(1));
    }
    workers[1].model.insert(name.into(), right);
    assert!(each_at_once(&mut workers, pull).into_iter().all(|pulled| pulled.unwrap() == 2));
    assert!(workers.iter().all(|worker| worker.holds(Values::new(2))));
}

#[test]
fn a_team_waits_for_the_trainers_and_says_so() {
    let mut workers = engine::<2>("early");
    let pull = |wait| {
        move |rank, worker: &mut Reader| {
            worker.pull_with(PullOptions::new().team("e", rank, 2).wait(wait))
        }
    };
    for outcome in each_at_once(&mut workers, pull(Duration::from_secs(3))) {
        assert_fails(outcome, TimedOut, "published nothing");
    }
    thread::scope(|scope| {
        let waiting = scope.spawn(|| each_at_once(&mut workers, pull(testkit::PATIENCE)));
        publish(&mut trainer("early"), 4, Values::new(4));
        assert!(waiting.join().unwrap().into_iter().all(|pulled| pulled.unwrap() == 4));
    });
    assert!(workers.iter().all(|worker| worker.holds(Values::new(4))));
    let mut lost = Reader::new(&client(), "early", Layout::new(), DType::BF16);
    assert_fails(lost.pull_with(patiently().team("e", 2, 2)), InvalidInput, "no rank 2 among 2");
}
