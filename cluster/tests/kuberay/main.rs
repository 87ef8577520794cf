//! Checking, mending and writing KubeRay manifests.

mod check;
mod commands;
mod devices;
mod forms;
mod generate;
mod large;
mod operator;
mod real_ray;
mod requests;

use std::process::Command;

use ray_ascend_cluster::kuberay::{self, Report};
use testkit::assert_has;

/// A RayCluster with one group of workers. Each part is a list of entries in YAML's flow style.
#[derive(Clone, Copy, Default)]
struct Cluster<'a> {
    metadata: &'a str,
    spec: &'a str,
    group: &'a str,
    pod: &'a str,
    container: &'a str,
    limits: &'a str,
}

const AUTOSCALER: &str = "enableInTreeAutoscaling: true";
const TWO_NPUS: &str = "huawei.com/Ascend910: 2";
const DECLARES_TWO_NPUS: &str = r#"rayStartParams: {resources: "'{\"NPU\": 2}'"}"#;

impl Cluster<'_> {
    fn spec(&self) -> String {
        let Self { spec, group, pod, container, limits, .. } = self;
        format!(
            "{{workerGroupSpecs: [{{template: {{spec: {{containers: [{{resources: {{limits: \
             {{{limits}}}}}, {container}}}], {pod}}}}}, {group}}}], {spec}}}"
        )
    }

    fn text(&self) -> String {
        format!("kind: RayCluster\nmetadata: {{{}}}\nspec: {}\n", self.metadata, self.spec())
    }
}

#[track_caller]
fn check(manifest: impl AsRef<[u8]>) -> Report {
    kuberay::check(manifest.as_ref()).unwrap()
}

#[track_caller]
fn refusal(input: impl AsRef<[u8]>) -> String {
    kuberay::check(input.as_ref()).map(drop).unwrap_err().to_string()
}

/// Each finding's line and message.
#[track_caller]
fn findings(manifest: impl AsRef<[u8]>) -> Vec<(usize, String)> {
    check(manifest).findings.into_iter().map(|finding| (finding.line, finding.message)).collect()
}

#[track_caller]
fn mended(manifest: &str) -> String {
    String::from_utf8(check(manifest).mended).unwrap()
}

/// The mended manifest, which must have no finding left.
#[track_caller]
fn mend(manifest: &str) -> String {
    let found = check(manifest).findings;
    assert!(found.iter().all(|finding| finding.fixable), "{manifest}\n{found:#?}");
    assert_clean(&mended(manifest));
    mended(manifest)
}

#[track_caller]
fn assert_clean(manifest: &str) {
    assert_eq!(findings(manifest), [], "{manifest}");
    assert_eq!(mended(manifest), manifest);
}

/// The manifest has one finding, which is left to a person.
#[track_caller]
fn assert_unfixable(manifest: &str, expected: &str) {
    let found = check(manifest).findings;
    assert!(found.len() == 1 && !found[0].fixable, "{manifest}\n{found:#?}");
    assert_has(&found[0].message, &[expected]);
    assert_eq!(mended(manifest), manifest);
}

/// What a script prints.
fn bash(script: &str) -> String {
    String::from_utf8(Command::new("bash").args(["-c", script]).output().unwrap().stdout).unwrap()
}

#[test]
fn each_manifest_from_the_field_gets_the_verdict_of_its_name() {
    let read = |name: &str| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kuberay/manifests");
        std::fs::read_to_string(format!("{folder}/{name}.yaml")).unwrap()
    };
    assert_clean(&read("right-limit-only-without-autoscaler"));
    assert_clean(&read("right-own-command-with-eval"));
    assert_eq!(mend(&read("wrong-own-command-without-eval")), read("right-own-command-with-eval"));
    assert_has(&mend(&read("wrong-number-as-env-value")), &[r#"value: "1800""#]);
    for (name, line, expected) in [
        ("wrong-empty-visible-list", 20, "ASCEND_RT_VISIBLE_DEVICES hides them all"),
        ("wrong-job-asks-for-gpu", 6, "asks for 1 GPU, but the cluster declares NPU"),
        ("wrong-labels-in-start-params", 13, "refuses `labels`"),
        ("wrong-llm-asks-for-too-many", 14, "asks for 2 NPU, but no pod has more than 1"),
        ("wrong-npu-without-device-limit", 13, "gets no such device"),
        ("wrong-own-ray-start-drops-params", 20, "drops rayStartParams"),
    ] {
        assert_unfixable(&read(name), expected);
        assert_eq!(findings(read(name))[0].0, line, "{name}");
    }
}
