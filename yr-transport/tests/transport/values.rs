//! Small values, by which processes find each other.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use yr_transport::{Client, Result, WorkerOptions};

use crate::support::*;

#[test]
fn a_claim_has_one_winner_among_hosts() {
    let head = worker(64);
    let other = WorkerOptions::new().size_mb(64).join(head.metastore().unwrap()).start().unwrap();
    let clients = [&head, &other].map(|worker| patient(worker).connect().unwrap());
    for round in 0..30 {
        let key = format!("claim-{round}");
        let claim = |(number, client): (usize, &Client)| {
            client.values().claim(&key, number.to_string(), testkit::PATIENCE).unwrap()
        };
        let won = thread::scope(|scope| {
            let claims = clients.iter().enumerate().map(|one| scope.spawn(move || claim(one)));
            Vec::from_iter(Vec::from_iter(claims).into_iter().map(|one| one.join().unwrap()))
        });
        assert!(won == [true, false] || won == [false, true], "{won:?}");
        assert_eq!(Vec::from_iter(clients.iter().enumerate().map(claim)), won);
    }
}

#[test]
fn a_claim_ends_by_itself_though_other_hosts_have_tried_for_it() {
    let head = worker(64);
    let other = WorkerOptions::new().size_mb(64).join(head.metastore().unwrap()).start().unwrap();
    let clients = [&head, &other].map(|worker| patient(worker).connect().unwrap());
    let keys = Vec::from_iter((0..30).map(|round| format!("claim-{round}")));
    let claim = |number: usize, key: &str| {
        clients[number].values().claim(key, number.to_string(), Duration::from_secs(2)).unwrap()
    };
    for key in &keys {
        thread::scope(|scope| [0, 1].map(|number| scope.spawn(move || claim(number, key))).len());
    }
    testkit::wait_until("every claim has ended", || {
        clients[0].values().get(&keys).unwrap().iter().all(Option::is_none)
    });
    // Nor does it last for as long as another keeps trying.
    assert!(claim(0, "lock"));
    testkit::wait_until("the lock has come free", || claim(1, "lock"));
}

#[test]
fn an_overwritten_object_is_whole_and_current_on_another_host() {
    overwrite_while_polled(|client, keys| client.values().current(keys), true);
}

#[test]
fn an_overwritten_value_is_whole_on_another_host() {
    overwrite_while_polled(|client, keys| client.values().get(keys), false);
}

type Read = fn(&Client, &[String]) -> Result<Vec<Option<Vec<u8>>>>;

fn overwrite_while_polled(read: Read, is_current: bool) {
    let head = worker(64);
    let other = WorkerOptions::new().size_mb(64).join(head.metastore().unwrap()).start().unwrap();
    let [writer, reader] = [&head, &other].map(|worker| patient(worker).connect().unwrap());
    let keys = ["polled", "missing"].map(str::to_owned);
    let write_and_read = || {
        // Above 500 kB, a value is in shared memory.
        for (round, length) in (0..60).zip([0, 100, 600_000].into_iter().cycle()) {
            let object = format!(r#"{{"{round}":"{}"}}"#, "x".repeat(length));
            writer.values().set(&keys[0], object.clone(), None).unwrap();
            let current = [Some(object.into_bytes()), None];
            assert!(read(&writer, &keys).unwrap() == current, "round {round}");
            assert!(read(&reader, &keys).unwrap() == current || !is_current, "round {round}");
        }
    };
    thread::scope(|scope| {
        let writing = Arc::new(scope.spawn(write_and_read));
        for writing in vec![writing; 3] {
            let (reader, keys) = (&reader, &keys);
            scope.spawn(move || {
                while !writing.is_finished() {
                    let polled = read(reader, &keys[..1]).unwrap().remove(0);
                    assert!(polled.is_none_or(|object| object.ends_with(br#""}"#)));
                }
            });
        }
    });
}

#[test]
#[ignore = "slow"]
fn a_value_that_arrives_after_its_timeout_is_the_one_that_was_set() {
    if testkit::role().is_none() {
        let mut test = this_test();
        test.env("MALLOC_PERTURB_", "65"); // Freed memory is overwritten.
        return assert_passes(test);
    }
    let worker = worker(64);
    let (client, pid) = (hasty(&worker), worker.stats().pid.unwrap());
    // Together, they are more than a socket holds.
    let (keys, value) =
        (Vec::from_iter((0..64).map(|key| format!("late-{key}"))), "v".repeat(100_000));
    let set = |key: &str| client.values().set(key, value.clone(), None);
    keys.iter().for_each(|key| testkit::wait_until("it is set in time", || set(key).is_ok()));
    testkit::freeze(pid);
    thread::scope(|scope| keys.iter().for_each(|key| drop(scope.spawn(|| set(key).unwrap_err()))));
    // The datasystem's own calls end a little after ours.
    thread::sleep(TIMEOUT);
    testkit::thaw(pid);
    testkit::wait_until("a later request is through", || set("last").is_ok());

    // The worker may drop a late request, and with it the key.
    let found = patient(&worker).connect().unwrap().values().get(&keys).unwrap();
    let found = Vec::from_iter(found.into_iter().flatten());
    assert!(!found.is_empty() && found.iter().all(|one| one[..] == *value.as_bytes()));
}
