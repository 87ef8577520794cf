use std::time::Duration;

use ray_ascend::{Error, Transport, WeightSync};

use crate::support::{Peer, assert_says, contents, finish, inject, on_npus, ray, value};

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
    for (version, transport) in [(1, Transport::Yr), (2, Transport::Hccl)] {
        value(trainer.train(version));
        let sent = sync.clone().via(transport).send(ray(), &trainer, [&first, &second]);
        assert_eq!(sent.unwrap(), u64::from(version));
        let expected = (Some(version.into()), contents(version));
        assert!(value(first.weights()) == (expected.clone(), addresses.clone()));
        assert!(value(second.weights()).0 == expected);
    }

    assert_says(sync.send(ray(), &second, [&late]).unwrap_err(), "no weights named");
    value(late.register(9, false, 4));
    assert_says(
        sync.send(ray(), &second, [&late]).unwrap_err(),
        r#"in target 0, there is no "权重", which the source has as uint8[70001]"#,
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

#[test]
fn a_stalled_target_is_named_at_the_deadline() {
    let (trainer, [target]) = (Peer::remote().spawn(ray()).unwrap(), on_npus());
    finish([trainer.register(0, false, ALL), target.register(0, true, ALL), trainer.train(1)]);
    let sync = WeightSync::new("model").bucket_bytes(50_000);
    sync.send(ray(), &trainer, [&target]).unwrap();

    value(inject::remote("aclrtMemcpy=hang,aclrtMemcpyAsync=hang").run_in(&target));
    let sync = sync.timeout(Duration::from_secs(10));
    let error = sync.send(ray(), &trainer, [&target]).unwrap_err();
    assert!(matches!(error, Error::TimedOut(_)), "{error}");
    assert_says(error, "targets [0] did not get version 1");
    target.kill().unwrap();
}

#[test]
fn a_target_that_dies_in_a_transfer_by_hccl_fails_the_sync() {
    let [trainer, target] = &on_npus();
    finish([trainer.register(0, true, ALL), target.register(0, true, ALL), trainer.train(1)]);
    value(inject::remote("HcclRecv=die").run_in(target));
    let sync = WeightSync::new("model").via(Transport::Hccl);
    let error = sync.send(ray(), trainer, [target]).unwrap_err().to_string();
    assert!(["died", "unavailable"].iter().any(|word| error.contains(word)), "{error}");
    assert!(value(trainer.weights()).0 == (Some(1), contents(1)));
}
