//! Puts, gets and releases that make no request, and the guarantees that must hold for them too.

use std::time::Duration;

use ascend_tensor::Tensor;
use testkit::wait_until;
use yr_transport::{Client, ErrorKind, Handle, Owner, Worker, WorkerOptions};

use crate::support::*;

/// Puts until one put has taken a spare.
fn put_marked(client: &Client, tensors: &[Tensor]) -> Owner {
    let marked = std::cell::RefCell::new(None);
    wait_until("a put makes no request", || {
        (0..50).any(|_| {
            let requests = client.stats().requests;
            marked.replace(Some(client.put(tensors).unwrap()));
            client.stats().requests == requests
        })
    });
    marked.into_inner().unwrap()
}

fn assert_gone(client: &Client, handle: &Handle) {
    assert_fails(client.get(handle), ErrorKind::Expired, "not in the store");
    assert_fails(client.get_rows(handle, &[0]), ErrorKind::Expired, "not in the store");
    assert_fails(client.get_many(&[handle]), ErrorKind::Expired, "not in the store");
}

fn joined(head: &Worker) -> Worker {
    WorkerOptions::new().size_mb(512).join(head.metastore().unwrap()).start().unwrap()
}

#[test]
fn a_small_object_is_put_got_and_released_with_no_request() {
    let (sender, reader) = (client(), client());
    for bytes in [16 << 10, 200_001, MIB] {
        let tensors = patterns(bytes, 1, bytes);
        let owner = put_marked(&sender, &tensors);
        let mut written = reader.get_writable(owner.handle()).unwrap().into_vec();
        written[0].as_bytes_mut().unwrap().fill(0);
        let got = reader.get(owner.handle()).unwrap();
        assert!(!got[0].is_writable());
        reader.delete(owner.handle()).unwrap();
        assert!(!reader.contains(owner.handle()).unwrap());
        assert_eq!(reader.stats().requests, 0);
        assert_same(got.as_slice(), &tensors);
        assert_gone(&sender, owner.handle());
    }
}

#[test]
fn a_release_on_either_host_is_seen_at_once_on_both() {
    let head = worker(512);
    let other = joined(&head);
    let [sender, near, far] = [&head, &head, &other].map(|one| patient(one).connect().unwrap());
    for (count, bytes) in [(1, 20 << 10), (1, 2 * MIB), (2, 40 * MIB)] {
        let tensors = patterns(bytes, count, bytes);
        for releaser in [&sender, &near, &far] {
            let owner = if count == 1 {
                put_marked(&sender, &tensors)
            } else {
                sender.put(&tensors).unwrap()
            };
            for reader in [&near, &far] {
                assert_same(reader.get_copy(owner.handle()).unwrap().as_slice(), &tensors);
            }
            releaser.delete(owner.handle()).unwrap();
            [&far, &near, &sender].iter().for_each(|reader| assert_gone(reader, owner.handle()));
        }
    }
}

#[test]
fn a_mark_ends_with_its_time_to_live_and_with_its_worker() {
    let worker = worker(512);
    let (client, tensors) = (patient(&worker).connect().unwrap(), patterns(1, 2, 50_000));
    let detached = put_marked(&client, &tensors).detach(Duration::from_secs(2)).unwrap();
    assert_same(client.get(&detached).unwrap().as_slice(), &tensors);
    wait_until("it has expired", || client.get(&detached).is_err());

    let owner = put_marked(&client, &tensors);
    testkit::kill(worker.stats().pid.unwrap());
    wait_for_restart(&worker, 1);
    assert!(client.get(owner.handle()).is_err());
    wait_until("the client is back", || client.put(&tensors).is_ok());
    assert_same(client.get(put_marked(&client, &tensors).handle()).unwrap().as_slice(), &tensors);
}

#[test]
fn a_get_that_races_with_reuse_gives_the_right_bytes_or_none() {
    let (sender, reader) = (client(), client());
    let (handles, received) = std::sync::mpsc::sync_channel::<(Handle, usize)>(0);
    let versions = Vec::from_iter((0..7).map(|seed| patterns(seed, 1, MIB)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (handle, seed) in received {
                while let Ok(got) = reader.get(&handle) {
                    assert_same(got.as_slice(), &versions[seed]);
                }
            }
        });
        for seed in (0..7).cycle().take(100) {
            let owner = put_marked(&sender, &versions[seed]);
            handles.send((owner.handle().clone(), seed)).unwrap();
        }
        drop(handles);
    });
}

#[test]
fn spares_go_back_when_the_puts_pause_or_their_client_ends() {
    let worker = worker(512);
    let buffers = || worker.store_stats().and_then(|stats| stats.buffers);
    for is_dropped in [false, true] {
        let client = patient(&worker).connect().unwrap();
        let owner = put_marked(&client, &patterns(1, 1, 100_000));
        wait_until("it is reported", || buffers() > Some(0));
        put_marked(&client, &patterns(1, 1, 100_000)).release().unwrap();
        owner.release().unwrap();
        let _kept = (!is_dropped).then_some(client);
        wait_until("nothing is left", || buffers() == Some(0));
    }
}

#[test]
fn a_handle_with_a_wrong_place_still_gives_its_own_object() {
    let client = client();
    let (ours, others) = (patterns(1, 1, 50_000), patterns(2, 1, 50_000));
    let (owner, other) = (put_marked(&client, &ours), put_marked(&client, &others));
    let mut fields = serde_json::to_value(owner.handle()).unwrap();
    let others_end = serde_json::to_value(other.handle()).unwrap()["end"].clone();
    for end in [others_end, 3.into(), (1u64 << 50).into(), u64::MAX.into()] {
        fields["end"] = end;
        let handle = serde_json::from_value(fields.clone()).unwrap();
        assert_same(client.get(&handle).unwrap().as_slice(), &ours);
    }
}
