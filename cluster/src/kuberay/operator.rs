//! Settings for which the operator refuses an object, as KubeRay does from 1.5.1 on.
//!
//! kubectl accepts most of them, and the object then just never gets its pods. A field that is
//! missing is seldom reported, since a patch or an overlay may supply it.

use super::devices::variable;
use super::group::PodGroup;
use super::parameters::{PARAMETERS, RESOURCES};
use super::review::Review;
use super::yaml::{self, Entry, Node};

/// The operator derives the names of services from a cluster's, and those must fit in a label.
pub(super) const LONGEST_CLUSTER_NAME: usize = 53;
pub(super) const LONGEST_LABEL: usize = 63;
const AUTOSCALER_V2: &str = "RAY_enable_autoscaler_v2";

/// Reports `node`, if it is there, as something that the operator refuses.
fn refuse(review: &mut Review, node: Option<&Node>, what: &str, advice: &str) {
    if let Some(node) = node {
        review.report(node.site().start, format!("the operator refuses {what}. {advice}"), None);
    }
}

/// The node at `path`, unless it is an empty string, which the operator takes for none.
fn given<'a>(node: &'a Node, path: &[&str]) -> Option<&'a Node> {
    node.get(path).filter(|node| node.text() != Some(""))
}

fn turned_on<'a>(node: &'a Node, path: &[&str]) -> Option<&'a Node> {
    node.get(path).filter(|_| node.is_true_at(path))
}

fn positive<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
    node.get(&[key]).filter(|_| node.number_at(&[key]) > Some(0.0))
}

/// Whether a value is still to be filled in by a tool such as `envsubst`.
fn is_placeholder(text: &str) -> bool {
    text.contains(['$', '{', '<'])
}

pub(super) fn review_name(review: &mut Review, object: &Node, longest: usize) {
    let is_bad = |name: &str| !is_name(name, longest) && !is_placeholder(name);
    let name = given(object, &["metadata", "name"]).filter(|name| name.text().is_some_and(is_bad));
    let advice =
        format!("Use up to {longest} lower-case letters, digits and inner dashes, a letter first");
    refuse(review, name, "this name", &advice);
}

/// `object` carries the annotations that apply to `cluster`.
pub(super) fn review_cluster(review: &mut Review, object: &Node, cluster: &Node) {
    let head = cluster.get(&["headGroupSpec"]);
    let container =
        head.and_then(|head| head.items_at(&["template", "spec", "containers"]).first());
    let variable = |name| variable(container?, name);
    let parameter = |name| given(head?, &[PARAMETERS, name]);
    let annotation = |name| given(object, &["metadata", "annotations", name]);

    let username = parameter("redis-username").or(variable("REDIS_USERNAME"));
    refuse(review, username, "a Redis user here", "Set gcsFaultToleranceOptions.redisUsername");
    let (address, tolerance) = (variable("RAY_REDIS_ADDRESS"), annotation("ray.io/ft-enabled"));
    if cluster.get(&["gcsFaultToleranceOptions"]).is_some() {
        let namespace = annotation("ray.io/external-storage-namespace");
        let passwords = [parameter("redis-password"), variable("REDIS_PASSWORD")];
        for older in [address, tolerance, namespace].into_iter().chain(passwords) {
            refuse(review, older, "this beside gcsFaultToleranceOptions", "Set it only there");
        }
    } else if !tolerance.and_then(Node::text).is_some_and(|on| on.eq_ignore_ascii_case("true")) {
        let what = "RAY_REDIS_ADDRESS without fault tolerance";
        refuse(review, address, what, "Set gcsFaultToleranceOptions.redisAddress instead");
    }

    let v2 = variable(AUTOSCALER_V2);
    if !cluster.is_true_at(&["enableInTreeAutoscaling"]) {
        let v2 = v2.filter(|v2| matches!(v2.text_at(&["value"]), Some("1" | "true")));
        let what = format!("{AUTOSCALER_V2} without the autoscaler");
        refuse(review, v2, &what, "Set enableInTreeAutoscaling, or remove the variable");
    } else if cluster.get(&["autoscalerOptions", "version"]).is_some() {
        let what = format!("{AUTOSCALER_V2} beside autoscalerOptions.version");
        refuse(review, v2, &what, "Remove the variable");
    }

    let version = cluster.text_at(&["rayVersion"]).unwrap_or_default();
    let mut parts = version.trim_start_matches('v').split('.').map(|part| part.parse::<u32>().ok());
    let has_tokens = (parts.next().flatten(), parts.next().flatten()) >= (Some(2), Some(52));
    let mode = cluster.get(&["authOptions", "mode"]).filter(|mode| mode.text() == Some("token"));
    let mode = mode.filter(|_| !has_tokens && !is_placeholder(version));
    refuse(review, mode, "a token without a rayVersion of 2.52.0 or later", "Set rayVersion");
}

pub(super) fn review_group(review: &mut Review, pods: &PodGroup) {
    let group = pods.node;
    let containers = group.get(&["template", "spec", "containers"]);
    let containers = containers.filter(|list| list.items().is_empty());
    refuse(review, containers, "a group without a list of containers", "Add one for Ray");

    for name in [RESOURCES, "num-cpus", "num-gpus", "memory"] {
        let parameter = given(group, &[PARAMETERS, name]).filter(|_| pods.map().is_some());
        parameter.into_iter().for_each(|parameter| review.mark_checked(parameter));
        let what = format!("`{name}` in rayStartParams beside the group's `resources` map");
        refuse(review, parameter, &what, "Keep one of the two");
    }
    if let Some(Entry { key, value }) = pods.parameter("labels") {
        review.mark_checked(value);
        let advice = "Move them to the group's own `labels` map";
        refuse(review, Some(key), "`labels` in rayStartParams, from KubeRay 1.5.1 on", advice);
    }
    for entry in group.entries_at(&["labels"]) {
        let value = entry.value.text().filter(|_| !entry.value.is_null()).unwrap_or_default();
        let (domain, name) = entry.name().split_once('/').unwrap_or(("-", entry.name()));
        let is_valid = (domain == "-"
            || domain.split('.').all(|part| is_label(part, LONGEST_LABEL)))
            && is_label_value(name)
            && (value.is_empty() || is_label_value(value) || is_placeholder(value));
        let advice = "Use up to 63 letters and digits, with `-`, `_` or `.` between them";
        refuse(review, Some(&entry.key).filter(|_| !is_valid), "this label", advice);
    }

    let [least, most] = ["minReplicas", "maxReplicas"].map(|key| group.number_at(&[key]));
    let is_range = (0.0..=most.unwrap_or(f64::INFINITY)).contains(&least.unwrap_or(0.0));
    let bound = group.get(&["minReplicas"]).or(group.get(&["maxReplicas"])).filter(|_| !is_range);
    refuse(review, bound, "these bounds", "Keep minReplicas between 0 and maxReplicas");

    let suspend = turned_on(group, &["suspend"]).filter(|_| pods.autoscales);
    refuse(review, suspend, "a suspended group under the autoscaler", "Set maxReplicas to 0");
    let policy = given(group, &["template", "spec", "restartPolicy"]);
    let policy = policy.filter(|policy| pods.has_autoscaler_v2 && policy.text() != Some("Never"));
    refuse(review, policy, "this restartPolicy under autoscaler v2", "Write Never");
}

/// Checks the `spec` of a RayJob or a RayService.
pub(super) fn review_work(review: &mut Review, work: &Node) {
    let suspend =
        turned_on(work, &["suspend"]).filter(|_| work.get(&["rayClusterConfig"]).is_none());
    if !work.is_true_at(&["shutdownAfterJobFinishes"]) {
        for setting in [suspend, positive(work, "ttlSecondsAfterFinished")] {
            refuse(review, setting, "this without shutdownAfterJobFinishes", "Set that to true");
        }
    }

    let mode = work.text_at(&["submissionMode"]);
    let sidecar = work.get(&["submissionMode"]).filter(|_| mode == Some("SidecarMode"));
    let retries = positive(work, "backoffLimit");
    if let Some(selector) = work.get(&["clusterSelector"]).filter(|map| !map.entries().is_empty()) {
        for setting in [suspend, sidecar, retries] {
            refuse(review, setting, "this beside a clusterSelector", "Remove one of the two");
        }
        let unnamed = Some(selector).filter(|map| given(map, &["ray.io/cluster"]).is_none());
        refuse(review, unnamed, "a clusterSelector without ray.io/cluster", "Name the cluster");
    }
    let retries = retries.filter(|_| mode == Some("InteractiveMode"));
    refuse(review, retries, "a backoffLimit in InteractiveMode", "Remove it");
    for key in ["submitterPodTemplate", "submitterConfig"] {
        let setting = sidecar.and(work.get(&[key]));
        refuse(review, setting, &format!("{key} in SidecarMode"), "Remove it");
    }

    let name =
        given(work, &["rayClusterConfig", "headGroupSpec", "headService", "metadata", "name"]);
    refuse(review, name, "a name for a RayService's headService", "Remove it");
    if let Some(environment) = given(work, &["runtimeEnvYAML"]) {
        let parsed = environment.text().map(|text| yaml::parse(text, review.nodes));
        let is_map = parsed.and_then(Result::ok).is_some_and(|stream| {
            stream.documents.first().is_none_or(|root| root.is_map() || root.is_null())
        });
        let advice = "Write a map in YAML, as a `|` block";
        refuse(review, Some(environment).filter(|_| !is_map), "this runtimeEnvYAML", advice);
    }
}

pub(super) fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// Whether this can be a part of a DNS name.
pub(super) fn is_label(text: &str, longest: usize) -> bool {
    let is_tidy = text.trim_matches('-') == text && text == text.to_ascii_lowercase();
    is_made_of(text, "-") && is_tidy && text.len() <= longest
}

/// Whether this can be the name of a Ray object.
pub(super) fn is_name(text: &str, longest: usize) -> bool {
    is_label(text, longest) && text.starts_with(char::is_alphabetic)
}

fn is_label_value(text: &str) -> bool {
    let is_tidy = text.trim_matches(['-', '_', '.']) == text;
    is_made_of(text, "-_.") && is_tidy && text.len() <= LONGEST_LABEL
}
