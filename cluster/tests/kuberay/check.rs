//! The form of a value: what is found in it, and what it is mended to.

use testkit::assert_has;

use crate::{assert_clean, assert_unfixable, check, findings, mend, mended};

pub(crate) const FAULTY: &str = include_str!("manifests/faulty.yaml");
pub(crate) const MENDED: &str = include_str!("manifests/mended.yaml");

const RIGHT: &str = r#""'{\"NPU\": 1}'""#;
pub(crate) const WELL_QUOTED: [&str; 3] =
    [RIGHT, r#"'"{\"NPU\": 1}"'"#, ">-\n        '{\"NPU\": 1}'"];
/// Ways to mean one NPU, and a part of the finding for each.
pub(crate) const BADLY_QUOTED: [(&str, &str); 15] = [
    (r#"'{"NPU": 1}'"#, "Got unexpected extra argument (1})"),
    (r#""{\"NPU\": 1}""#, "Got unexpected extra argument (1})"),
    (r#"'{"NPU":1}'"#, "`{NPU:1}`"),
    (r#"'"{"NPU": 1}"'"#, "`{NPU: 1}`"),
    (r#""\"{'NPU': 1}\"""#, "not a JSON map"),
    (r#"'{\"NPU\":1}'"#, "autoscaler"),
    (r#""'{\"NPU\": 1.0}'""#, "autoscaler"),
    (r#""'{\"NPU\": 1}""#, "no end to a quote"),
    (r#"{"NPU": 1}"#, "wants a string"),
    ("{NPU:1}", "wants a string"),
    ("\n        NPU: 1", "wants a string"),
    ("|\n        '{\"NPU\": 1}'", "line break"),
    ("‘{“NPU”: 1}’", "curly"),
    ("'{“NPU”：1}'", "curly"),
    ("{“NPU”: 1}", "wants a string"),
];
const RESOURCES_LINE: usize = 8;

/// An autoscaling cluster whose head gets one NPU, with this as its `resources` parameter.
pub(crate) fn cluster(resources: &str) -> String {
    format!(
        "kind: RayCluster
metadata: {{name: a, namespace: b}}
spec:
  enableInTreeAutoscaling: true
  workerGroupSpecs: []
  headGroupSpec:
    rayStartParams:
      resources: {resources}
    template:
      spec:
        containers:
          - resources:
              limits:
                cpu: 1
                huawei.com/Ascend910: 1
"
    )
}

fn without_autoscaler(resources: &str) -> String {
    cluster(resources).replace("Autoscaling: true", "Autoscaling: false")
}

fn with_parameters(parameters: &str) -> String {
    cluster("").replace("    rayStartParams:\n      resources: \n", parameters)
}

#[test]
fn each_fault_is_found_at_its_line_and_only_those_lines_change() {
    let expected = [
        (20, "wants a string for num-cpus"),
        (31, "unexpected extra argument (1})"),
        (37, r#"group "undeclared" gets 1 of huawei.com/Ascend910, but declares no NPU"#),
        (41, "declares 8 NPU"),
        (54, "asks for 1 NPU, but the cluster declares DCU"),
        (59, "gets 2 of hygon.com/dcunum, but declares it to Ray as NPU"),
        (83, "asks for 0.5 NPU, but the cluster declares DCU"),
        (87, "declares 4 DCU"),
    ];
    let found = findings(FAULTY);
    assert_eq!(found.len(), expected.len(), "{found:#?}");
    for ((line, message), (expected_line, part)) in found.iter().zip(expected) {
        assert_eq!(*line, expected_line, "{message}");
        assert_has(message, &[part]);
    }
    assert_eq!(mend(FAULTY), MENDED);
}

#[test]
fn bad_quoting_is_explained_and_mended() {
    for (value, expected) in BADLY_QUOTED {
        let found = findings(cluster(value));
        let [(RESOURCES_LINE, message)] = &found[..] else { panic!("{value}: {found:?}") };
        assert_has(message, &[expected, RIGHT]);
        let kept_break = if value.starts_with('\n') { "\n        " } else { "" };
        assert_eq!(mend(&cluster(value)), cluster(&format!("{kept_break}{RIGHT}")));
    }
    assert_has(&findings(cluster(r#"'{"NPU":1,"rack":2}'"#))[0].1, &["braces"]);
}

#[test]
fn a_correct_manifest_has_no_finding_and_comes_back_unchanged() {
    let others = [
        MENDED.to_owned(),
        with_parameters("    resources: {NPU: \"1\", CPU: \"4\"}\n"),
        without_autoscaler(r#"'"{\"NPU\": $NPUS}"'"#),
        without_autoscaler(r#"'{\"NPU\":1}'"#),
        cluster(RIGHT).replace("huawei.com/Ascend910: 1", "huawei.com/Ascend910B-memory: 2000"),
        with_parameters("").replace("huawei.com/Ascend910", "nvidia.com/gpu"),
        with_parameters("    rayStartParams: {num-gpus: '1'}\n")
            .replace("huawei.com/Ascend910", "hygon.com/dcu"),
        "kind: Pod\n".to_owned(),
    ];
    for manifest in WELL_QUOTED.map(cluster).into_iter().chain(others) {
        assert_clean(&manifest);
    }
}

#[test]
fn a_missing_resource_is_added_in_the_style_of_its_map() {
    let flow = format!("    rayStartParams: {{resources: {RIGHT}}}\n");
    for (before, after) in [
        ("", flow.clone()),
        ("    rayStartParams: {}\n", flow.clone()),
        ("    rayStartParams:\n", flow.clone()),
        ("    rayStartParams: null\n", flow.clone()),
        ("    rayStartParams: {a: b}\n", flow.replace("}\n", ", a: b}\n")),
        (
            "    resources:\n      CPU: '4'\n",
            "    resources:\n      NPU: \"1\"\n      CPU: '4'\n".into(),
        ),
        ("    resources: {npu: 1}\n", "    resources: {NPU: \"1\"}\n".into()),
    ] {
        assert_eq!(mend(&with_parameters(before)), with_parameters(&after));
    }
    let worker = |parameters: &str| {
        let template = "{spec: {containers: [resources: {limits: {hygon.com/dcu: 1}}]}}";
        format!(
            "kind: RayCluster\nspec:\n  workerGroupSpecs:\n  - {parameters}template: {template}\n"
        )
    };
    assert_eq!(
        mend(&worker("")),
        worker(&format!("{}    ", flow.trim_start().replace("NPU", "DCU")))
    );
}

#[test]
fn other_values_are_mended_too() {
    let with = |line: &str| cluster(&format!("{RIGHT}\n      {line}"));
    assert_eq!(mend(&with("block: true")), with("block: \"true\""));
    assert_eq!(mend(&with("port: ‘6379’")), with("port: \"6379\""));
    assert_eq!(
        mend(&with(r#"system-config: '{"a": 1}'"#)),
        with(r#"system-config: "'{\"a\": 1}'""#)
    );
    let right = cluster(RIGHT);
    assert_eq!(mend(&right.replace("cpu: 1", "cpu: “1”")), right.replace("cpu: 1", "cpu: \"1\""));
    let of_kind = |kind| right.replace("RayCluster", kind);
    assert_eq!(mend(&of_kind("raycluster")), of_kind("\"RayCluster\""));
    let on_gpus = |count| {
        with(count).replace(
            "huawei.com/Ascend910: 1",
            "huawei.com/Ascend910: 1\n                amd.com/gpu: 1",
        )
    };
    assert_eq!(mend(&on_gpus("num-gpus: 4")), on_gpus("num-gpus: \"1\""));
}

#[test]
fn what_needs_a_choice_is_reported_and_left_alone() {
    let right = cluster(RIGHT);
    assert_unfixable(&cluster(r#""'{\"NPU\": 0.5}'""#), "whole number");
    assert_unfixable(&cluster(r#""'{\"GPU\": 1}'""#), "num-gpus");
    assert_unfixable(&cluster(&format!("{RIGHT}\n      memory: 8Gi")), "without a unit");
    assert_unfixable("apiVersion: ray.io/v1\nkind: Cluster\n", "has no kind");
    assert_unfixable("apiVersion: ray.io/v1\nKind: RayJob\n", "has no kind");
    assert_unfixable(&cluster("lots"), "not a JSON map");
    assert_unfixable(&(right.clone() + "    resources: {NPU: '1'}\n"), "Keep one of the two");
    assert_unfixable(
        &(right.clone() + "              requests: {huawei.com/Ascend910: 2}\n"),
        "equal",
    );
    let list = "            env: [{name: ASCEND_RT_VISIBLE_DEVICES, value: '1,0'}]\n";
    assert_unfixable(&(right.clone() + list), "ascending");
    let filled_in = cluster(r#"'"{\"NPU\": $NPUS}"'"#);
    assert_unfixable(&filled_in, "autoscaler");
    let job = "---\nkind: RayJob\nmetadata: {namespace: b}\nspec:\n  \
               clusterSelector: {ray.io/cluster: a}\n  entrypointResources: '{\"NPU\": 2}'\n";
    assert_unfixable(&(right + job), "no pod has more than 1");
}

#[test]
fn a_shared_value_is_mended_once_and_only_if_that_suits_all_its_users() {
    let sharing = |value: &str, limit: &str| {
        let worker = format!(
            "  workerGroupSpecs:\n    - rayStartParams: *shared\n      \
             template: {{spec: {{containers: [resources: {{limits: {{{limit}}}}}]}}}}\n"
        );
        let head = cluster(value).replace("  workerGroupSpecs: []\n", "");
        head.replace("rayStartParams:", "rayStartParams: &shared") + &worker
    };
    let alike = |value| sharing(value, "huawei.com/Ascend910: 1");
    assert_eq!(findings(alike(r#"'{"NPU": 1}'"#)).len(), 1);
    assert_eq!(mend(&alike(r#"'{"NPU": 8}'"#)), alike(RIGHT));

    assert_unfixable(&sharing(RIGHT, "huawei.com/Ascend910: 2"), "through an anchor");
    assert_unfixable(&sharing(r#""'{}'""#, "cpu: 1"), "through an anchor");
    let badly_quoted = sharing(r#"'{"NPU": 1}'"#, "huawei.com/Ascend910: 2");
    assert_eq!(mended(&badly_quoted), sharing(RIGHT, "huawei.com/Ascend910: 2"));
    assert!(check(badly_quoted).findings.iter().any(|finding| !finding.fixable));
}

#[test]
fn a_number_or_boolean_where_kubernetes_wants_a_string_gets_quotes() {
    let with = |value: &str| {
        format!(
            "kind: RayCluster
metadata: {{annotations: {{a: {value}}}, labels: {{b: {value}}}, generation: 1}}
spec:
  rayVersion: {value}
  autoscalerOptions: {{env: [{{name: C, value: {value}}}]}}
  headGroupSpec:
    template:
      spec:
        nodeSelector: {{d: {value}}}
        tolerations: [{{key: e, value: {value}, tolerationSeconds: 5}}]
        initContainers: [{{args: [sleep, {value}]}}]
        containers: [{{env: [{{name: F, value: {value}}}], ports: [containerPort: 80]}}]
"
        )
    };
    for value in ["1800", "2.50", "010", "0x1F", "true", "off"] {
        assert_eq!(findings(with(value)).len(), 8, "{value}");
        assert_eq!(mend(&with(value)), with(&format!("\"{value}\"")));
    }
    assert_clean(&with("2.61.0"));
}
