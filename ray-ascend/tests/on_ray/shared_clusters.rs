//! The store on a cluster that somebody else set up.

use std::thread;
use std::time::Duration;

use ray_ascend::ray::{ActorHandle, Ray};
use ray_ascend::yr::Handle;
use ray_ascend::{Store, Tensor, remote, store_client};
use testkit::{Cluster, RayInstall, role, test_as, wait_until};

use crate::support::{Peer, contents, value};

fn pattern() -> Vec<u8> {
    (0..100_000u32).map(|at| (at % 239) as u8).collect()
}

/// An object that outlives the process which put it.
#[remote]
fn leave_object() -> anyhow::Result<Handle> {
    let tensor = Tensor::from_slice(&pattern(), &[pattern().len()])?;
    Ok(store_client()?.put([&tensor])?.detach(Duration::from_secs(600))?)
}

#[remote]
fn only_connect() -> anyhow::Result<()> {
    Ok(store_client()?.health_check()?)
}

fn has_store(ray: &Ray, node: &str) -> bool {
    ray.named_actor::<ActorHandle>(&format!("ray-ascend/store/{node}")).unwrap().is_some()
}

#[test]
#[ignore = "slow"]
fn the_store_leaves_a_node_that_holds_nothing_and_returns_when_needed() {
    if role().is_some() {
        return drive();
    }
    let ray = RayInstall::pinned();
    let mut cluster = Cluster::start(&RayInstall::plain("2.61.0"), &[], &[]);
    (0..3).for_each(|_| {
        cluster.add(
            &ray,
            &[],
            &[("YR_DS_WORKER_ARGS", "--shared_memory_size_mb 64 --client_dead_timeout_s 15")],
        )
    });
    let name =
        "shared_clusters::the_store_leaves_a_node_that_holds_nothing_and_returns_when_needed";
    assert!(cluster.driver(&ray, test_as(name, "driver")).status().unwrap().success());
    cluster.assert_unharmed();
}

fn drive() {
    let ray = ray_ascend::init().unwrap();
    let _store = Store::start(&ray).unwrap();
    let [head, holding, idle] = &ray.usable_nodes().unwrap()[..] else { panic!("not three nodes") };
    let stores =
        || ["10.77.0.1", &holding.address, &idle.address].map(|node| has_store(&ray, node));
    assert_eq!(stores(), [false, true, true]);

    let handle = value(leave_object::remote().on_node(holding).submit(&ray));
    value(only_connect::remote().on_node(idle).submit(&ray));
    thread::sleep(Duration::from_secs(30));
    wait_until("the idle node's worker has retired", || !stores()[2]);
    assert_eq!(stores(), [false, true, false]);
    // The driver's node has no worker, so this goes over the network.
    assert!(
        store_client().unwrap().get(&handle).unwrap().as_slice()[0].as_bytes().unwrap()
            == pattern()
    );

    let [near, far] = [head, idle].map(|node| Peer::remote().on_node(node).spawn(&ray).unwrap());
    assert!(value(far.consume(near.produce(1, false), ())) == (contents(1), false));
    assert!(value(near.consume(far.produce(2, false), ())) == (contents(2), false));
    assert_eq!(stores(), [false, true, true]);
}
