//! What reaches an actor without waiting for its turn.

use ray_actor::{ActorState, ErrorKind, ObjectRef, remote};
use testkit::{PATIENCE, wait_until};

use crate::support::{Counter, Gate, ray};

#[track_caller]
fn assert_cancelled<T: ray_actor::Value + std::fmt::Debug>(call: &ObjectRef<T>) {
    assert_eq!(call.get_timeout(PATIENCE).unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_queued_call_is_cancelled_at_once_and_a_running_one_is_not() {
    let [counter, other] = [0, 0].map(|start| Counter::remote(start).spawn(ray()).unwrap());
    let (gate, running) = Gate::block(&counter);
    let [first, cancelled, last] = [1, 10, 100].map(|amount| counter.add(amount));
    let reader = other.add(&cancelled);
    cancelled.cancel();
    running.cancel();
    assert!(cancelled.is_ready());
    assert_cancelled(&cancelled);
    assert!(!running.is_ready());

    gate.open();
    running.get().unwrap();
    assert_eq!([first.get().unwrap(), last.get().unwrap()], [1, 101]);
    assert_eq!(reader.get().unwrap_err().kind(), ErrorKind::ArgumentFailed);
    last.cancel();
    assert_eq!(last.get().unwrap(), 101);
}

#[test]
fn a_cancelled_call_does_not_run_after_a_restart() {
    let source = Counter::remote(0).spawn(ray()).unwrap();
    let counter = Counter::remote(0).max_restarts(1).spawn(ray()).unwrap();
    assert_eq!(counter.add(0).get().unwrap(), 0);
    let (gate, _) = Gate::block(&source);
    let call = counter.add(source.add(5));
    call.cancel();
    assert_cancelled(&call);
    counter.crash().unwrap();
    wait_until("the restart", || counter.status().unwrap().state == ActorState::Alive);
    gate.open();
    counter.ready().get().unwrap();
    assert_eq!(counter.add(1).get().unwrap(), 1);
}

#[remote]
fn touch(file: std::path::PathBuf, _after: i64) {
    std::fs::write(file, "").unwrap();
}

#[test]
fn a_call_is_cancelled_before_its_actor_starts_and_so_is_a_function() {
    let source = Counter::remote(0).spawn(ray()).unwrap();
    let (gate, _) = Gate::block(&source);
    let (start, folder) = (source.add(5), tempfile::tempdir().unwrap());
    let late = Counter::remote(&start).spawn(ray()).unwrap();
    let (call, function) =
        (late.add(10), touch::remote(folder.path().join("ran"), &start).submit(ray()));
    call.cancel();
    function.cancel();
    assert!(late.waiting_for().unwrap_err().to_string().contains("has not started"));

    gate.open();
    assert_cancelled(&call);
    assert_cancelled(&function);
    assert_eq!(late.add(1).get().unwrap(), 6);
    assert!(!folder.path().join("ran").exists());
}

#[test]
fn a_blocked_actor_says_what_it_waits_for() {
    let [asker, blocked] = [0, 0].map(|start| Counter::remote(start).spawn(ray()).unwrap());
    asker.ready().get().unwrap();
    let (gate, _) = Gate::block(&blocked);
    let asked = asker.add_to(&blocked, 1);
    let waits = || asker.waiting_for().unwrap().into_iter().map(|one| one.what).collect::<Vec<_>>();
    let expected = [
        "its own call of actors::support::Counter::add_to to end",
        "the result of actors::support::Counter::add",
    ];
    wait_until("it waits for the other", || waits() == expected);
    gate.open();
    assert_eq!(asked.get().unwrap(), 1);
    assert_eq!(waits(), [""; 0]);
}
