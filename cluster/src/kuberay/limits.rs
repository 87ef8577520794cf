//! The accelerators in a container's limits and requests.

use std::collections::BTreeMap;

use super::kinds::{Kind, counted_by};
use super::resources::quantity;
use super::review::{Review, shorten};
use super::yaml::Node;

/// The devices of one kind that Kubernetes gives a container.
pub(super) struct Grant {
    pub(super) kind: &'static Kind,
    pub(super) count: f64,
    /// For messages, as in "8 of huawei.com/Ascend910".
    pub(super) description: String,
    pub(super) at: usize,
}

/// A container's accelerators. A request without a limit counts too, as it was meant to.
pub(super) fn grants(container: &Node) -> Vec<Grant> {
    let mut grants = Vec::<Grant>::new();
    for section in ["limits", "requests"] {
        let settled = grants.len();
        for entry in container.entries_at(&["resources", section]) {
            let count = entry.value.text().and_then(quantity).filter(|&count| count > 0.0);
            let (Some(kind), Some(count)) = (counted_by(entry.name()), count) else { continue };
            let description = shorten(format!("{count} of {}", entry.name()));
            match grants.iter().position(|grant| grant.kind.name == kind.name) {
                Some(index) if index < settled => {}
                Some(index) => {
                    let grant = &mut grants[index];
                    grant.count += count;
                    grant.description = shorten(format!("{} and {description}", grant.description));
                }
                None => grants.push(Grant { kind, count, description, at: entry.key.span.start }),
            }
        }
    }
    grants
}

/// Kubernetes takes only whole devices, and a request for them must equal its limit.
pub(super) fn review(review: &mut Review, container: &Node) {
    let [limits, requests] = ["limits", "requests"].map(|section| {
        let entries = container.entries_at(&["resources", section]).into_iter();
        let devices = entries.filter(|entry| counted_by(entry.name()).is_some());
        BTreeMap::from_iter(devices.filter_map(|entry| {
            Some((entry.name(), (quantity(entry.value.text()?)?, entry.key.span.start)))
        }))
    });
    for (name, &(count, at)) in &limits {
        if count.fract() != 0.0 || count < 0.0 {
            let message = format!("Kubernetes refuses {count} of {name}. Write a whole number");
            review.report(at, message, None);
        }
    }
    for (name, (asked, at)) in requests {
        let limit = limits.get(name).map(|&(limit, _)| limit);
        if limit.unwrap_or(0.0) != asked {
            let limit = limit.map_or("missing".to_owned(), |limit| limit.to_string());
            let message = format!(
                "the request for {name} is {asked} and its limit is {limit}, which Kubernetes \
                 refuses. Make them equal"
            );
            review.report(at, message, None);
        }
    }
}
