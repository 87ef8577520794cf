//! Trainers and a worker that use different datasystem workers, as on different hosts.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use ascend_tensor::DType;
use ray_ascend_weights::{PullOptions, newest, withdraw};
use testkit::{PATIENCE, Process, role, test_as, wait_until};
use yr_transport::{ClientOptions, Worker, WorkerOptions};

use crate::support::*;

/// The far store keeps copies of the records, which each publish must replace while it is asked.
fn each_version_arrives_with_only_the_wanted_objects(near: &Worker, far: &Worker) {
    let ([near, far], checkpoint) =
        ([near, far].map(|one| connect(one.address())), matrices(1, [512, 512]));
    let mut trainers = Trainer::all::<2>(&near, "far", &checkpoint);
    let mut reader = Reader::new(&far, "far", trainers[1].layout.clone(), DType::BF16);
    for version in 1..=30 {
        let before = far.stats().bytes_got;
        thread::scope(|scope| {
            scope.spawn(|| publish(&mut trainers, version, Values::new(version)));
            let options = PullOptions::new().version(version).wait(PATIENCE);
            assert_eq!(reader.pull_with(options).unwrap(), version);
        });
        assert!(reader.holds(Values::new(version)));
        assert!(far.stats().bytes_got - before < reader.byte_len() as u64 + 1000);
    }
    let mut team = [(&near, 0), (&far, 1)].map(|(client, rank)| {
        Reader::new(client, "far", trainers[rank].layout.clone(), DType::BF16)
    });
    drop(trainers);
    let [first, second] = Trainer::all(&near, "far", &checkpoint);
    let mut apart = [first, Trainer { client: far.clone(), ..second }];
    for version in 1..=5 {
        publish(&mut apart, version, Values::new(100 + version));
        each_at_once(&mut team, |rank, worker| {
            assert_eq!(worker.pull_with(patiently().team("engine", rank, 2)).unwrap(), version);
            assert!(worker.holds(Values::new(100 + version)));
        });
    }
    withdraw(&far, "far").unwrap();
    wait_until("the records are gone", || record(&near, "far", 0).is_none());
}

#[test]
fn versions_cross_a_cluster_with_a_metastore() {
    let head = store(128);
    let joined = store_beside(&head, 128);
    each_version_arrives_with_only_the_wanted_objects(&head, &joined);
}

#[test]
#[ignore = "slow"]
fn writes_that_meet_a_frozen_head_lose_no_version_and_leak_none() {
    let head = store(128);
    let joined = store_beside(&head, 128);
    let ([near, far], checkpoint) =
        ([&head, &joined].map(|one| one.connect().unwrap()), matrices(1, [512, 512]));
    let [mut trainer] = Trainer::all(&far, "frozen", &checkpoint);
    trainer.publish(1, Values::new(1));
    let first = newest_object(&far, "frozen", 0);

    // As a publish would, had the head frozen just ahead of either write.
    let hasty = ClientOptions::new(joined.address()).timeout(Duration::from_secs(3));
    let hasty = hasty.connect().unwrap();
    let pid = head.stats().pid.unwrap();
    testkit::freeze(pid);
    each_at_once(&mut ["catalog", "0"], |_, suffix| {
        hasty.values().set(&key("frozen", suffix), "{}".into(), None).unwrap_err();
    });
    // The worker gives up a little after its client.
    thread::sleep(Duration::from_secs(2));
    testkit::thaw(pid);
    assert_eq!(record(&far, "frozen", 0), None);

    for client in [&near, &far] {
        Reader::new(client, "frozen", whole(&checkpoint), DType::BF16).expect(1, Values::new(1));
    }
    (2..=3).for_each(|version| trainer.publish(version, Values::new(version)));
    assert!(!far.contains(&first).unwrap());
    withdraw(&far, "frozen").unwrap();
    assert_eq!(newest(&far, "frozen").unwrap(), None);
}

#[test]
fn versions_cross_a_cluster_with_etcd() {
    if role().is_none() {
        // A new host has etcd's usual ports free.
        let [host, _] = &testkit::two_hosts();
        let output =
            host.adopt(test_as(thread::current().name().unwrap(), "host")).output().unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains(" 1 passed"),
            "{output:?}"
        );
    }
    let (data, mut etcd) = (tempfile::tempdir().unwrap(), Command::new("etcd"));
    etcd.arg("--data-dir")
        .arg(data.path())
        .env("ETCD_UNSUPPORTED_ARCH", "arm64")
        .stderr(Stdio::null());
    let _etcd = Process::spawn(etcd);
    wait_until("etcd listens", || TcpStream::connect("127.0.0.1:2379").is_ok());
    let [near, far] =
        [(); 2].map(|()| WorkerOptions::new().size_mb(128).etcd("127.0.0.1:2379").start().unwrap());
    each_version_arrives_with_only_the_wanted_objects(&near, &far);
}
