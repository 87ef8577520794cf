//! Processes that are frozen for longer than their worker waits for a silent client.

use std::process::Command;
use std::thread;
use std::time::Duration;

use ascend_tensor::DType;
use testkit::{ForeignWorker, Process, freeze, hear, kill, role, say, test_as, thaw, wait_until};
use yr_transport::{Client, ClientOptions, Handle, WorkerOptions};

use crate::support::*;

const IMPATIENT: &str = "--client_dead_timeout_s=3";
/// Past that timeout, and the three seconds between the worker's looks at its clients.
const LONG: Duration = Duration::from_secs(9);
const BYTES: usize = 20 * MIB;

fn connect(address: impl ToString) -> Client {
    ClientOptions::new(address).timeout(testkit::PATIENCE).connect().unwrap()
}

fn child(address: impl ToString) -> Process {
    Process::spawn(test_as(thread::current().name().unwrap(), &address.to_string()))
}

/// Begins to write in place, and goes on when it is told to.
fn act_as_writer<T>(address: &str, once_connected: impl FnOnce() -> T) {
    let client = connect(address);
    let _kept = once_connected();
    let mut draft = client.allocate([("w", DType::U8, [BYTES])]).unwrap();
    say("writing");
    hear();
    draft.tensors_mut()[0].copy_from(&pattern(9, DType::U8, &[BYTES])).unwrap();
    say("written");
    wait_until("it is connected", || client.health_check().is_ok());
    let handle = draft.publish().unwrap().detach(testkit::PATIENCE).unwrap();
    say(serde_json::to_string(&handle).unwrap());
}

fn a_frozen_writer_harms_nothing(address: impl ToString + Copy) {
    let (client, mut writer) = (connect(address), child(address));
    assert_eq!(writer.hear(), "writing");
    freeze(writer.id());
    thread::sleep(LONG);
    let others = patterns(1, 3, BYTES);
    let owners = Vec::from_iter(others.iter().map(|tensor| client.put([tensor]).unwrap()));
    thaw(writer.id());
    writer.say("go on");
    assert_eq!(writer.hear(), "written");
    for (owner, sent) in owners.iter().zip(&others) {
        assert_same(client.get(owner.handle()).unwrap().as_slice(), [sent]);
    }
    let handle: Handle = serde_json::from_str(&writer.hear()).unwrap();
    assert_same(client.get(&handle).unwrap().as_slice(), [&pattern(9, DType::U8, &[BYTES])]);
}

#[test]
fn a_frozen_writer_harms_nothing_in_our_store() {
    if let Some(address) = role() {
        return act_as_writer(&address, || ());
    }
    let worker = WorkerOptions::new().size_mb(128).arguments([IMPATIENT]).start().unwrap();
    assert!(connect(worker.address()).worker().is_managed());
    a_frozen_writer_harms_nothing(worker.address());
}

#[test]
fn a_frozen_writer_harms_nothing_in_a_store_that_we_did_not_start() {
    if let Some(address) = role() {
        return act_as_writer(&address, || ());
    }
    let worker = ForeignWorker::start(128, &[IMPATIENT]);
    assert!(!connect(worker.address()).worker().is_managed());
    a_frozen_writer_harms_nothing(worker.address());
}

#[test]
fn what_a_killed_writer_held_is_freed_in_either_store() {
    if let Some(address) = role() {
        // A child inherits the connection's socket, and outlives this process.
        return act_as_writer(&address, || {
            let mut sleep = Command::new("sleep");
            sleep.arg("100");
            Process::spawn(sleep)
        });
    }
    let ours = WorkerOptions::new().size_mb(32).arguments([IMPATIENT]).start().unwrap();
    let foreign = ForeignWorker::start(32, &[IMPATIENT]);
    for address in [ours.address(), foreign.address()] {
        let (client, mut writer) = (connect(address), child(address));
        assert_eq!(writer.hear(), "writing");
        kill(writer.id());
        drop(writer);
        let sent = pattern(1, DType::U8, &[BYTES]);
        assert_same(client.get(client.put([&sent]).unwrap().handle()).unwrap().as_slice(), [&sent]);
    }
}

#[test]
fn a_draft_that_is_dropped_leaves_nothing_in_a_store_that_we_did_not_start() {
    let worker = ForeignWorker::start(32, &[]);
    let (client, sent) = (connect(worker.address()), pattern(1, DType::U8, &[BYTES]));
    for _ in 0..3 {
        drop(client.allocate([("w", DType::U8, [BYTES])]).unwrap());
        for tensor in [&sent, &pattern(2, DType::U8, &[100_000])] {
            let owner = client.put([tensor]).unwrap();
            assert_same(client.get_copy(owner.handle()).unwrap().as_slice(), [tensor]);
        }
    }
}

#[test]
fn a_frozen_readers_views_stay_as_they_were_in_our_store() {
    let sent = pattern(1, DType::U8, &[BYTES]);
    if let Some(address) = role() {
        let (client, handle) = (connect(address), serde_json::from_str(&hear().unwrap()).unwrap());
        let received = [client.get(&handle).unwrap(), client.get_writable(&handle).unwrap()];
        say("received");
        hear();
        received.iter().for_each(|tensors| assert_same(tensors.as_slice(), [&sent]));
        drop(received);
        say("unchanged");
        hear();
        return;
    }
    let worker = WorkerOptions::new().size_mb(52).arguments([IMPATIENT]).start().unwrap();
    let (client, mut reader) = (connect(worker.address()), child(worker.address()));
    let owner = client.put([&sent]).unwrap();
    reader.say(serde_json::to_string(owner.handle()).unwrap());
    assert_eq!(reader.hear(), "received");
    freeze(reader.id());
    owner.release().unwrap();
    thread::sleep(LONG);
    let _first = client.put(&patterns(2, 1, BYTES)).unwrap();
    thaw(reader.id());
    reader.say("go on");
    assert_eq!(reader.hear(), "unchanged");
    // There is room for this only if the reader could still let go of its views.
    let _second = client.put(&patterns(3, 1, BYTES)).unwrap();
}
