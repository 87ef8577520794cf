use ray_ascend::{Group, Transport, WeightSync};
use testkit::wait_until;

use crate::support::{
    Peer, assert_says, contents, finish, inject, on_npus, owned_objects, ray, value,
};

const ALL: usize = usize::MAX;

#[test]
fn weights_go_into_existing_tensors_and_a_late_joiner_catches_up() {
    let [trainer, first, second] = on_npus();
    let late = Peer::remote().spawn(ray()).unwrap();
    finish([
        trainer.register(0, true, ALL),
        first.register(0, true, ALL),
        second.register(0, true, ALL),
    ]);
    let (before, addresses) = value(first.weights());
    assert!(before == (None, contents(0)));

    let sync = WeightSync::new("model").bucket_bytes(50_000);
    assert_says(sync.send(ray(), &trainer, [&first]).unwrap_err(), "has no version");
    let _group = Group::create(ray(), "sync", [&first, &trainer, &second]).unwrap();
    for (version, transport) in [(1, Transport::Yr), (2, Transport::Hccl)] {
        value(trainer.train(version));
        let sent = sync.clone().via(transport).send(ray(), &trainer, [&first, &second]);
        assert_eq!(sent.unwrap(), u64::from(version));
        let expected = (Some(version.into()), contents(version));
        assert!(value(first.weights()) == (expected.clone(), addresses.clone()));
        assert!(value(second.weights()).0 == expected);
    }
    wait_until("the buckets are freed", || value(owned_objects::remote().run_in(&trainer)) == 0);
    let partial = sync.clone().via(Transport::Hccl).send(ray(), &trainer, [&first]);
    assert_says(partial.unwrap_err(), "group of just the source and the targets");

    assert_says(sync.send(ray(), &second, [&late]).unwrap_err(), "no weights named");
    value(late.register(9, false, 4));
    assert_says(
        sync.send(ray(), &second, [&late]).unwrap_err(),
        r#""权重" as uint8[70001] where target 0 has no more"#,
    );
    assert!(value(late.weights()).0 == (None, contents(9)[..4].to_vec()));
    value(late.register(9, false, ALL));
    assert_eq!(sync.send(ray(), &second, [&late]).unwrap(), 2);
    assert!(value(late.weights()).0 == (Some(2), contents(2)));
}

#[test]
fn a_lost_bucket_leaves_its_target_without_a_version_and_spares_the_others() {
    let [unlucky] = on_npus();
    let [trainer, healthy] = [(); 2].map(|()| Peer::remote().spawn(ray()).unwrap());
    finish([
        trainer.register(0, false, ALL),
        healthy.register(0, false, ALL),
        unlucky.register(0, true, ALL),
    ]);
    let sync = WeightSync::new("model").bucket_bytes(50_000);
    value(trainer.train(1));
    sync.send(ray(), &trainer, [&unlucky, &healthy]).unwrap();

    value(trainer.train(2));
    value(inject::remote("aclrtMemcpy@3=507899,aclrtMemcpyAsync@3=507899").run_in(&unlucky));
    assert_says(
        sync.send(ray(), &trainer, [&unlucky, &healthy]).unwrap_err(),
        "targets [0] did not get version 2",
    );
    assert!(value(healthy.weights()).0 == (Some(2), contents(2)));
    assert_eq!(value(unlucky.version()), None);
}
