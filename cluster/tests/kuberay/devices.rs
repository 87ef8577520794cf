//! What a group declares to Ray, against what the container of Ray gets.

use testkit::assert_has;

use crate::{
    AUTOSCALER, Cluster, DECLARES_TWO_NPUS, TWO_NPUS, assert_clean, assert_unfixable, mend,
};

fn declared() -> Cluster<'static> {
    Cluster { group: DECLARES_TWO_NPUS, ..Cluster::default() }
}

#[test]
fn a_limit_needs_a_declaration_only_where_nobody_else_makes_one() {
    for (limits, spec, group, added) in [
        (TWO_NPUS, "", "", None),
        (TWO_NPUS, AUTOSCALER, "", Some("NPU")),
        (TWO_NPUS, "", "rayStartParams: {num-gpus: '2'}", Some("NPU")),
        ("habana.ai/gaudi: 2", AUTOSCALER, "", Some("HPU")),
        ("hygon.com/dcu: 2", "", "", Some("DCU")),
        ("nvidia.com/gpu: 2", AUTOSCALER, "", None),
        ("google.com/tpu: 2", AUTOSCALER, "", None),
    ] {
        let manifest = Cluster { limits, spec, group, ..Cluster::default() }.text();
        match added {
            Some(name) => assert_has(&mend(&manifest), &[&format!(r#"'{{\"{name}\": 2}}'"#)]),
            None => assert_clean(&manifest),
        }
    }
}

#[test]
fn a_declaration_needs_a_device_by_some_way() {
    for limits in ["", "cpu: 8", "rdma/hca: 1", "huawei.com/Ascend910: 0", "nvidia.com/gpu: 2"] {
        assert_unfixable(&Cluster { limits, ..declared() }.text(), "gets no such device");
    }
    let in_map = Cluster { group: "resources: {DCU: '1'}", ..declared() };
    assert_unfixable(&in_map.text(), "declares 1 DCU to Ray, but its container gets no");
    for cluster in [
        Cluster { container: "securityContext: {privileged: true}", ..declared() },
        Cluster { container: "env: [{name: ASCEND_VISIBLE_DEVICES, value: '4,5'}]", ..declared() },
        Cluster { container: "env: [{name: RAY_ASCEND_SIM, value: '2'}]", ..declared() },
        Cluster { pod: "volumes: [hostPath: {path: /dev/davinci0}]", ..declared() },
        Cluster { limits: "huawei.com/npu-core: 8", ..declared() },
        Cluster { group: "rayStartParams: {num-gpus: '2'}", ..declared() },
    ] {
        assert_clean(&cluster.text());
    }
}

#[test]
fn a_misspelt_limit_of_npus_is_reported_with_the_likely_name() {
    for (written, meant) in [
        ("huawei.com/ascend910", "Ascend910"),
        ("huawei.com/Ascend-910", "Ascend910"),
        ("hauwei.com/Ascend910", "Ascend910"),
        ("Huawei.com/Acsend910", "Ascend910"),
        ("huawei.com/Ascend9100", "Ascend910"),
        ("Ascend910", "Ascend910"),
        ("huawei.com/Ascend310p", "Ascend310P"),
        ("huawei.cn/Ascend910B4-1", "Ascend910B4-1"),
        ("huawei.com/ascend1980", "ascend-1980"),
        ("huawei.com/NPU", "npu"),
    ] {
        let limits = &format!("{written}: 2");
        let advice = format!("probably huawei.com/{meant}:");
        assert_unfixable(&Cluster { limits, ..declared() }.text(), &advice);
        assert_clean(&Cluster { limits, ..Cluster::default() }.text());
    }
}

#[test]
fn the_names_of_real_plugins_are_not_taken_for_misspelt() {
    let chips = "Ascend910 Ascend310 Ascend310P Ascend310B Ascend910A Ascend910B3 Ascend910B4-1 \
        Ascend910-2c Ascend310P-4c.3cpu ascend-1980 ascend-310 ascend-snt9 ascend-snt3 npu";
    for chip in chips.split(' ') {
        let others = "huawei.com/Ascend910B-memory: 9, huawei.com/npu-core: 4, rdma/hca: 1, cpu: 8";
        let limits = &format!("huawei.com/{chip}: 2, {others}");
        assert_clean(&Cluster { limits, ..declared() }.text());
    }
}

#[test]
fn a_limit_on_a_later_container_gives_ray_nothing() {
    let after = |first: &str, group, limits| {
        let manifest = Cluster { group, limits, container: "name: ray-worker", ..declared() };
        manifest.text().replace("containers: [", &format!("containers: [name: {first}, "))
    };
    for (group, limits) in [
        (DECLARES_TWO_NPUS, TWO_NPUS),
        ("", TWO_NPUS),
        ("rayStartParams: {num-gpus: '1'}", "nvidia.com/gpu: 1"),
    ] {
        assert_unfixable(&after("logger", group, limits), "runs Ray in the first");
    }
    assert_clean(&after("ray", "", TWO_NPUS));
}

#[test]
fn a_visible_list_must_leave_what_is_declared() {
    let with = |cluster: Cluster, name: &str, rest: &str| {
        let env = format!("{}env: [{{name: {name}_VISIBLE_DEVICES, {rest}}}]", cluster.container);
        Cluster { container: &env, ..cluster }.text()
    };
    let npus = Cluster { limits: TWO_NPUS, ..declared() };
    for rest in ["value: ''", "value: NoDevFiles", "value: null", ""] {
        assert_unfixable(&with(npus, "ASCEND_RT", rest), "hides them all");
        assert_unfixable(&with(Cluster { group: "", ..npus }, "ASCEND_RT", rest), "hides them all");
        assert_clean(&with(Cluster::default(), "ASCEND_RT", rest));
    }
    assert_unfixable(&with(npus, "ASCEND_RT", "value: '4,5'"), "ids start at 0");
    assert_has(&mend(&with(npus, "ASCEND_RT", "value: '1'")), &[r#"NPU\": 1"#]);

    let privileged = Cluster { container: "securityContext: {privileged: true}, ", ..declared() };
    assert_clean(&with(privileged, "ASCEND_RT", "value: '4,5'"));
    assert_unfixable(&with(privileged, "ASCEND_RT", "value: '4'"), "`ray start` fails");

    let gpus = |limits| Cluster { limits, ..Cluster::default() };
    assert_unfixable(&with(gpus("nvidia.com/gpu: 2"), "CUDA", "value: '0'"), "declares them all");
    assert_unfixable(&with(gpus("amd.com/gpu: 2"), "HIP", "value: ''"), "hides them all");
    assert_clean(&with(gpus("nvidia.com/gpu: 2"), "HIP", "value: ''"));

    // The list may be as short as the declaration, and then a higher count would stop the pod.
    let of_eight = Cluster { limits: "huawei.com/Ascend910: 8", ..declared() };
    assert_clean(&with(of_eight, "ASCEND_RT", "valueFrom: {configMapKeyRef: {key: a}}"));
    let exported = "args: ['export ASCEND_RT_VISIBLE_DEVICES=0,1']";
    assert_clean(&Cluster { container: exported, ..of_eight }.text());
}

#[test]
fn a_limit_is_a_whole_number_and_a_map_holds_quantities() {
    let half = Cluster { limits: "huawei.com/Ascend910: 500m", ..Cluster::default() };
    assert_unfixable(&half.text(), "whole number");
    let misplaced = Cluster { group: "resources: {limits: {cpu: 1}}", ..Cluster::default() };
    assert_unfixable(&misplaced.text(), "belong in the template");
    let gpus = |count| {
        let group = format!("resources: {{nvidia.com/gpu: \"{count}\", memory: 8Gi}}");
        Cluster { group: &group, limits: "nvidia.com/gpu: 2", ..Cluster::default() }.text()
    };
    assert_eq!(mend(&gpus(8)), gpus(2));
}
