//! When objects go, and what stays valid afterwards.

use std::fs;
use std::time::{Duration, Instant};

use testkit::{signal, wait_until};
use yr_transport::{Client, ErrorKind, Format, Handle, PutOptions, Worker, WorkerOptions};

use crate::peer::{LEASE, Order, Peer};
use crate::support::*;

fn wait_until_gone(client: &Client, handle: &Handle) {
    wait_until("the object is gone", || !client.contains(handle).unwrap());
}

/// Overwrites all of a 64 MiB store that is free.
fn churn(client: &Client) {
    let tensors = patterns(99, 1, 6 * MIB);
    for _ in 0..4 {
        let owners: Vec<_> = (0..5).map(|_| client.put(&tensors).unwrap()).collect();
        owners.into_iter().for_each(|owner| owner.release().unwrap());
    }
}

#[test]
fn an_object_goes_with_its_owner_or_when_deleted() {
    let (client, tensors) = (client(), patterns(1, 2, MIB));
    let [released, dropped, deleted] = [(); 3].map(|()| client.put(&tensors).unwrap());
    let handles = [&released, &dropped, &deleted].map(|owner| owner.handle().clone());
    assert!(handles.iter().all(|handle| client.contains(handle).unwrap()));

    released.release().unwrap();
    client.delete(&handles[2]).unwrap();
    drop(dropped);
    wait_until_gone(&client, &handles[1]);
    for handle in &handles {
        assert_fails(client.get(handle), ErrorKind::Expired, "was released");
        client.delete(handle).unwrap();
    }
    assert_fails(deleted.detach(Duration::MAX), ErrorKind::Expired, "gone");
}

#[test]
fn an_object_that_lost_a_part_is_not_given_in_part() {
    let client = client();
    let owner = client.put(&patterns(2, 2, 40 * MIB)).unwrap();
    let id = serde_json::to_value(owner.handle()).unwrap()["id"].as_str().unwrap().to_owned();
    let last_segment = serde_json::json!({ "keys": [format!("ra-{id}-2")] });
    client.delete(&serde_json::from_value(last_segment).unwrap()).unwrap();

    assert!(!client.contains(owner.handle()).unwrap());
    assert_fails(client.get(owner.handle()), ErrorKind::Expired, &format!("{id}-2"));

    let options = PutOptions::new().format(Format::Upstream);
    let owner = client.put_with(&patterns(2, 3, 9), &options).unwrap();
    let key = serde_json::to_value(owner.handle()).unwrap()["keys"]["1"].take();
    client.delete(&serde_json::from_value(serde_json::json!({ "keys": [key] })).unwrap()).unwrap();
    assert_fails(client.get(owner.handle()), ErrorKind::Expired, key.as_str().unwrap());
}

#[test]
fn a_lease_is_renewed_until_its_owner_is_killed() {
    let (client, mut peer) = (client(), Peer::start(SHARED.address()));
    let handle = peer.put((3, 2, MIB));
    let upstream = peer.ask(Order::PutUpstream((3, 2, MIB))).unwrap().unwrap();
    // A deleted key among the peer's must not stop the others' renewal.
    client.delete(&peer.put((3, 1, MIB))).unwrap();
    let clock = client.put(&patterns(0, 1, MIB)).unwrap().detach(LEASE * 2).unwrap();
    let for_good = patient(&SHARED).lease(LEASE).connect().unwrap().put(&patterns(4, 1, MIB));
    let for_good = for_good.unwrap().detach(Duration::MAX).unwrap();

    wait_until_gone(&client, &clock);
    for handle in [&handle, &upstream] {
        assert_same(client.get(handle).unwrap().as_slice(), &patterns(3, 2, MIB));
    }
    drop(peer);
    wait_until_gone(&client, &handle);
    wait_until_gone(&client, &upstream);
    assert_same(client.get(&for_good).unwrap().as_slice(), &patterns(4, 1, MIB));
}

#[test]
fn a_time_to_live_ends_no_sooner_than_stated_and_zero_is_not_for_ever() {
    let (client, start) = (client(), Instant::now());
    let detach = |ttl| client.put(&patterns(5, 1, MIB)).unwrap().detach(ttl).unwrap();
    let (brief, longer) = (detach(Duration::ZERO), detach(Duration::from_millis(2500)));
    wait_until_gone(&client, &longer);
    assert!(start.elapsed() >= Duration::from_millis(2500));
    assert_fails(client.get(&brief), ErrorKind::Expired, "time to live");
}

#[test]
fn a_held_tensor_outlasts_its_object_its_client_and_its_worker() {
    let worker = worker(64);
    let (sender, tensors) = (patient(&worker).connect().unwrap(), patterns(6, 3, 2 * MIB));
    let owner = sender.put(&tensors).unwrap();
    let held = patient(&worker).connect().unwrap().get(owner.handle()).unwrap().into_vec();
    owner.release().unwrap();
    // A small draft lies in the client's heap, and a large one in the store.
    let drafted = [patterns(7, 1, 2 * MIB), patterns(8, 1, 1000)].concat();
    let kept = drafted.iter().flat_map(|source| {
        let client = patient(&worker).connect().unwrap();
        let mut draft = client.allocate([("0", source.dtype(), source.shape())]).unwrap();
        draft.tensors_mut()[0].copy_from(source).unwrap();
        let (owner, kept) = draft.publish_and_keep().unwrap();
        owner.release().unwrap();
        kept.into_vec()
    });
    let held: Vec<_> = held.into_iter().chain(kept).collect();
    let tensors = [tensors, drafted].concat();
    assert!(!held.iter().any(|tensor| tensor.is_writable()));
    churn(&sender);
    assert_same(&held, &tensors);

    signal(worker.stats().pid.unwrap(), libc::SIGKILL);
    wait_for_restart(&worker, 1);
    churn(&patient(&worker).connect().unwrap());
    assert_same(&held, &tensors);
    drop(worker);
    assert_same(&held, &tensors);
}

#[test]
fn a_sender_and_a_reader_killed_mid_transfer_leave_the_store_empty() {
    let options = WorkerOptions::new().size_mb(128).arguments(["--client_dead_timeout_s", "8"]);
    let worker = options.start().unwrap();
    let [mut sender, mut reader] = [(); 2].map(|()| Peer::start(worker.address()));
    let handle = sender.put((7, 6, 4 * MIB));
    reader.get(&handle, (7, 6, 4 * MIB)).unwrap();
    reader.ask(Order::GetForEver(handle.clone())).unwrap();
    sender.ask(Order::Allocate(24 * MIB)).unwrap();
    sender.ask(Order::PutForEver((8, 6, 4 * MIB))).unwrap();

    drop(reader);
    let client = hasty(&worker);
    assert_same(client.get(&handle).unwrap().as_slice(), &patterns(7, 6, 4 * MIB));
    drop(sender);
    wait_until("the whole store is free", || fill_store(&client, 112).is_ok());
}

#[test]
#[ignore = "slow"]
fn ten_thousand_cycles_leave_the_store_and_the_process_flat() {
    if testkit::role().is_none() {
        let (logs, mut command) = (tempfile::tempdir().unwrap(), this_test());
        command.env("DATASYSTEM_CLIENT_LOG_DIR", logs.path());
        assert_passes(command);
        return assert!(bytes_under(logs.path()) < 4096);
    }
    // The cycles move 5 GiB through it.
    let worker = worker(64);
    let (sender, reader) =
        (patient(&worker).connect().unwrap(), patient(&worker).connect().unwrap());
    let cycles = |count: usize| {
        let run = |seed| {
            // One size goes through shared memory, and the other through a socket.
            let contents = [patterns(seed, 4, 250_000), patterns(seed, 2, 10_000)];
            for tensors in contents.iter().cycle().take(count / 4) {
                let owner = sender.put(tensors).unwrap();
                assert_same(reader.get(owner.handle()).unwrap().as_slice(), tensors);
                owner.release().unwrap();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || run(seed)))));
        Usage::of(&worker)
    };
    let (before, after) = (cycles(1000), cycles(10_000));
    assert!(after.store < before.store + 16 * MIB, "{before:?} {after:?}");
    assert!(after.heap < before.heap + 2 * MIB, "{before:?} {after:?}");
    assert!(
        after.threads < before.threads + 16 && after.files < before.files + 8,
        "{before:?} {after:?}"
    );
    assert_eq!(sender.stats().objects_owned, 0);
    fill_store(&sender, 56).unwrap();
}

#[derive(Debug)]
struct Usage {
    store: usize,
    heap: usize,
    threads: usize,
    files: usize,
}

impl Usage {
    fn of(worker: &Worker) -> Self {
        // SAFETY: `mallinfo2` has no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        let count = |folder| fs::read_dir(folder).unwrap().count();
        Self {
            store: worker.stats().resident_bytes as usize,
            heap: heap.uordblks + heap.hblkhd,
            threads: count("/proc/self/task"),
            files: count("/proc/self/fd"),
        }
    }
}
