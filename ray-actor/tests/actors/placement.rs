use std::collections::BTreeSet;
use std::time::Duration;

use ray_actor::{ErrorKind, PlacementGroup, Strategy};
use testkit::PATIENCE;

use crate::support::{Counter, CounterHandle, accelerators, ray, variable};

/// The actor's one device, which must also be all that it can see.
pub(crate) fn device(actor: &CounterHandle, resource: &str, list: &str) -> String {
    let ids = accelerators::remote(resource).run_in(actor).get().unwrap();
    assert_eq!(ids, [variable::remote(list).run_in(actor).get().unwrap().unwrap()]);
    ids[0].clone()
}

#[test]
fn actors_get_distinct_devices_of_the_nodes_visible_list() {
    const LIST: &str = "ASCEND_RT_VISIBLE_DEVICES";
    let group = PlacementGroup::of([[("NPU", 1.0)]; 2]).reserve(ray()).unwrap();
    let on_npu = || Counter::remote(0).resource("NPU", 1).env(LIST, "4,5,6,7");
    let actors = [on_npu(), on_npu().bundle(&group, 0), on_npu().bundle(&group, 1)];
    let actors = actors.map(|actor| actor.spawn(ray()).unwrap());
    let unnarrowed =
        on_npu().env("RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES", "1").spawn(ray()).unwrap();

    let mut ids: BTreeSet<_> = actors.iter().map(|actor| device(actor, "NPU", LIST)).collect();
    ids.extend(accelerators::remote("NPU").run_in(&unnarrowed).get().unwrap());
    assert_eq!(Vec::from_iter(ids), ["4", "5", "6", "7"]);
    assert_eq!(variable::remote(LIST).run_in(&unnarrowed).get().unwrap().unwrap(), "4,5,6,7");

    assert_eq!(
        on_npu().bundle(&group, 2).spawn(ray()).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let greedy = on_npu().resource("NPU", 2).bundle(&group, 0);
    assert_eq!(greedy.spawn(ray()).unwrap_err().kind(), ErrorKind::Infeasible);
}

#[test]
fn halves_of_a_dcu_share_a_card_and_a_whole_one_does_not() {
    let place = |share: f64| {
        let actor = Counter::remote(0).resource("DCU", share).spawn(ray()).unwrap();
        (device(&actor, "DCU", "HIP_VISIBLE_DEVICES"), actor)
    };
    let [whole, first, second] = [1.0, 0.5, 0.5].map(place);
    assert!(first.0 == second.0 && first.0 != whole.0, "{whole:?} {first:?} {second:?}");
}

#[test]
fn a_request_that_no_node_can_meet_says_what_there_is() {
    let error = Counter::remote(0).resource("XPU", 1).spawn(ray()).unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Infeasible);
    assert!(text.contains(r#"no node has {"XPU": 1}"#) && text.contains(r#""DCU": 2"#), "{text}");

    let group = |name, count| PlacementGroup::of(vec![[(name, 1.0)]; count]);
    for (group, kind) in [
        (group("XPU", 1), ErrorKind::Infeasible),
        (group("NPU", 5), ErrorKind::Infeasible),
        (group("XPU", 1).wait_for_nodes().timeout(Duration::ZERO), ErrorKind::TimedOut),
        (
            group("CPU", 2).strategy(Strategy::StrictSpread).timeout(Duration::ZERO),
            ErrorKind::TimedOut,
        ),
    ] {
        assert_eq!(group.reserve(ray()).unwrap_err().kind(), kind);
    }
    for amount in [-1.0, 1.5, 1e-9, f64::NAN, f64::INFINITY] {
        let error = Counter::remote(0).resource("NPU", amount).spawn(ray()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn an_actor_waits_for_a_resource_until_its_holder_ends() {
    let spawn = || Counter::remote(1).resource("slot", 1).spawn(ray()).unwrap();
    let holder = spawn();
    holder.ready().get().unwrap();
    let result = spawn().add(1);
    let error = result.get_timeout(Duration::from_millis(300)).unwrap_err();
    assert!(error.to_string().contains("waits for resources"), "{error}");
    drop(holder);
    assert_eq!(result.get_timeout(PATIENCE).unwrap(), 2);
}
