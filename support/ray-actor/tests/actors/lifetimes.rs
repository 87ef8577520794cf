use std::time::Duration;

use ray_actor::{ActorState, ErrorKind};
use testkit::{PATIENCE, wait_until};

use crate::support::{Counter, ray};

#[test]
fn an_actor_ends_with_its_handle_once_its_calls_have_run() {
    let counter = Counter::remote(3).spawn(ray()).unwrap();
    let (id, pending) = (counter.id(), counter.sleep(Duration::from_millis(500)));
    drop(counter);
    assert_eq!(pending.get().unwrap(), 3);
    wait_until("the actor's end", || ray().actor_status(id).unwrap().state == ActorState::Dead);
}

#[test]
fn a_killed_actor_fails_its_running_call_and_stays_dead() {
    let counter = Counter::remote(0).max_restarts(3).spawn(ray()).unwrap();
    counter.ready().get().unwrap();
    let running = counter.sleep(PATIENCE);
    counter.kill().unwrap();
    assert_eq!(running.get().unwrap_err().kind(), ErrorKind::ActorDied);
    wait_until("the actor's end", || counter.status().unwrap().state == ActorState::Dead);
}
