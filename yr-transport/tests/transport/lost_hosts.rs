//! What a get or a release does when another host is lost, slow or short of room.

use testkit::{Host, Process, two_hosts, wait_until};
use yr_transport::{Worker, WorkerOptions};

use crate::peer::{Order, Peer, connect_to};
use crate::support::*;

/// A head and a joiner, whose store has `joiner_mb`.
fn cluster(hosts: &[Host; 2], joiner_mb: u64) -> [Worker; 2] {
    let start =
        |host: &Host, options: WorkerOptions| host.run(|| options.host(host.ip()).start()).unwrap();
    let head = start(&hosts[0], WorkerOptions::new().size_mb(256));
    let joining = WorkerOptions::new().join(head.metastore().unwrap()).size_mb(joiner_mb);
    [head, start(&hosts[1], joining)]
}

fn peer(host: &Host, worker: &Worker, is_hasty: bool) -> Peer {
    let mut command = connect_to(Peer::command(), worker.address());
    command.envs(is_hasty.then_some(("PEER_IS_HASTY", "1")));
    Peer(Process::spawn(host.adopt(command)))
}

#[test]
#[ignore = "slow"]
fn a_release_does_not_need_a_lost_reader() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let [mut sender, mut reader] = [0, 1].map(|one| peer(&hosts[one], &workers[one], false));
    let handle = sender.put((1, 2, MIB));
    reader.get(&handle, (1, 2, MIB)).unwrap();
    hosts[1].set_link(false);
    sender.ask(Order::Release).unwrap();
    assert!(sender.get(&handle, (1, 2, MIB)).unwrap_err().starts_with("Expired"));
}

#[test]
#[ignore = "slow"]
fn a_lost_sender_is_named() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let mut sender = peer(&hosts[1], &workers[1], false);
    let mut reader = peer(&hosts[0], &workers[0], true);
    let handle = sender.put((2, 2, MIB));
    hosts[1].set_link(false);
    let error = reader.get(&handle, (2, 2, MIB)).unwrap_err();
    let named = format!("WorkerUnavailable: the datasystem worker at {}", workers[1].address());
    assert!(error.starts_with(&named), "{error}");
}

#[test]
#[ignore = "slow"]
fn a_host_that_the_cluster_gave_up_on_comes_back_with_its_objects() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let [mut sender, mut reader] = [1, 0].map(|one| peer(&hosts[one], &workers[one], true));
    let [kept, deleted] = [3, 4].map(|seed| {
        let handle = sender.put((seed, 2, 8 * MIB));
        sender.ask(Order::Detach).unwrap();
        handle
    });
    hosts[1].set_link(false);
    // This needs the other host for as long as that is a member.
    wait_until("the head gives up on that", || reader.ask(Order::Delete(deleted.clone())).is_ok());
    hosts[1].set_link(true);

    wait_until("the object can be had again", || {
        let got = reader.get(&kept, (3, 2, 8 * MIB));
        let is_named = |error: &String| error.contains(&workers[1].address().to_string());
        assert!(got.as_ref().err().is_none_or(is_named), "{got:?}");
        got.is_ok()
    });
    let used = || workers[1].store_stats().and_then(|stats| stats.used_bytes);
    wait_until("the deleted one's room is free", || used().is_some_and(|used| used < 24 << 20));
}

#[test]
#[ignore = "slow"]
fn a_value_that_waits_for_a_lost_host_is_not_taken_for_a_full_store() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let mut peers = [0, 1].map(|one| peer(&hosts[one], &workers[one], true));
    peers[1].ask(Order::SetValue).unwrap();
    hosts[1].set_link(false);
    let error = peers[1].ask(Order::SetValue).unwrap_err();
    assert!(error.starts_with("WorkerUnavailable: the store's head at"), "{error}");
    wait_until("the value is replaced", || {
        let set = peers[0].ask(Order::SetValue);
        assert!(set.as_ref().err().is_none_or(|error| error.starts_with("WorkerUnavailable")));
        set.is_ok()
    });
}

#[test]
#[ignore = "slow"]
fn a_lost_head_is_named() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let mut sender = peer(&hosts[1], &workers[1], true);
    sender.put((1, 1, MIB));
    hosts[0].set_link(false);
    let error = sender.ask(Order::Put((2, 1, 8 * MIB))).unwrap_err();
    assert!(error.contains(&format!("the store's head at {}", hosts[0].ip())), "{error}");
}

#[test]
#[ignore = "slow"]
fn a_get_that_outlasts_the_timeout_on_a_slow_link_arrives_whole() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 256);
    let mut sender = peer(&hosts[0], &workers[0], false);
    let mut reader = peer(&hosts[1], &workers[1], true);
    // At 4 MiB a second, one buffer takes twice the timeout.
    let contents = (1, 1, 8 * MIB * TIMEOUT.as_secs() as usize + 3);
    let handle = sender.put(contents);
    let limit = "qdisc add dev eth0 root tbf rate 4mibps burst 128kb latency 50ms";
    assert!(hosts[0].command("tc").args(limit.split(' ')).status().unwrap().success());
    reader.get(&handle, contents).unwrap();
    assert!(hosts[0].bytes_sent() < 2 * contents.2 as u64);
}

#[test]
#[ignore = "slow"]
fn a_readers_store_that_is_too_small_is_not_taken_for_a_dead_worker() {
    let hosts = two_hosts();
    let workers = cluster(&hosts, 32);
    let mut sender = peer(&hosts[0], &workers[0], false);
    let mut reader = peer(&hosts[1], &workers[1], true);
    reader.ask(Order::Allocate(20 * MIB)).unwrap();
    for contents in [(1, 1, 48 * MIB), (2, 1, 20 * MIB)] {
        let handle = &sender.put(contents);
        let error = reader.get(handle, contents).unwrap_err();
        assert!(error.starts_with("StoreFull: this host's store"), "{error}");
    }
}
