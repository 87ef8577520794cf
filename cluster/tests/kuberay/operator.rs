//! What the operator refuses, beside the nearest thing that it takes.

use crate::{Cluster, assert_clean, assert_unfixable};

/// The manifest is refused with the first choice in place of `?`, and clean with the second.
#[track_caller]
fn assert_refused(manifest: &str, [refused, taken]: [&str; 2]) {
    assert_unfixable(&manifest.replace('?', refused), "the operator refuses");
    assert_clean(&manifest.replace('?', taken));
}

#[test]
fn a_name_must_leave_room_for_those_that_are_made_from_it() {
    for (kind, longest) in
        [("RayCluster", 53), ("RayJob", 47), ("RayService", 47), ("RayCronJob", 36)]
    {
        let manifest = format!("kind: {kind}\nmetadata:\n  name: ?\n");
        assert_refused(&manifest, [&"a".repeat(longest + 1), &"a".repeat(longest)]);
        assert_refused(&manifest, ["qwen2.5", "qwen2-5"]);
        assert_refused(&manifest, ["910b", "${NAME}"]);
    }
}

#[test]
fn a_group_is_refused_for_its_labels_bounds_and_resources() {
    for (group, spec, choices) in [
        ("rayStartParams: {?: a=b}", "", ["labels", "labels-file"]),
        ("labels: {ray.io/chip: '?'}", "", ["Ascend 910B", "Ascend_910B"]),
        ("labels: {'?': a}", "", ["a/b/c", "a.b/c"]),
        ("minReplicas: ?, maxReplicas: 2", "", ["3", "2"]),
        ("maxReplicas: ?", "", ["-1", "0"]),
        ("resources: {CPU: '1'}, rayStartParams: {?: '1'}", "", ["num-cpus", "port"]),
        ("suspend: true", "enableInTreeAutoscaling: ?", ["true", "false"]),
    ] {
        assert_refused(&Cluster { group, spec, ..Cluster::default() }.text(), choices);
    }
    let v2 = "enableInTreeAutoscaling: true, autoscalerOptions: {version: v2}";
    let restarts = Cluster { spec: v2, pod: "restartPolicy: ?", ..Cluster::default() };
    assert_refused(&restarts.text(), ["Always", "Never"]);
}

#[test]
fn a_cluster_is_refused_for_settings_that_clash() {
    let tolerant = "gcsFaultToleranceOptions: {redisAddress: a}";
    for (variable, spec, choices) in [
        ("?", "", ["REDIS_USERNAME", "REDIS_PASSWORD"]),
        ("?", tolerant, ["REDIS_PASSWORD", "OTHER"]),
        ("?", "", ["RAY_REDIS_ADDRESS", "OTHER"]),
        ("RAY_enable_autoscaler_v2", "enableInTreeAutoscaling: ?", ["false", "true"]),
        ("A", "authOptions: {mode: token}, rayVersion: ?", ["2.9.0", "2.52.0"]),
    ] {
        let container = format!("{{env: [{{name: {variable}, value: '1'}}]}}");
        let head = format!("headGroupSpec: {{template: {{spec: {{containers: [{container}]}}}}}}");
        assert_refused(&format!("kind: RayCluster\nspec: {{{head}, {spec}}}\n"), choices);
    }
}

#[test]
fn a_job_is_refused_for_settings_that_clash() {
    for (spec, choices) in [
        ("ttlSecondsAfterFinished: 9, shutdownAfterJobFinishes: ?", ["false", "true"]),
        ("suspend: ?", ["true", "false"]),
        ("clusterSelector: {ray.io/cluster: a}, backoffLimit: ?", ["1", "0"]),
        ("clusterSelector: {?: a}", ["cluster", "ray.io/cluster"]),
        ("submitterConfig: {}, submissionMode: ?", ["SidecarMode", "K8sJobMode"]),
        ("runtimeEnvYAML: ?", ["{pip: [a]}", "'pip: [a]'"]),
    ] {
        assert_refused(&format!("kind: RayJob\nspec: {{{spec}}}\n"), choices);
    }
}
