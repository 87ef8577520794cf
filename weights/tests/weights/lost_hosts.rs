//! What a pull gives after a trainer's host is lost, or the store's head is restarted.

use std::time::{Duration, Instant};

use ascend_tensor::DType;
use testkit::{ForeignWorker, freeze, signal, thaw, wait_until};
use yr_transport::{Client, ClientOptions, ErrorKind, Worker, WorkerOptions};

use crate::support::*;

fn hasty(address: impl ToString) -> Client {
    ClientOptions::new(address).timeout(Duration::from_secs(5)).connect().unwrap()
}

fn trainer(client: &Client) -> Trainer {
    let [trainer] = Trainer::all(client, "lost", &matrices(1, [512, 512]));
    trainer
}

fn reader(client: &Client) -> Reader {
    Reader::new(client, "lost", whole(&matrices(1, [512, 512])), DType::BF16)
}

fn publish_soon(trainer: &mut Trainer, version: u64) {
    wait_until("it is published", || trainer.try_publish(version, Values::new(version)).is_ok());
}

/// Pulls may fail for a while, but give no other version.
#[track_caller]
fn expect_soon(reader: &mut Reader, version: u64) {
    wait_until("a pull succeeds", || reader.pull().is_ok());
    assert!(reader.puller.version() == Some(version) && reader.holds(Values::new(version)));
}

fn restart(head: &Worker, restarts: u64) {
    signal(head.stats().pid.unwrap(), libc::SIGKILL);
    let is_back = || head.stats().restarts == restarts && head.stats().pid.is_some();
    wait_until("the head is back", is_back);
}

#[test]
#[ignore = "slow"]
fn a_pull_names_the_host_of_a_frozen_trainer() {
    let head = store(128);
    let joined = store_beside(&head, 128);
    let (mut trainer, mut reader) =
        (trainer(&connect(joined.address())), reader(&hasty(head.address())));
    trainer.publish(1, Values::new(1));
    reader.expect(1, Values::new(1));

    freeze(joined.stats().pid.unwrap());
    let outcome = reader.pull();
    thaw(joined.stats().pid.unwrap());
    assert_eq!(outcome.as_ref().unwrap_err().worker(), Some(joined.address()));
    assert_fails(outcome, ErrorKind::WorkerUnavailable, &joined.address().to_string());
    assert!(reader.holds(Values::new(1)));

    publish_soon(&mut trainer, 2);
    expect_soon(&mut reader, 2);
}

#[test]
#[ignore = "slow"]
fn a_trainer_goes_on_from_a_host_that_joined_after_its_old_one_was_given_up() {
    let head = store(128);
    let join = || WorkerOptions::new().size_mb(128).join(head.metastore().unwrap()).start();
    let (lost, on_head) = (join().unwrap(), hasty(head.address()));
    let (on_lost, keys) = (connect(lost.address()), ["sign".to_owned()]);
    on_lost.values().set(&keys[0], "{}".into(), None).unwrap();
    trainer(&on_lost).publish(1, Values::new(1));

    freeze(lost.stats().pid.unwrap());
    let is_given_up = || on_head.values().current(&keys).is_ok_and(|found| found == [None]);
    wait_until("the cluster has given up on it", is_given_up);
    let new = join().unwrap();
    // Each read of what the lost host wrote must not take half of this client's long timeout.
    let patient = connect(new.address()).with_deadline(Instant::now() + testkit::PATIENCE / 2);
    let outcome = trainer(&patient).try_publish(2, Values::new(2));
    signal(lost.stats().pid.unwrap(), libc::SIGKILL);
    outcome.unwrap();
    reader(&on_head).expect(2, Values::new(2));
}

/// Such workers keep copies of what they read, and are not restarted with the head.
#[test]
#[ignore = "slow"]
fn workers_that_others_started_give_nothing_stale_after_the_heads_restart() {
    let head = store(128);
    let workers = [(); 2].map(|()| ForeignWorker::join(128, head.metastore().unwrap(), &[]));
    let [near, far] = workers.each_ref().map(|worker| hasty(worker.address()));
    let (mut first, mut readers) = (trainer(&near), [&near, &far].map(reader));
    first.publish(1, Values::new(1));
    for reader in &mut readers {
        reader.expect(1, Values::new(1));
    }

    restart(&head, 1);
    publish_soon(&mut first, 2);
    readers.iter_mut().for_each(|reader| expect_soon(reader, 2));

    // The trainer's old host keeps what was written through it.
    drop(first);
    restart(&head, 2);
    publish_soon(&mut trainer(&hasty(head.address())), 3);
    expect_soon(&mut readers[1], 3);
    let advice = format!("{} has outlived a restart", workers[0].address());
    wait_until("the pull says why", || {
        readers[0].pull().unwrap_err().to_string().contains(&advice)
    });
    assert_fails(readers[0].pull_with(patiently()), ErrorKind::WorkerUnavailable, &advice);

    publish_soon(&mut trainer(&near), 4);
    readers.iter_mut().for_each(|reader| expect_soon(reader, 4));
}
