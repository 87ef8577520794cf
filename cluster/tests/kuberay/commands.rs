//! A pod's own command. Real bash decides what each pod gives to `ray start`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::{assert_has, tree};

use crate::{
    AUTOSCALER, Cluster, DECLARES_TWO_NPUS, TWO_NPUS, assert_clean, assert_unfixable, check, mend,
    mended,
};

const VARIABLE: &str = "KUBERAY_GEN_RAY_START_CMD";
const OVERWRITE: &str = "annotations: {ray.io/overwrite-container-cmd: 'true'}";

/// A cluster as JSON. In `script`, `LINE` stands for the operator's variable.
fn pod(is_overwritten: bool, script: &str, resources: &str) -> String {
    let container = json!({
        "command": ["bash", "-c"],
        "args": [script.replace("LINE", VARIABLE)],
        "resources": {"limits": {"huawei.com/Ascend910": 2}},
    });
    let template = json!({"spec": {"containers": [container]}});
    let head = json!({"rayStartParams": {"resources": resources}, "template": template});
    let annotations = json!({"ray.io/overwrite-container-cmd": is_overwritten.to_string()});
    json!({"kind": "RayCluster", "metadata": {"annotations": annotations}, "spec": {"headGroupSpec": head}})
        .to_string()
}

/// Builds the pod's command as the operator does, and runs it with a `ray` in `folder` that prints
/// its arguments. Returns the resources of the first `ray start`, if it could read them.
fn started_with(folder: &Path, manifest: &str) -> Option<Value> {
    let cluster: Value = serde_json::from_str(manifest).unwrap();
    let text = |path| cluster.pointer(path).unwrap().as_str().unwrap();
    let resources = text("/spec/headGroupSpec/rayStartParams/resources");
    let line = format!("ray start --head  --resources={resources} ");
    let script = text("/spec/headGroupSpec/template/spec/containers/0/args/0");
    let is_overwritten = text("/metadata/annotations/ray.io~1overwrite-container-cmd") == "true";
    let script = match is_overwritten || script.contains("ray start") {
        true => script.to_owned(),
        false => format!(" bash  -c  {script}  && ulimit -n 256; {line}"),
    };
    let script = script.replace(&format!("$({VARIABLE})"), &line);

    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    let output = bash.args(["-c", &script]).env(VARIABLE, line).env("PATH", path).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let start = output.lines().find_map(|line| line.strip_prefix("start|--head|"))?;
    let start = start.strip_prefix("--resources=")?;
    serde_json::from_str(start.strip_prefix('|').unwrap_or(start).strip_suffix('|')?).ok()
}

#[test]
fn a_pod_has_a_finding_exactly_when_it_is_wrong_and_a_fix_never_stops_it() {
    let folder = tree(["ray=#!/bin/sh\nprintf '%s|' \"$@\"; echo"]);
    fs::set_permissions(folder.path().join("ray"), Permissions::from_mode(0o755)).unwrap();
    let scripts = [
        "$LINE",
        "${LINE}",
        "true; $LINE 2>&1",
        "true && exec $LINE",
        "A=1 $LINE",
        "if true; then\n  $LINE\nfi\n",
        "\"$LINE\"",
        "eval \"$LINE\"",
        "eval $LINE",
        "exec bash -c \"$LINE\"",
        "true; $(LINE)",
        "echo \"$LINE\" >/dev/null; eval \"$LINE\"",
        "true # not $LINE",
        "true",
        "true;",
        "true\n",
        "echo before ray start",
        "ray start --head",
        "ray start --head --resources={\"NPU\": 2}",
    ];
    let values = [r#"'{"NPU": 2}'"#, r#"{"NPU":2}"#, r#"{"NPU": 2}"#, r#"{"NPU":8}"#];
    let right = Some(json!({"NPU": 2}));
    for (script, is_overwritten) in scripts.iter().flat_map(|s| [(s, true), (s, false)]) {
        for value in values {
            let manifest = pod(is_overwritten, script, value);
            let (found, mended) = (check(&manifest).findings, mended(&manifest));
            let [before, after] = [&manifest, &mended].map(|m| started_with(folder.path(), m));
            let story = format!("{manifest}\n{found:#?}\n{mended}");
            assert_eq!(found.is_empty(), before == right, "{story}");
            assert!(before.is_none() || after.is_some(), "{story}");
            assert_eq!(found.iter().all(|finding| finding.fixable), after == right, "{story}");
        }
    }
}

#[test]
fn a_bare_variable_gains_eval_only_when_a_value_needs_it() {
    let command = format!("command: [bash, -c, 'ulimit -n 65536; ${VARIABLE}']");
    let bare = Cluster { metadata: OVERWRITE, container: &command, ..Cluster::default() };
    let npus = Cluster { limits: TWO_NPUS, ..bare };
    for cluster in [
        npus,
        Cluster { group: "rayStartParams: {node-ip-address: $(POD_IP)}", ..bare },
        Cluster { group: r#"rayStartParams: {system-config: '{"a":1}'}"#, ..bare },
        Cluster { group: "resources: {CPU: '4'}", ..bare },
    ] {
        assert_clean(&cluster.text());
    }
    for cluster in [
        Cluster { spec: AUTOSCALER, ..npus },
        Cluster { group: "resources: {NPU: '2'}", ..npus },
        Cluster { limits: "google.com/tpu: 4", ..bare },
        Cluster { group: "rayStartParams: {node-ip-address: $POD_IP}", ..bare },
        Cluster { metadata: "", group: DECLARES_TWO_NPUS, ..npus },
    ] {
        assert_has(&mend(&cluster.text()), &[&format!("; eval \"${VARIABLE}\"'")]);
    }
    let with_password =
        Cluster { group: "rayStartParams: {redis-password: a$b}", spec: AUTOSCALER, ..npus };
    assert_eq!(mended(&with_password.text()), with_password.text());
    let dcus = mend(&Cluster { limits: "hygon.com/dcu: 2", ..bare }.text());
    assert_has(&dcus, &[&command, r#"resources: "{\"DCU\":2}""#]);
}

#[test]
fn a_ray_start_of_the_pod_must_carry_what_the_group_declares() {
    let own = |flags: &str, group, spec| {
        let script = json!(format!("ray start \\\n --address=head:6379 {flags} --block"));
        let container = format!("command: [bash, -c, {script}]");
        Cluster { container: &container, limits: TWO_NPUS, group, spec, ..Cluster::default() }
            .text()
    };
    for flags in [r#"--resources='{"NPU": 2}'"#, r#"--resources "{\"NPU\": 2}""#, "$FLAGS"] {
        assert_clean(&own(flags, DECLARES_TWO_NPUS, AUTOSCALER));
        assert_clean(&own(flags, "", ""));
    }
    assert_clean(&own("", "rayStartParams: {dashboard-host: 0.0.0.0}", ""));
    assert_unfixable(
        &own("--temp-dir $DIR", "resources: {NPU: '2'}", ""),
        "does not get the declared NPU",
    );
    assert_unfixable(&own("", "rayStartParams: {num-cpus: '0'}", ""), "the declared num-cpus");
    assert_unfixable(&own(r#"--resources='{"NPU": 8}'"#, "", ""), "declares 8 NPU");
    assert_unfixable(&own(r#"--resources='{"NPU": 2}'"#, "", AUTOSCALER), "to the autoscaler");

    let listed = r#"command: [ray, start, '--resources={"NPU": 2}']"#;
    let listed = Cluster { container: listed, limits: TWO_NPUS, ..Cluster::default() };
    assert_clean(&Cluster { metadata: OVERWRITE, ..listed }.text());
    assert_unfixable(&listed.text(), "the shell splits");
}

#[test]
fn nothing_is_changed_for_a_script_that_the_manifest_does_not_show() {
    let script =
        Cluster { metadata: OVERWRITE, container: "command: [/start.sh]", ..Cluster::default() };
    let npus = Cluster { limits: TWO_NPUS, ..script };
    assert_clean(&Cluster { group: DECLARES_TWO_NPUS, ..npus }.text());
    assert_clean(&Cluster { group: r#"rayStartParams: {resources: '{"NPU":2}'}"#, ..npus }.text());
    assert_clean(&Cluster { limits: "hygon.com/dcu: 2", ..script }.text());
    assert_unfixable(&Cluster { spec: AUTOSCALER, ..npus }.text(), "declares no NPU");
    let on_pod = Cluster { metadata: "", spec: AUTOSCALER, ..npus }.text();
    let on_pod = on_pod.replace("template: {", &format!("template: {{metadata: {{{OVERWRITE}}}, "));
    assert_unfixable(&on_pod, "declares no NPU");
}

#[test]
fn a_parameter_that_the_shell_would_split_gets_quotes() {
    let with = |value: &str| {
        let group = format!("rayStartParams: {{temp-dir: \"{value}\"}}");
        Cluster { group: &group, ..Cluster::default() }.text()
    };
    for value in ["/a b", "a;b", "a&b"] {
        assert_eq!(mend(&with(value)), with(&format!("'{value}'")));
    }
    assert_unfixable(&with("it's"), "no end to a quote");
    for value in ["$(hostname -i)", "/a --verbose", "$HOME/a"] {
        assert_clean(&with(value));
    }
}
