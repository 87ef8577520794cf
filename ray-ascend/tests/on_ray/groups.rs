use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use ray_ascend::collective::GroupOptions;
use ray_ascend::ray::{ActorHandle, TypedHandle, extension};
use ray_ascend::{Group, Result, collective, remote};
use testkit::{PATIENCE, wait_until};

use crate::support::{
    Peer, PeerHandle, assert_says, failure, finish, inject, misuse, on_npus, ray, sums, value,
};
use crate::transport::wait_for_file;

fn has_rendezvous(group: &str) -> bool {
    let name = format!("ray-ascend/rendezvous/{group}");
    ray().named_actor::<ActorHandle>(&name).unwrap().is_some()
}

fn wait_for_no_rendezvous(group: &str) {
    wait_until("the rendezvous is gone", || !has_rendezvous(group));
}

/// Waits until all ranks but the last two have their seats, by having `visitor` try the next one.
fn wait_for_seats(visitor: &PeerHandle, group: &str, world_size: usize) {
    let last = world_size - 1;
    wait_until("the first ranks are seated", || {
        let refusal = failure(visitor.join(group, last - 1, world_size, Duration::from_millis(1)));
        refusal.to_string().contains(&format!("missing ranks [{last}]"))
    });
}

#[test]
fn an_actor_is_in_several_groups_until_they_are_destroyed_or_dropped() {
    let peers = on_npus::<3>();
    let all = Group::create(ray(), "all", &peers).unwrap();
    let pair = Group::create(ray(), "pair", peers[1..].iter().rev()).unwrap();
    assert_eq!((sums(&peers, "all"), sums(&peers[1..], "pair")), (vec![6; 3], vec![3; 2]));

    assert_says(
        Group::create(ray(), "pair", &peers[..2]).unwrap_err(),
        "already in a working group",
    );
    assert_eq!(sums(&peers[1..], "pair"), [3; 2]);

    all.destroy().unwrap();
    assert_says(failure(peers[1].sum("all")), r#"no group named "all", only in ["pair"]"#);
    drop(pair);
    assert_says(failure(peers[1].sum("pair")), "no group named");
    peers.iter().for_each(|peer| assert_eq!(value(misuse::remote().run_in(peer)), [""; 0]));
}

#[test]
fn wrong_members_are_caught_before_hccl_is_called() {
    let [peer] = on_npus();
    // A call would kill the actor, and the errors below would then be about that.
    value(inject::remote("HcclGetRootInfo=die").run_in(&peer));
    assert_says(Group::create(ray(), "g", [&peer, &peer]).unwrap_err(), "places 0 and 1");
    assert_says(Group::create::<ActorHandle>(ray(), "g", []).unwrap_err(), "no actor");
    assert_says(failure(peer.join("g", 2, 2, PATIENCE)), "has no rank 2");

    let without_npu = Peer::remote().spawn(ray()).unwrap();
    assert_says(
        Group::create(ray(), "g", [&peer, &without_npu]).unwrap_err(),
        r#"holds no NPU. Spawn it with `.resource("NPU", 1)`; rank 1 could not join"#,
    );

    let on_device_9 =
        || Peer::remote().resource("NPU", 1).env("ASCEND_RT_VISIBLE_DEVICES", ["9"; 64].join(","));
    let twins = [(); 2].map(|()| on_device_9().spawn(ray()).unwrap());
    value(inject::remote("HcclGetRootInfo=die").run_in(&twins[0]));
    assert_says(Group::create(ray(), "g", &twins).unwrap_err(), "ranks 0 and 1");
    assert_eq!(peer.status().unwrap().restarts, 0);
}

#[test]
fn actors_join_by_themselves_and_learn_who_is_missing() {
    let peers = on_npus::<3>();
    peers.iter().for_each(|peer| value(peer.ready()));
    let join = |rank: usize, timeout| peers[rank].join("own", rank, 3, timeout);

    // Rank 0 never comes.
    let late = [1, 2].map(|rank| join(rank, Duration::from_secs(15)));
    for error in late.map(failure) {
        assert_says(&error, "Unable to meet other processes at the rendezvous store");
        assert_says(&error, "missing ranks [0]");
    }
    // Each time under the same name, with nobody waiting for the others to leave the last one.
    for _ in 0..2 {
        let joins = [0, 1, 2].map(|rank| join(rank, PATIENCE));
        let sums = peers.each_ref().map(|peer| peer.sum("own"));
        peers.iter().for_each(|peer| drop(peer.leave()));
        finish(joins);
        assert_eq!(sums.map(value), [6; 3]);
    }
    wait_for_no_rendezvous("own");
}

#[test]
fn ranks_that_disagree_are_told_and_a_crashed_run_leaves_nothing_stale() {
    let ([crashed], peers) = (on_npus(), on_npus::<3>());
    let join = |rank: usize| peers[rank].join("again", rank, 3, PATIENCE);
    let waiting = crashed.join("again", 0, 3, PATIENCE);
    wait_until("the rendezvous is up", || has_rendezvous("again"));
    wait_for_seats(&peers[1], "again", 3);
    assert_says(
        failure(peers[1].join("again", 1, 4, PATIENCE)),
        "world size of 4, but another gave 3",
    );
    assert_says(failure(join(0)), "two actors claim rank 0");

    crashed.kill().unwrap();
    failure(waiting);
    finish([0, 1, 2].map(join));
    assert_eq!(sums(&peers, "again"), [6; 3]);
    wait_for_no_rendezvous("again");
}

#[test]
fn a_dead_member_fails_the_others_and_the_group_is_rebuilt() {
    let peers = on_npus::<2>();
    let broken = Group::create(ray(), "mortal", &peers).unwrap();
    value(inject::remote("HcclAllReduce@2=die").run_in(&peers[1]));
    assert_eq!(sums(&peers, "mortal"), [3; 2]);

    // The group's own timeout is five minutes, far beyond the test's patience.
    let [survivor, _] = peers.each_ref().map(|peer| peer.sum("mortal"));
    assert_says(failure(survivor), &format!("rank 1 (actor {}) died", peers[1].id()));

    value(peers[1].ready());
    let _rebuilt = Group::create(ray(), "mortal", &peers).unwrap();
    drop(broken);
    assert_eq!(sums(&peers, "mortal"), [3; 2]);
}

#[test]
fn a_guest_that_crashes_at_the_rendezvous_can_come_again() {
    let peers = on_npus::<4>();
    let join = |rank: usize| peers[rank].join("guest", rank, 4, PATIENCE);
    let host = join(0);
    wait_until("the rendezvous is up", || has_rendezvous("guest"));
    let lost = join(1);
    wait_for_seats(&peers[2], "guest", 4);

    peers[1].crash().unwrap();
    wait_until("the restart", || {
        peers[1].status().unwrap().restarts == 1 && peers[1].ready().get().is_ok()
    });
    failure(lost);
    finish([join(3), join(2), join(1), host]);
    assert_eq!(sums(&peers, "guest"), [10; 4]);
}

#[test]
fn a_group_made_by_the_driver_names_a_busy_member() {
    let (peers, folder) = (on_npus::<2>(), tempfile::tempdir().unwrap());
    peers.iter().for_each(|peer| value(peer.ready()));
    let busy = wait_for_file::remote(folder.path().join("go")).run_in(&peers[1]);
    let hasty = GroupOptions::new().timeout(Duration::from_secs(5));
    assert_says(Group::create_with(ray(), "busy", &peers, &hasty).unwrap_err(), "[1]");

    fs::write(folder.path().join("go"), "").unwrap();
    value(busy);
    let _group = Group::create(ray(), "busy", &peers).unwrap();
    assert_eq!(sums(&peers, "busy"), [3; 2]);
}

#[remote]
fn remove_file(path: PathBuf) {
    fs::remove_file(path).unwrap();
}

#[remote]
fn queue_a_barrier(group: &str) -> Result<()> {
    Ok(collective::get(group)?.queued().barrier().map(drop)?)
}

/// The abort is held up on its way to `slow`. The returned function lets it arrive.
fn abort_late(group: &Group, slow: &PeerHandle) -> impl FnOnce() + use<> {
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    extension::run_soon(wait_for_file::remote(&go), slow.untyped());
    group.abort("a test");
    extension::run_soon(remove_file::remote(&go), slow.untyped());
    move || {
        fs::write(folder.path().join("go"), "").unwrap();
        wait_until("the abort has arrived", || !go.exists());
    }
}

#[test]
fn a_group_is_made_again_before_its_abort_has_arrived() {
    let peers @ [_, slow] = &on_npus();
    let first = Group::create(ray(), "overtaken", peers).unwrap();
    let deliver_abort = abort_late(&first, slow);
    let _second = Group::create(ray(), "overtaken", peers).unwrap();
    deliver_abort();
    assert_eq!(sums(peers, "overtaken"), [3, 3]);
}

#[test]
fn a_destroy_that_overtakes_an_abort_does_not_wait_for_queued_work() {
    let peers @ [_, slow] = &on_npus();
    let options = GroupOptions::new().timeout(PATIENCE);
    let group = Group::create_with(ray(), "unfinished", peers, &options).unwrap();
    // Only an operation that has run before can be queued without its peer.
    finish(peers.each_ref().map(|peer| queue_a_barrier::remote("unfinished").run_in(peer)));
    assert_eq!(sums(peers, "unfinished"), [3, 3]);
    value(queue_a_barrier::remote("unfinished").run_in(slow));
    let deliver_abort = abort_late(&group, slow);
    group.destroy().unwrap();
    deliver_abort();
    assert_says(failure(slow.sum("unfinished")), "no group named");
}
