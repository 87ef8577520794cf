//! Processes that are killed or frozen halfway. Each child has its tensors on a simulated NPU,
//! whose injected faults stop it in the middle of its copies.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use ascend_tensor::DType;
use testkit::{ForeignWorker, Process, freeze, hear, kill, role, say, thaw, wait_until};
use yr_transport::ErrorKind::{Expired, StoreFull, WorkerUnavailable};
use yr_transport::{Client, ClientOptions};

use crate::support::*;

/// 16 MiB in bfloat16.
fn checkpoint() -> Vec<(String, Vec<usize>)> {
    matrices(4, [1024, 2048])
}

fn trainers(client: &Client, name: &str) -> [Trainer; 2] {
    Trainer::all(client, name, &checkpoint())
}

fn reader(client: &Client, name: &str) -> Reader {
    Reader::new(client, name, whole(&checkpoint()), DType::BF16)
}

fn child(store: SocketAddr) -> Process {
    child_as(&store.to_string())
}

/// Runs `work`, which hangs in this call of `function` until the parent says to go on.
fn interrupted<T>(function: &'static str, copy: u64, work: impl FnOnce() -> T) -> T {
    let before = ascend_sim::calls(function);
    ascend_sim::inject(&format!("{function}@{copy}=hang")).unwrap();
    thread::spawn(move || {
        wait_until("the copy hangs", || ascend_sim::calls(function) >= before + copy);
        say("halfway");
        hear();
        ascend_sim::clear_faults();
    });
    work()
}

/// Rank 1 publishes version 1, and stops in the middle of version 2.
fn act_as_trainer(address: &str, name: &str) {
    let options =
        ClientOptions::new(address).timeout(testkit::PATIENCE).lease(Duration::from_secs(8));
    let [_, trainer] = trainers(&options.connect().unwrap(), name);
    let mut trainer = Trainer { device: Some(npu()), ..trainer };
    trainer.publish(1, Values::new(1));
    say(format!("{:?}", interrupted("aclnnCast", 2, || trainer.try_publish(2, Values::new(20)))));
}

#[test]
fn a_trainer_that_is_killed_in_mid_publish_leaves_the_last_version_and_can_publish_again() {
    if let Some(address) = role() {
        return act_as_trainer(&address, "killed");
    }
    let (client, mut doomed) = (client(), child(STORE.address()));
    let [mut survivor, restarted] = trainers(&client, "killed");
    survivor.publish(1, Values::new(1));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| survivor.try_publish(2, Values::new(20)));
        assert_eq!(doomed.hear(), "halfway");
        kill(doomed.id());
        assert_fails(waiting.join().unwrap(), WorkerUnavailable, "rank 1 died");
    });
    reader(&client, "killed").expect(1, Values::new(1));

    let given_up = newest_object(&client, "killed", 0);
    publish(&mut [survivor, restarted], 2, Values::new(21));
    reader(&client, "killed").expect(2, Values::new(21));
    assert!(!client.contains(&given_up).unwrap());
}

#[test]
fn a_frozen_trainer_that_was_replaced_gives_up_when_it_thaws() {
    if let Some(address) = role() {
        return act_as_trainer(&address, "replaced");
    }
    let (client, mut frozen) = (client(), child(STORE.address()));
    let mut successors = trainers(&client, "replaced");
    successors[0].publish(1, Values::new(1));
    thread::scope(|scope| {
        let waiting = scope.spawn(|| successors[0].try_publish(2, Values::new(20)));
        assert_eq!(frozen.hear(), "halfway");
        freeze(frozen.id());
        assert_fails(waiting.join().unwrap(), WorkerUnavailable, "rank 1 died, was frozen");
    });
    publish(&mut successors, 2, Values::new(21));
    thaw(frozen.id());
    frozen.say("go on");
    assert!(frozen.hear().contains("taken this rank over"));
    reader(&client, "replaced").expect(2, Values::new(21));
}

#[test]
fn a_version_outlasts_its_trainers_and_their_leases() {
    let store = store(128);
    let brief =
        ClientOptions::new(store.address()).lease(Duration::from_secs(3)).connect().unwrap();
    publish(&mut trainers(&brief, "left"), 1, Values::new(1));
    drop(brief);
    thread::sleep(Duration::from_secs(5));
    reader(&connect(store.address()), "left").expect(1, Values::new(1));
}

fn act_as_worker(address: &str, name: &str) {
    let mut reader = reader(&connect(address), name).on(Some(npu()));
    let version = interrupted("aclrtMemcpyAsync", 1, || reader.pull()).unwrap();
    say(format!("{version} {}", reader.holds(Values::new(version))));
}

#[test]
fn a_version_that_is_freed_under_a_slow_worker_still_arrives_whole() {
    if let Some(address) = role() {
        return act_as_worker(&address, "slow");
    }
    let store = store(96);
    let mut trainers = trainers(&connect(store.address()), "slow");
    publish(&mut trainers, 1, Values::new(1));
    let mut worker = child(store.address());
    assert_eq!(worker.hear(), "halfway");
    (2..=7).for_each(|version| publish(&mut trainers, version, Values::new(version)));
    worker.say("go on");
    assert_eq!(worker.hear(), "1 true");
}

#[test]
fn a_worker_that_is_frozen_until_the_store_reuses_its_memory_starts_over() {
    if let Some(address) = role() {
        return act_as_worker(&address, "frozen");
    }
    let starts_over_after = |seconds| {
        let store = ForeignWorker::start(96, &["--client_dead_timeout_s=8"]);
        let mut trainers = trainers(&connect(store.address()), "frozen");
        publish(&mut trainers, 1, Values::new(1));
        let mut worker = child(store.address());
        assert_eq!(worker.hear(), "halfway");
        freeze(worker.id());
        thread::sleep(Duration::from_secs(seconds));
        (2..=7).for_each(|version| publish(&mut trainers, version, Values::new(version)));
        thaw(worker.id());
        worker.say("go on");
        let pulled = worker.hear();
        assert!(pulled == "7 true" || pulled == "1 true", "{pulled}");
        pulled == "7 true"
    };
    // The store does not say when it has given a client up, and on a loaded machine that is late.
    assert!([12, 24, 48].into_iter().any(starts_over_after));
}

#[test]
fn a_full_store_or_a_lost_part_is_reported_and_harms_nothing() {
    let store = store(28);
    let client =
        ClientOptions::new(store.address()).timeout(Duration::from_secs(5)).connect().unwrap();
    let [mut trainer] = Trainer::all(&client, "full", &checkpoint());
    trainer.publish(1, Values::new(1));
    assert_fails(
        trainer.try_publish(2, Values::new(2)),
        StoreFull,
        "For 2 versions it needs 104 MiB",
    );
    reader(&client, "full").expect(1, Values::new(1));

    client
        .delete(&handle(&record(&client, "full", 0).unwrap()["parts"][0]["part"]["object"]))
        .unwrap();
    let mut late = reader(&client, "full");
    assert_fails(late.pull(), Expired, "is not in the store");
    assert_eq!(late.puller.stats().writes, 0);
}
