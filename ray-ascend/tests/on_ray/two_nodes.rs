//! A cluster of two nodes in network namespaces, each with simulated NPUs and a store.

use ray_ascend::ray::{ActorHandle, ErrorKind, Ray};
use ray_ascend::train::{Scaling, WorkerGroup};
use ray_ascend::{Group, Store, Transport, Via, WeightSync, remote};
use testkit::{Process, RayInstall, hear, role, say, test_as, two_hosts, wait_until};

use crate::support::{
    Peer, PeerHandle, assert_says, contents, failure, finish, inject, sums, value,
};
use crate::training::child_variables;

#[test]
#[ignore = "slow"]
fn a_job_spans_two_nodes_one_of_which_joins_late() {
    if role().is_some() {
        return drive();
    }
    let ([first, second], ray) = (two_hosts(), RayInstall::pinned());
    let (address, npus) = (format!("{}:6379", first.ip()), r#"--resources={"NPU": 2}"#);
    // With a default route, a head that is given as 127.0.0.1 is known by its outward address.
    let route = ["route", "add", "default", "dev", "eth0"];
    assert!(first.command("ip").args(route).status().unwrap().success());
    let _head = ray.start(Some(&first), &["--head", npus], &[("RAY_ASCEND_SIM", "2")]);

    let mut driver =
        first.adopt(test_as("two_nodes::a_job_spans_two_nodes_one_of_which_joins_late", "driver"));
    ray.configure(&mut driver).env("RAY_ADDRESS", "127.0.0.1:6379");
    let mut driver = Process::spawn(driver);
    assert_eq!(driver.hear(), "the store is up");
    let variables = [
        ("RAY_ASCEND_SIM", "8"),
        ("ASCEND_RT_VISIBLE_DEVICES", "4,5"),
        ("YR_DS_WORKER_ARGS", "--shared_memory_size_mb 64"),
    ];
    let _node = ray.start(Some(&second), &["--address", &address, npus], &variables);
    driver.say("the second node is up");
    for step in ["moved", "survived", "mended", "trained", "stopped"] {
        assert_eq!(driver.hear(), step);
    }
    assert!(driver.finish().success());
}

#[remote]
fn device_numbers() -> anyhow::Result<(u32, u32)> {
    let device = ray_ascend::device()?;
    Ok((device.physical_id().0, device.index().0))
}

#[remote]
fn has_room(bytes: usize) -> anyhow::Result<bool> {
    Ok(ray_ascend::store_client()?.warm_up(bytes).is_ok())
}

fn drive() {
    let ray = ray_ascend::init().unwrap();
    let store = Store::start(&ray).unwrap();
    drop(Store::start(&ray).unwrap());
    let early =
        Peer::remote().resource("node:10.77.0.2", 0.001).wait_for_nodes().spawn(&ray).unwrap();
    say("the store is up");
    hear().unwrap();

    wait_until("both nodes are listed", || ray.nodes().unwrap().len() == 2);
    let nodes = ray.nodes().unwrap();
    let on_node =
        |node| Peer::remote().resource("NPU", 1).on_node(node).max_restarts(1).spawn(&ray).unwrap();
    let peers = [on_node(&nodes[0]), on_node(&nodes[1])];
    let narrowed = value(device_numbers::remote().run_in(&peers[1]));
    let unnarrowed = Peer::remote().resource("NPU", 1).on_node(&nodes[1]);
    let unnarrowed = unnarrowed.env("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES", "1");
    let unnarrowed = value(device_numbers::remote().run_in(&unnarrowed.spawn(&ray).unwrap()));
    assert_eq!([narrowed, unnarrowed], [(4, 0), (5, 1)]);
    let room = [&peers[0], &early].map(|peer| value(has_room::remote(100 << 20).run_in(peer)));
    assert_eq!(room, [true, false]);

    let group = move_tensors(&ray, &peers);
    say("moved");
    survive_a_death(&ray, &peers, group);
    say("survived");
    for (seed, node) in [(8, &*nodes[1].address), (9, "head")] {
        let name = format!("ray-ascend/store/{node}");
        ray.named_actor::<ActorHandle>(&name).unwrap().unwrap().kill().unwrap();
        wait_until("the store works again", || {
            let read = peers[1].consume(peers[0].produce(seed, false), ()).get();
            read.is_ok_and(|read| read == (contents(seed), false))
        });
    }
    wait_until("a client that only asks has the new worker", || {
        has_room::remote(1 << 20).run_in(&early).get().unwrap_or(false)
    });
    say("mended");
    peers.iter().for_each(|peer| peer.kill().unwrap());

    let workers = WorkerGroup::start(&ray, &Scaling::new(4), Peer::remote).unwrap();
    assert_eq!(sums(&workers, "train"), [10; 4]);
    let last = value(child_variables::remote().run_in(&workers[3]));
    let names = ["RANK", "LOCAL_RANK", "NODE_RANK", "MASTER_ADDR", "ASCEND_RT_VISIBLE_DEVICES"];
    assert_eq!(names.map(|name| &*last[name]), ["3", "1", "1", &nodes[0].address, "4,5"]);
    say("trained");

    store.stop();
    for name in ["head", &nodes[1].address].map(|node| format!("ray-ascend/store/{node}")) {
        wait_until("the store's actor is gone", || {
            ray.named_actor::<ActorHandle>(&name).unwrap().is_none()
        });
    }
    assert_says(failure(workers[3].produce(1, false)), "YuanRong datasystem worker env not set");
    let _store = Store::start(&ray).unwrap();
    assert!(value(workers[0].consume(workers[3].produce(1, false), ())) == (contents(1), false));
    assert_eq!(value(put_from_four_threads::remote().run_in(&early)), [true; 4]);
    say("stopped");
}

/// Says whether each got its bytes back. They all begin with this process's last client.
#[remote]
fn put_from_four_threads() -> [bool; 4] {
    let round_trip = || {
        let sent = ray_ascend::Tensor::from_vec(vec![7u8; 1 << 22], &[1 << 22]).unwrap();
        let got = Ray::current().unwrap().put(&sent).unwrap().get().unwrap();
        got.as_bytes().unwrap() == sent.as_bytes().unwrap()
    };
    [(); 4].map(|()| std::thread::spawn(round_trip)).map(|thread| thread.join().unwrap())
}

fn move_tensors(ray: &Ray, peers @ [near, far]: &[PeerHandle; 2]) -> Group {
    assert!(value(far.consume(near.produce(1, false), ())) == (contents(1), false));
    assert!(value(near.consume(far.produce(2, true), ())) == (contents(2), true));

    let group = Group::create(ray, "wide", peers).unwrap();
    assert_eq!(sums(peers, "wide"), [3; 2]);
    assert!(
        value(far.consume(near.via(Transport::Hccl).produce(3, true), ())) == (contents(3), true)
    );

    finish(peers.each_ref().map(|peer| peer.register(0, true, usize::MAX)));
    for (version, transport) in [(4, Transport::Yr), (5, Transport::Hccl)] {
        value(near.train(version));
        WeightSync::new("model")
            .bucket_bytes(100_000)
            .via(transport)
            .send(ray, near, [far])
            .unwrap();
        assert!(value(far.weights()).0 == (Some(version.into()), contents(version)));
    }
    group
}

/// The sender is killed in the middle of a send.
fn survive_a_death(ray: &Ray, peers @ [near, far]: &[PeerHandle; 2], broken: Group) {
    let orphan = far.produce(6, false);
    value(inject::remote("HcclSend=die").run_in(far));
    let read = failure(near.consume(far.via(Transport::Hccl).produce(7, true), ()));
    assert_eq!(read.kind(), ErrorKind::ArgumentFailed);
    assert_says(read, &format!("(actor {}) died", far.id()));

    value(far.ready());
    broken.destroy().unwrap();
    let _rebuilt = Group::create(ray, "wide", peers).unwrap();
    assert_eq!(sums(peers, "wide"), [3; 2]);
    assert!(value(near.consume(orphan, ())) == (contents(6), false));
}
