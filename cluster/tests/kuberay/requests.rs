//! Requests that no pod can meet, wherever a job or a service can make them.

use serde_json::json;

use crate::{AUTOSCALER, Cluster, assert_clean, assert_unfixable, findings, mend};

/// A head with nothing, and two workers with these limits.
fn cluster(limits: &str, group: &str, spec: &str) -> String {
    let head = "{rayStartParams: {num-cpus: '0'}, template: {spec: {containers: [name: head]}}}";
    let (spec, group) = (format!("headGroupSpec: {head}, {spec}"), format!("replicas: 2, {group}"));
    let limits = format!("cpu: 3500m, {limits}");
    Cluster { limits: &limits, group: &group, spec: &spec, ..Cluster::default() }.spec()
}

fn job(cluster: &str, request: &str) -> String {
    format!("kind: RayJob\nspec:\n  rayClusterSpec: {cluster}\n  {request}\n")
}

fn service(cluster: &str, application: &str) -> String {
    let config = format!("serveConfigV2: | # a: b\n    applications:\n    - {application}");
    format!("kind: RayService\nspec:\n  rayClusterConfig: {cluster}\n  {config}\n")
}

/// The request is met with `most` in place of `?`, and not with one more.
#[track_caller]
fn assert_most(manifest: &str, most: u32, expected: &str) {
    assert_clean(&manifest.replace('?', &most.to_string()));
    assert_unfixable(&manifest.replace('?', &(most + 1).to_string()), expected);
}

#[test]
fn each_way_to_ask_is_checked_for_each_accelerator() {
    for (limits, group, name) in [
        ("huawei.com/Ascend910: 2", "", "NPU"),
        ("hygon.com/dcu: 2", "resources: {DCU: '2'}", "DCU"),
        ("nvidia.com/mig-1g.5gb: 2", "", "GPU"),
        ("google.com/tpu: 2", "", "TPU"),
        ("aws.amazon.com/neuroncore: 2", "", "neuron_cores"),
        ("", "resources: {licence: '2'}", "licence"),
    ] {
        let cluster = cluster(limits, group, "");
        let [entrypoint, flag, actor] = match name {
            "GPU" => ["entrypointNumGpus: ?", "--entrypoint-num-gpus ?", "{num_gpus: ?}"],
            _ => [
                r#"entrypointResources: '{"NAME": ?}'"#,
                r#"--entrypoint-resources='{"NAME": ?}'"#,
                "{resources: {NAME: ?}}",
            ],
        };
        let submit = json!(["sh", "-c", format!("ray job submit {flag} -- ./train")]);
        let llm = |entries: &str| format!("{{model_loading_config: {{}}, {entries}}}");
        let bundles = llm("placement_group_config: {bundles: [{NAME: 1}, {NAME: ?}]}");
        let per_rank = llm("placement_group_config: {bundle_per_worker: {NAME: ?}}");
        let older = llm("resources_per_bundle: {NAME: ?}");
        for manifest in [
            job(&cluster, entrypoint),
            format!(
                "kind: RayCronJob\nspec: {{jobTemplate: {{rayClusterSpec: {cluster}, {entrypoint}}}}}"
            ),
            job(
                &cluster,
                &format!("submitterPodTemplate: {{spec: {{containers: [command: {submit}]}}}}"),
            ),
            service(&cluster, &format!("deployments: [ray_actor_options: {actor}]")),
            service(&cluster, "deployments: [placement_group_bundles: [{CPU: 1}, {NAME: ?}]]"),
            service(
                &cluster,
                &format!("args: {{ingress_deployment_config: {{ray_actor_options: {actor}}}}}"),
            ),
            service(&cluster, &format!("args: {{llm_configs: [{bundles}]}}")),
            service(&cluster, &format!("args: {{prefill_config: {per_rank}}}")),
            service(&cluster, &format!("args: {{llm_configs: [{older}]}}")),
        ] {
            assert_most(
                &manifest.replace("NAME", name),
                2,
                &format!("3 {name}, but no pod has more than 2"),
            );
        }
    }
    assert_most(&job(&cluster("", "", ""), "entrypointNumCpus: ?"), 4, "5 CPU");
}

#[test]
fn a_placement_group_must_fit_all_at_once() {
    let llm = "args: {llm_configs: [{model_loading_config: {}, engine_kwargs: {tensor_parallel_size: ?}}]}";
    let gpus = |group, spec| cluster("nvidia.com/gpu: 2", group, spec);
    assert_most(&service(&gpus("", ""), llm), 4, "all pods together have 4");
    assert_most(&service(&gpus("numOfHosts: 2", ""), llm), 8, "together have 8");
    assert_most(&service(&gpus("maxReplicas: 5", AUTOSCALER), llm), 10, "together have 10");
    let packed = "deployments: [{placement_group_strategy: STRICT_PACK, placement_group_bundles: [GPU: 1, GPU: ?]}]";
    assert_most(&service(&gpus("", ""), packed), 1, "no pod has more than 2");

    let on_npus = service(&cluster("huawei.com/Ascend910: 2", "", ""), &llm.replace('?', "1"));
    assert_unfixable(&on_npus, "asks for 1 GPU, but the cluster declares NPU");
}

#[test]
fn one_pod_must_have_all_that_an_actor_needs_and_must_exist() {
    let npus = cluster("huawei.com/Ascend910: 2", "", "");
    let racked = npus.replace("num-cpus: '0'", r#"resources: "'{\"rack\": 1}'""#);
    assert_unfixable(
        &job(&racked, r#"entrypointResources: '{"NPU": 1, "rack": 1}'"#),
        "no one pod",
    );

    let request = r#"entrypointResources: '{"NPU": 1}'"#;
    let none = npus.replace("replicas: 2", "replicas: 0");
    assert_unfixable(&job(&none, request), "Raise its replicas");
    assert_clean(&job(&none.replace("replicas: 0", "replicas: 0, minReplicas: 1"), request));
}

#[test]
fn what_the_manifest_does_not_settle_is_not_reported() {
    let request = r#"entrypointResources: '{"NPU": 8, "node:__internal_head__": 0.01}'"#;
    let plain = cluster("", "", "");
    assert_unfixable(&job(&plain, request), "no group declares NPU");
    assert_clean(&job(
        &plain.replace("name: head", "securityContext: {privileged: true}"),
        request,
    ));
    let overrides = "env: [{name: RAY_OVERRIDE_RESOURCES, value: $(CARDS)}]";
    assert_clean(&job(&plain.replace("name: head", overrides), request));
    assert_clean(&job(
        "null",
        &format!("{request}\n  clusterSelector: {{ray.io/cluster: elsewhere}}"),
    ));
    assert_clean(&service(
        &plain,
        "deployments: [user_config: {ray_actor_options: {num_gpus: 1}}]",
    ));
}

#[test]
fn a_name_in_a_serve_config_is_found_however_the_string_is_written() {
    let dcus = cluster("hygon.com/dcu: 2", "resources: {DCU: '2'}", "");
    let config = "applications:\n- name: NPU\n  deployments:\n  - ray_actor_options:\n      resources: {\"?\": 1}\n";
    let block = format!("| # NPU: 1\n    {}", config.replace('\n', "\n    "));
    for (written, line) in [(json!(config).to_string(), 4), (block, 9)] {
        let manifest = format!(
            "kind: RayService\nspec:\n  rayClusterConfig: {dcus}\n  serveConfigV2: {written}"
        );
        assert_eq!(findings(manifest.replace('?', "NPU"))[0].0, line);
        assert_eq!(mend(&manifest.replace('?', "NPU")), manifest.replace('?', "DCU"));
    }
}
