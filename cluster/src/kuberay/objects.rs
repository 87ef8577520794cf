//! Finds the Ray objects among a manifest's documents, and runs the rules on each.

use std::collections::HashMap;
use std::rc::Rc;

use super::capacity::Capacity;
use super::group::PodGroup;
use super::operator::{self, LONGEST_CLUSTER_NAME};
use super::review::{Allowance, Review, quoted, shorten};
use super::yaml::Node;
use super::{command, curly, job, serve, strings};

struct Kind {
    name: &'static str,
    /// The path to the part that describes its work.
    work: &'static [&'static str],
    /// The path from there to its cluster.
    cluster: &'static [&'static str],
    /// How many characters the operator adds to its name to name that cluster.
    name_suffix: usize,
}

const KINDS: [Kind; 4] = [
    Kind { name: "RayCluster", work: &["spec"], cluster: &[], name_suffix: 0 },
    Kind { name: "RayJob", work: &["spec"], cluster: &["rayClusterSpec"], name_suffix: 6 },
    Kind { name: "RayService", work: &["spec"], cluster: &["rayClusterConfig"], name_suffix: 6 },
    Kind {
        name: "RayCronJob",
        work: &["spec", "jobTemplate"],
        cluster: &["rayClusterSpec"],
        name_suffix: 17,
    },
];

pub(super) fn review(review: &mut Review, documents: &[Node]) {
    let mut objects = Vec::new();
    documents.iter().for_each(|document| unpack_lists(document, &mut objects));

    // A job may select a cluster that comes after it, so all clusters are read first.
    let mut clusters = HashMap::new();
    let mut reviewed = Vec::new();
    for object in objects {
        let Some(kind) = recognise(review, object) else { continue };
        operator::review_name(review, object, LONGEST_CLUSTER_NAME - kind.name_suffix);
        let work = object.get(kind.work);
        let cluster = work.and_then(|work| work.get(kind.cluster));
        // The operator copies an object's annotations to its cluster, except a RayCronJob's.
        let annotated = work.filter(|_| kind.name == "RayCronJob").unwrap_or(object);
        let capacity = cluster.and_then(|cluster| review_cluster(review, annotated, cluster));
        let capacity = capacity.map(Rc::new);
        if kind.name == "RayCluster" {
            let name = object.text_at(&["metadata", "name"]);
            clusters.insert((namespace(object), name), capacity.clone());
        }
        reviewed.push((object, work.filter(|_| kind.name != "RayCluster"), capacity));
    }

    review.objects = reviewed.len();
    for (object, work, own_capacity) in &reviewed {
        if let Some(work) = work {
            let capacity = match work.text_at(&["clusterSelector", "ray.io/cluster"]) {
                Some(name) => clusters.get(&(namespace(object), Some(name))).unwrap_or(&None),
                None => own_capacity,
            };
            operator::review_work(review, work);
            job::review(review, work, capacity.as_deref());
            serve::review(review, work, capacity.as_deref());
        }
        strings::review(review, object);
        curly::review(review, object);
    }
}

/// Also reports a missing or misspelt kind, which would otherwise be passed over as someone else's.
fn recognise(review: &mut Review, object: &Node) -> Option<Kind> {
    let is_ours = object.text_at(&["apiVersion"]).is_some_and(|api| api.starts_with("ray.io/"));
    let Some(entry) = object.entry("kind") else {
        if is_ours {
            let message = "this object has no kind. Write RayCluster, RayJob or RayService";
            review.report(object.span.start, message.to_owned(), None);
        }
        return None;
    };
    let written = entry.value.text()?;
    let letters = written.replace(|c: char| !c.is_alphabetic(), "");
    let kind = KINDS.into_iter().find(|kind| kind.name.eq_ignore_ascii_case(&letters));
    let problem = format!("KubeRay has no kind {written:?}");
    match kind {
        Some(Kind { name, .. }) if name != written => {
            let edit = review.replace(entry, quoted(name));
            review.report(entry.at(), format!("{problem}. Write {name}"), edit);
        }
        None if is_ours && !written.starts_with("Ray") => {
            let message = format!("{problem}. Write RayCluster, RayJob or RayService");
            review.report(entry.at(), message, None);
        }
        _ => {}
    }
    kind
}

fn namespace(object: &Node) -> &str {
    object.text_at(&["metadata", "namespace"]).unwrap_or("default")
}

fn unpack_lists<'a>(node: &'a Node, objects: &mut Vec<&'a Node>) {
    objects.extend(Some(node).filter(|node| node.is_map()));
    for item in node.items().iter().chain(node.items_at(&["items"])) {
        unpack_lists(item, objects);
    }
}

/// Returns what the cluster's pods give Ray, if that can be told for all of them.
fn review_cluster(review: &mut Review, annotated: &Node, cluster: &Node) -> Option<Capacity> {
    operator::review_cluster(review, annotated, cluster);
    let autoscales = cluster.is_true_at(&["enableInTreeAutoscaling"]);
    let is_v2 = autoscales && cluster.text_at(&["autoscalerOptions", "version"]) == Some("v2");
    let is_overwritten = command::is_overwritten(annotated);

    let head = cluster.get(&["headGroupSpec"]).map(|head| (head, "the head group".to_owned(), 1.0));
    let workers = cluster.items_at(&["workerGroupSpecs"]).iter().map(|group| {
        let name = shorten(group.text_at(&["groupName"]).unwrap_or_default());
        (group, format!("group {name:?}"), most_pods(group, autoscales))
    });
    let mut groups = Vec::new();
    for (node, name, pods) in head.into_iter().chain(workers) {
        let group = PodGroup { node, name, autoscales, has_autoscaler_v2: is_v2, is_overwritten };
        operator::review_group(review, &group);
        let resources = group.review(review);
        let names = resources.as_ref().map_or(0, |resources| resources.0.len());
        if !review.spend(Allowance::Declarations, 1 + names) {
            return None;
        }
        groups.push(resources.map(|resources| (resources, pods)));
    }
    Capacity::new(groups.into_iter().collect::<Option<_>>()?)
}

/// The most pods that a group of workers will have. A count that is left out sets no bound.
fn most_pods(group: &Node, autoscales: bool) -> f64 {
    let count = |key| group.number_at(&[key]);
    let wanted = count("replicas").filter(|_| !autoscales).unwrap_or(f64::INFINITY);
    let replicas = wanted.max(count("minReplicas").unwrap_or(0.0));
    let replicas = replicas.min(count("maxReplicas").unwrap_or(f64::INFINITY));
    if group.is_true_at(&["suspend"]) { 0.0 } else { replicas * count("numOfHosts").unwrap_or(1.0) }
}
