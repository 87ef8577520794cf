use std::path::PathBuf;

use ray_ascend::ray::{ErrorKind, TypedHandle};
use ray_ascend::{Group, Tensors, Transport, Via, actor_has_tensor_transport, remote};
use testkit::wait_until;

use crate::support::{
    Peer, assert_says, contents, failure, finish, misuse, on_npus, owned_objects, ray, value,
};

#[remote]
pub(crate) fn wait_for_file(path: PathBuf) {
    wait_until("the file", || path.exists());
}

#[test]
fn cpu_tensors_are_a_snapshot_that_lasts_until_the_last_reader_is_done() {
    let [sender, reader, gate] = [(); 3].map(|()| Peer::remote().spawn(ray()).unwrap());
    let owned = || value(owned_objects::remote().run_in(&sender));
    let (first, second) = (sender.produce(1, false), sender.produce(2, false));
    assert!(value(reader.consume(&first, ())) == (contents(1), false));
    assert!(value(reader.consume(&first, ())) == (contents(1), false));
    assert_eq!(value(first).get("bias").unwrap().as_bytes().unwrap(), contents(1)[0].3);
    wait_until("the first object is freed", || owned() == 1);

    // The last ref goes while its reader is still held up.
    let folder = tempfile::tempdir().unwrap();
    let read =
        reader.consume(second, wait_for_file::remote(folder.path().join("go")).run_in(&gate));
    assert!((0..50).all(|_| owned() == 1));
    std::fs::write(folder.path().join("go"), "").unwrap();
    assert!(value(read) == (contents(2), false));
    wait_until("the second object is freed", || owned() == 0);
}

#[remote]
pub(crate) fn device_bytes() -> anyhow::Result<u64> {
    ray_ascend::device()?.release_cached_memory();
    Ok(ascend_sim::live().device_bytes)
}

#[remote]
fn barrier(group: &str) -> anyhow::Result<()> {
    Ok(ray_ascend::collective::get(group)?.barrier()?)
}

/// A group whose members have the few bytes already that their first call makes them keep.
pub(crate) fn used_group(name: &str, peers: &[impl TypedHandle; 2]) -> Group {
    let group = Group::create(ray(), name, peers).unwrap();
    finish(peers.each_ref().map(|peer| barrier::remote(name).run_in(peer)));
    group
}

#[test]
fn an_hccl_result_is_freed_on_both_sides_with_its_last_ref() {
    let peers @ [sender, reader] = &on_npus();
    let _group = used_group("freed", peers);
    let in_use = || peers.each_ref().map(|peer| value(device_bytes::remote().run_in(peer)));
    let transfer = || {
        let sent = sender.via(Transport::Hccl).produce(1, true);
        assert!(value(reader.consume(&sent, ())) == (contents(1), true));
        sent
    };
    // The sender keeps its latest tensors, which this makes a first time.
    value(reader.consume(sender.produce(1, true), ()));
    let before = in_use();
    let held: Vec<_> = (0..20).map(|_| transfer()).collect();
    assert!(in_use()[0] > before[0]);
    drop(held);
    wait_until("both devices are as before", || in_use() == before);
}

#[test]
fn npu_tensors_arrive_by_either_transport() {
    let [a, b, outsider] = on_npus();
    let without_npu = Peer::remote().spawn(ray()).unwrap();
    let has = |transport| value(actor_has_tensor_transport(&a, transport));
    assert_eq!([has(Transport::Yr), has(Transport::Hccl)], [true, false]);
    let stored = a.produce(3, true);
    assert!(value(b.consume(&stored, ())) == (contents(3), true));
    assert!(value(without_npu.consume(&stored, ())) == (contents(3), false));

    let _group = Group::create(ray(), "link", [&a, &b]).unwrap();
    assert!(has(Transport::Hccl));
    // Each sends to the other, and to itself, before either has read.
    let (from_a, from_b) =
        (a.via(Transport::Hccl).produce(4, true), b.via(Transport::Hccl).produce(5, true));
    let _ = a.produce(6, true);
    let reads = [
        b.consume(&from_a, ()),
        a.consume(&from_b, ()),
        a.consume(&from_a, ()),
        b.consume(&from_a, ()),
    ];
    assert!(reads.map(value) == [4, 5, 4, 4].map(|seed| (contents(seed), true)));

    // No send is posted for these, or the last read would never get its turn.
    let unreachable = failure(outsider.consume(&from_a, ()));
    assert_eq!(unreachable.kind(), ErrorKind::ArgumentFailed);
    assert_says(unreachable, &format!("actor {}, is in no working HCCL group", outsider.id()));
    assert_says(failure(from_a.clone()), "only be passed to a method");
    assert_says(
        failure(b.consume(a.via(Transport::Hccl).produce(7, false), ())),
        "must have the same device type",
    );
    assert!(value(b.consume(from_a, ())) == (contents(4), true));
    [a, b].iter().for_each(|peer| assert_eq!(value(misuse::remote().run_in(peer)), [""; 0]));
}

struct Keeper(Tensors);

#[ray_ascend::actor]
impl Keeper {
    fn new(tensors: Tensors) -> Self {
        Self(tensors)
    }

    fn first(&self) -> Vec<u8> {
        self.0.as_slice()[0].to_bytes().unwrap()
    }
}

#[test]
fn tensors_for_a_constructor_last_until_it_has_run_and_no_longer() {
    let sender = Peer::remote().spawn(ray()).unwrap();
    value(sender.ready());
    drop(Keeper::remote(sender.produce(8, false)).name("keeper").spawn(ray()).unwrap());
    let keeper: KeeperHandle = ray().named_actor("keeper").unwrap().unwrap();
    wait_until("the object is freed", || value(owned_objects::remote().run_in(&sender)) == 0);
    assert_eq!(value(keeper.first()), contents(8)[0].3);
    keeper.kill().unwrap();
}
