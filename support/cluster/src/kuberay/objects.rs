//! Finds the Ray objects among a manifest's documents, and reviews each.

use std::collections::HashMap;

use super::group::{self, Offer};
use super::review::{Review, quoted};
use super::yaml::Node;
use super::{curly, requests};

/// A kind, the path to the part that describes its work, and the way from there to its cluster.
type Kind = (&'static str, &'static [&'static str], &'static [&'static str]);

const KINDS: [Kind; 4] = [
    ("RayCluster", &["spec"], &[]),
    ("RayJob", &["spec"], &["rayClusterSpec"]),
    ("RayCronJob", &["spec", "jobTemplate"], &["rayClusterSpec"]),
    ("RayService", &["spec"], &["rayClusterConfig"]),
];

pub(super) fn review<'a>(mut review: Review<'a>, documents: &[Node]) -> Review<'a> {
    let mut objects = Vec::new();
    documents.iter().for_each(|document| unpack_lists(document, &mut objects));

    let mut clusters = HashMap::new();
    let mut reviewed = Vec::new();
    for object in objects {
        let Some((kind, work, cluster)) = recognise(&mut review, object) else { continue };
        let work = object.get(work);
        let cluster = work.and_then(|work| work.get(cluster));
        let offers = cluster.map(|cluster| review_groups(&mut review, cluster));
        if kind == "RayCluster" {
            let name = object.text_at(&["metadata", "name"]);
            clusters.insert((namespace(object), name), offers.clone());
        }
        reviewed.push((object, work, offers));
    }

    review.objects = reviewed.len();
    for (object, work, offers) in &reviewed {
        if let Some(work) = work {
            let selected = work.text_at(&["clusterSelector", "ray.io/cluster"]);
            let selected = selected.and_then(|name| clusters.get(&(namespace(object), Some(name))));
            requests::review(&mut review, work, selected.unwrap_or(offers).as_deref());
        }
        curly::review(&mut review, object);
    }
    review
}

/// A misspelt kind must not pass for another kind, which would go unchecked.
fn recognise(review: &mut Review, object: &Node) -> Option<Kind> {
    let entry = object.entry("kind")?;
    let written = entry.value.text()?;
    let letters = written.replace(|c: char| !c.is_alphabetic(), "");
    let kind = KINDS.into_iter().find(|kind| kind.0.eq_ignore_ascii_case(&letters));
    let is_ours = object.text_at(&["apiVersion"]).is_some_and(|api| api.starts_with("ray.io/"));
    let problem = format!("KubeRay has no kind {written:?}");
    match kind {
        Some((name, ..)) if name != written => {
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
    objects.push(node);
    for item in node.items().iter().chain(node.items_at(&["items"])) {
        unpack_lists(item, objects);
    }
}

fn review_groups(review: &mut Review, cluster: &Node) -> Vec<Offer> {
    let autoscales = cluster.text_at(&["enableInTreeAutoscaling"]).is_some_and(|setting| {
        ["true", "yes", "on"].iter().any(|yes| yes.eq_ignore_ascii_case(setting))
    });
    let head = cluster.get(&["headGroupSpec"]).map(|head| (head, "the head group".to_owned()));
    let workers = cluster.items_at(&["workerGroupSpecs"]).iter().map(|group| {
        (group, format!("group {:?}", group.text_at(&["groupName"]).unwrap_or_default()))
    });
    let groups = head.into_iter().chain(workers);
    groups.map(|(group, name)| group::review(review, group, &name, autoscales)).collect()
}
