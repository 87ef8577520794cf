use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process;

use ray_actor::{ActorHandle, Error, ErrorKind, ObjectRef, remote};
use testkit::PATIENCE;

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
    assert_fails(
        &failed,
        ErrorKind::Failed,
        "invalid digit found in string (in actors::support::Counter::parse)",
    );
    assert_fails(&counter.borrowed_error(), ErrorKind::Failed, "poisoned");
    assert_fails(&counter.boxed_error(), ErrorKind::Failed, "boxed");
    assert_fails(&counter.explode(), ErrorKind::Panicked, "the fuse blew");
    assert_fails(&counter.add(&failed), ErrorKind::ArgumentFailed, "invalid digit");
    assert_eq!(counter.add(1).get().unwrap(), 2);
}

#[test]
fn a_failed_constructor_fails_every_call_with_its_text() {
    let counter = Counter::remote(-3).spawn(ray()).unwrap();
    assert_fails(
        &counter.add(1),
        ErrorKind::Failed,
        "-3 is negative (in actors::support::Counter::new",
    );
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
    counter.ready().get().unwrap();
    assert_eq!(counter.add(2).get().unwrap(), 7);
    assert_eq!(counter.status().unwrap().restarts, 1);
}

#[test]
fn ready_waits_for_each_restart_and_fails_after_the_last() {
    let counter = Counter::remote(5).max_restarts(8).spawn(ray()).unwrap();
    for restarts in 1..=8 {
        assert_eq!(counter.add(1).get().unwrap(), 6);
        match restarts % 2 {
            0 => counter.crash().unwrap(),
            _ => testkit::signal(counter.status().unwrap().pid.unwrap(), libc::SIGKILL),
        }
        counter.ready().get_timeout(PATIENCE).unwrap();
        assert_eq!(counter.status().unwrap().restarts, restarts);
    }
    counter.crash().unwrap();
    assert_eq!(counter.ready().get_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::ActorDied);
}

#[derive(Debug, thiserror::Error)]
#[error("cannot load the rate: {0}")]
struct Repeats(#[source] std::num::ParseIntError);

#[remote]
fn load(way: &str) -> anyhow::Result<i64> {
    let error = anyhow::Error::from(Repeats("x".parse::<i64>().unwrap_err()));
    match way {
        "here" => Err(error.context("no \0 start")),
        _ => Ok(load::remote("here").submit(&ray_actor::Ray::current().unwrap()).get()?),
    }
}

#[test]
fn a_remote_error_keeps_its_sources_and_has_its_root_cause_first_and_once() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    let error = counter.add(load::remote("here").submit(ray())).get().unwrap_err();
    assert_eq!(
        error.to_string(),
        "invalid digit found in string; cannot load the rate; no \0 start (in \
         actors::failures::load, in argument 1, in actors::support::Counter::add)"
    );
    let sources: Vec<_> = anyhow::Chain::new(&error).skip(1).map(ToString::to_string).collect();
    let root = "invalid digit found in string";
    assert_eq!(sources, [&format!("cannot load the rate: {root}"), root]);

    let nested = load::remote("elsewhere").submit(ray()).get().unwrap_err().to_string();
    assert!(nested.starts_with(root) && nested.matches(root).count() == 1, "{nested}");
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
