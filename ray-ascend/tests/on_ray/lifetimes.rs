//! What becomes of a result's tensors when its sender is busy, or one side dies.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use ray_ascend::ray::{ErrorKind, ObjectRef, extension};
use ray_ascend::{DType, Tensors, Transport, Via, actor, remote, store_client};
use testkit::wait_until;

use crate::support::{failure, owned_objects, ray, value};
use crate::transport::{device_bytes, used_group, wait_for_file};
use crate::values::{Batch, StageHandle, batch, expected, seen, stages};

#[test]
fn a_free_does_not_wait_for_the_senders_turn() {
    let [sender] = stages(1.0);
    let idle = value(device_bytes::remote().run_in(&sender));
    let results = [sender.make(1, false), sender.via(Transport::Hccl).make(2, true)];
    let folder = tempfile::tempdir().unwrap();
    value(sender.ready());
    let blocked = wait_for_file::remote(folder.path().join("go")).run_in(&sender);
    let in_use = || {
        let objects = extension::run_at_once(owned_objects::remote(), &sender).unwrap();
        (objects, extension::run_at_once(device_bytes::remote(), &sender).unwrap() > idle)
    };
    assert_eq!(in_use(), (1, true));
    drop(results);
    wait_until("both are freed", || in_use() == (0, false));
    assert!(!blocked.is_ready());
    std::fs::write(folder.path().join("go"), "").unwrap();
}

#[test]
fn a_cancelled_reader_keeps_nothing_that_was_delivered_to_it() {
    let peers @ [sender, reader] = &stages(1.0);
    let _group = used_group("cancelled", peers);
    let in_use = || peers.each_ref().map(|peer| value(device_bytes::remote().run_in(peer)));
    let read = || reader.check(sender.via(Transport::Hccl).make(1, true), 1, true);
    let (idle, folder) = (in_use(), tempfile::tempdir().unwrap());
    let _ = wait_for_file::remote(folder.path().join("go")).run_in(reader);
    let cancelled = read();
    cancelled.cancel();
    assert_eq!(failure(cancelled).kind(), ErrorKind::Cancelled);
    std::fs::write(folder.path().join("go"), "").unwrap();
    assert!(value(read()));
    wait_until("both are freed", || in_use() == idle);
}

struct Holder(#[allow(dead_code)] ObjectRef<Batch>);

#[actor]
impl Holder {
    fn new(sender: StageHandle) -> Self {
        Self(sender.make(1, false))
    }
}

#[test]
fn a_result_is_freed_when_its_holder_dies() {
    let [sender] = stages(0.0);
    let [dying, living] = [(); 2].map(|()| Holder::remote(&sender).spawn(ray()).unwrap());
    let owned = || value(owned_objects::remote().run_in(&sender));
    wait_until("both are made", || owned() == 2);
    dying.kill().unwrap();
    wait_until("one is freed", || owned() == 1);
    thread::sleep(Duration::from_secs(7));
    assert_eq!(owned(), 1);
    drop(living);
    wait_until("the other is freed", || owned() == 0);
}

#[remote]
fn make_batch(step: u8) -> Result<Batch> {
    batch(step, false)
}

/// Both results stand for one object.
#[remote]
fn published() -> Result<Tensors> {
    static ONCE: std::sync::LazyLock<Tensors> = std::sync::LazyLock::new(|| {
        let mut draft = store_client().unwrap().allocate([("ones", DType::U8, [1 << 20])]).unwrap();
        draft.tensors_mut()[0].as_bytes_mut().unwrap().fill(1);
        Tensors::publish(draft).unwrap()
    });
    Ok(ONCE.clone())
}

/// It runs in an actor, whose client then counts only what this has adopted.
#[remote]
fn outlive(killed: StageHandle, restarted: StageHandle) -> Result<()> {
    let function = make_batch::remote(2).submit(&ray_ascend::ray::Ray::current().unwrap());
    let results = [killed.make(0, false), restarted.make(1, false), function];
    let [first, second] = [(); 2].map(|()| published::remote().run_in(&killed));
    results.iter().for_each(|one| drop(value(one.clone())));
    value(second.clone());
    killed.kill()?;
    restarted.crash()?;
    let owned = || store_client().unwrap().stats().objects_owned;
    wait_until("all are adopted", || owned() == 4);
    drop(first);

    // A lease lasts 30 seconds.
    thread::sleep(Duration::from_secs(35));
    for (step, result) in (0..).zip(results) {
        assert!(seen(&result.get()?) == expected(step, false));
    }
    assert!(value(second)["ones"].as_bytes()? == vec![1; 1 << 20]);
    wait_until("all are freed", || owned() == 0);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_result_outlives_its_sender_and_a_functions_does_too() {
    let [killed, restarted, holder] = stages(0.0);
    outlive::remote(&killed, &restarted).run_in(&holder).get().unwrap();
}
