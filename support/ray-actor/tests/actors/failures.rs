use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process;

use ray_actor::{ActorHandle, Error, ErrorKind, ObjectRef, remote};
use testkit::{PATIENCE, wait_until};

use crate::support::{Counter, ray};

#[track_caller]
fn assert_fails(result: &ObjectRef<i64>, kind: ErrorKind, text: &str) {
    let error: Error = result.get_timeout(PATIENCE).unwrap_err();
    let message = error.to_string();
    assert!(error.kind() == kind && message.contains(text), "{error:?}");
    assert!(
        message.chars().all(|c| c.is_whitespace() || !c.is_control() && c != '\u{fffd}'),
        "{message:?}"
    );
}

#[test]
fn errors_and_panics_are_typed_and_the_actor_survives() {
    let counter = Counter::remote(1).spawn(ray()).unwrap();
    let failed = counter.parse("x");
    assert_fails(&failed, ErrorKind::Failed, "Counter::parse: invalid digit");
    assert_fails(&counter.explode(), ErrorKind::Panicked, "the fuse blew");
    assert_fails(&counter.add(&failed), ErrorKind::ArgumentFailed, "invalid digit");
    assert_eq!(counter.add(1).get().unwrap(), 2);
}

#[test]
fn a_failed_constructor_fails_every_call_with_its_text() {
    let counter = Counter::remote(-3).spawn(ray()).unwrap();
    assert_fails(&counter.add(1), ErrorKind::Failed, "Counter::new: -3 is negative");
    assert_eq!(counter.ready().get().unwrap_err().kind(), ErrorKind::Failed);
}

#[test]
fn a_dead_actor_fails_its_calls_and_those_that_take_them() {
    let (doomed, other) =
        (Counter::remote(1).spawn(ray()).unwrap(), Counter::remote(1).spawn(ray()).unwrap());
    let lost = doomed.abort();
    assert_fails(&lost, ErrorKind::ActorDied, "died");
    assert_fails(&other.add(&lost), ErrorKind::ArgumentFailed, "died");
    assert_fails(&doomed.add(1), ErrorKind::ActorDied, "died");
    assert_eq!(other.add(1).get().unwrap(), 2);
}

#[remote]
fn die(runs: &Path) -> i64 {
    File::options().append(true).open(runs).unwrap().write_all(b"x").unwrap();
    testkit::signal(process::id(), libc::SIGKILL);
    unreachable!()
}

#[test]
fn a_function_whose_process_dies_is_tried_once_more() {
    let runs = tempfile::NamedTempFile::new().unwrap();
    assert_fails(&die::remote(runs.path()).submit(ray()), ErrorKind::ActorDied, "die");
    assert_eq!(fs::read(runs).unwrap(), b"xx");
}

#[test]
fn a_call_in_flight_fails_when_its_actor_restarts() {
    let counter = Counter::remote(5).max_restarts(1).spawn(ray()).unwrap();
    assert_eq!(counter.add(1).get().unwrap(), 6);
    assert_fails(&counter.abort(), ErrorKind::ActorDied, "Counter::abort");
    wait_until("the restart", || counter.ready().get().is_ok());
    assert_eq!(counter.add(2).get().unwrap(), 7);
    assert_eq!(counter.status().unwrap().restarts, 1);
}

#[test]
fn a_full_store_refuses_a_put_and_dropped_refs_make_room() {
    let value = "x".repeat(50_000_000);
    let mut held = Vec::new();
    let refusal = loop {
        match ray().put(&value) {
            Ok(stored) => held.push(stored),
            Err(error) => break error,
        }
    };
    assert_eq!((refusal.kind(), held.len()), (ErrorKind::StoreFull, 4));
    drop(held);
    for _ in 0..8 {
        assert!(ray().put(&value).unwrap().get().unwrap() == value);
    }
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    for _ in 0..8 {
        assert!(counter.repeat("x", value.len()).get_timeout(PATIENCE).unwrap() == value);
    }
}

#[test]
fn bytes_that_are_no_handle_are_refused() {
    ray();
    let error = serde_json::from_str::<ActorHandle>("[10, 1, 7]").unwrap_err();
    assert!(error.to_string().contains("no actor id"), "{error}");
}
