//! The rules for one group of pods: the head, or a group of workers.

use super::curly;
use super::limits::{self, Change, Limit};
use super::resources::{self, Resources, amount};
use super::review::{Review, is_typed, quoted};
use super::shell::{self, Outcome};
use super::source::Edit;
use super::yaml::{Entry, Node};
use crate::accelerators::Accelerator;

const PARAMETERS: &str = "rayStartParams";
const RESOURCES: &str = "resources";
const GPUS: &str = "GPU";
const COUNTS: [&str; 4] = ["num-cpus", "num-gpus", "memory", "object-store-memory"];

/// What a pod of a group offers Ray once the manifest is mended.
#[derive(Clone)]
pub(super) struct Offer {
    pub(super) resources: Resources,
    /// Whether it may have more than the manifest tells.
    pub(super) is_open: bool,
}

struct Group<'a> {
    node: &'a Node,
    name: &'a str,
    limits: Vec<Limit>,
    declares_gpus: bool,
}

/// What a group declares now, and after the edits.
type Declaration = Option<(Resources, Resources)>;

pub(super) fn review(review: &mut Review, node: &Node, name: &str, autoscales: bool) -> Offer {
    let container = node.items_at(&["template", "spec", "containers"]).first();
    let mut limits = container.map(|first| limits::read(review, first)).unwrap_or_default();
    let states_own_resources = container.is_some_and(has_own_resources_flag);
    if states_own_resources {
        limits.clear();
    }
    let map = node.get(&[RESOURCES]).filter(|map| !map.entries().is_empty());
    let gpus = match map {
        Some(map) => map.entry(GPUS),
        None => node.get(&[PARAMETERS]).and_then(|parameters| parameters.entry("num-gpus")),
    };
    let gpus = gpus.and_then(|entry| Some((entry, amount(entry.value.text()?)?)));
    let declares_gpus = gpus.is_some_and(|(_, count)| count > 0.0);
    let group = Group { node, name, limits, declares_gpus };

    let mut declaration = match map {
        Some(map) => group.review_map(review, map),
        None => group.review_string(review, autoscales),
    };
    if let Some((entry, count)) = gpus {
        let right_count = group.review_gpus(review, entry, count);
        if let Some((declared, meant)) = &mut declaration {
            declared.set(GPUS, GPUS, count);
            meant.set(GPUS, GPUS, right_count);
        }
    }
    for entry in node.entries_at(&[PARAMETERS]) {
        if entry.name() != RESOURCES {
            review_parameter(review, entry);
        }
    }

    let (declared, meant) = declaration.unzip();
    review.declared.push(declared);
    review.meant.push(meant.clone());
    // A privileged pod sees its host's NPUs, and Ray then finds them by itself.
    let privileged = container.and_then(|first| first.text_at(&["securityContext", "privileged"]));
    let sees_host = group.limits.is_empty() && privileged == Some("true");
    let is_open = meant.is_none() || states_own_resources || sees_host;
    Offer { resources: meant.unwrap_or_default(), is_open }
}

fn has_own_resources_flag(container: &Node) -> bool {
    let words = container.items_at(&["command"]).iter().chain(container.items_at(&["args"]));
    words.filter_map(Node::text).any(|text| text.contains("--resources"))
}

impl Group<'_> {
    fn changes(&self, declared: &Resources) -> Vec<Change<'_>> {
        limits::reconcile(self.name, &self.limits, declared, self.declares_gpus)
    }

    /// The string in `rayStartParams`.
    fn review_string(&self, review: &mut Review, autoscales: bool) -> Declaration {
        let entry = self.node.get(&[PARAMETERS]).and_then(|map| map.entry(RESOURCES));
        let (declared, problem) = match entry {
            Some(entry) => read_string(review, entry, autoscales)?,
            None => (Resources::default(), None),
        };
        let write = |review: &Review, resources: &Resources| {
            let value = resources.to_parameter()?;
            match entry {
                Some(entry) => review.replace(entry, value),
                None => self.add_string(review, &value),
            }
        };

        let changes = self.changes(&declared);
        let mut meant = declared.clone();
        changes.iter().for_each(|change| apply(change, &mut meant));
        for Change { limit, old_name, message } in &changes {
            let at = entry.filter(|_| old_name.is_some()).map_or(limit.at, Entry::at);
            if !review.report_change(at, message, write(review, &meant)) {
                meant = declared.clone();
            }
        }
        if let (Some(entry), Some(problem)) = (entry, problem) {
            let advice = match declared.to_parameter() {
                Some(value) => format!("Write it as {value}"),
                None => "Use names without quotes or backslashes".to_owned(),
            };
            review.report(entry.at(), format!("{problem}. {advice}"), write(review, &meant));
        }
        Some((declared, meant))
    }

    fn add_string(&self, review: &Review, value: &str) -> Option<Edit> {
        let new_map = format!("{{{}: {value}}}", review.key_for(self.node, RESOURCES));
        match self.node.entry(PARAMETERS) {
            Some(entry) if entry.value.is_null() => review.replace(entry, new_map),
            Some(entry) => review.insert(&entry.value, RESOURCES, value),
            None => review.insert(self.node, PARAMETERS, &new_map),
        }
    }

    /// The `resources` map that newer operators take on a group.
    fn review_map(&self, review: &mut Review, map: &Node) -> Declaration {
        for entry in self.node.entries_at(&[PARAMETERS]) {
            if [RESOURCES, "num-cpus", "num-gpus", "memory"].contains(&entry.name()) {
                let message = format!(
                    "{} has a `resources` map, so the operator ignores or refuses `{}` in \
                     rayStartParams. Keep one of the two",
                    self.name,
                    entry.name()
                );
                review.mark_judged(&entry.value);
                review.report(entry.key.span.start, message, None);
            }
        }
        let amounts = map
            .entries()
            .into_iter()
            .filter_map(|entry| Some((entry.name().to_owned(), amount(entry.value.text()?)?)));
        let declared = Resources(amounts.collect());
        let mut meant = declared.clone();
        for change in self.changes(&declared) {
            let (name, count) = (change.limit.kind.resource(), change.limit.count.to_string());
            let entry = change.old_name.as_ref().and_then(|old_name| map.entry(old_name));
            let edit = match entry {
                Some(entry) if entry.name() == name => review.replace(entry, quoted(&count)),
                Some(Entry { key, value }) => Some(Edit {
                    range: key.site().start..value.site().end,
                    text: format!("{}: {}", review.key_for(map, name), quoted(&count)),
                }),
                None => review.insert(map, name, &quoted(&count)),
            };
            let at = entry.map_or(change.limit.at, |entry| entry.key.span.start);
            if review.report_change(at, &change.message, edit) {
                apply(&change, &mut meant);
            }
        }
        for entry in map.entries().into_iter().filter(|entry| entry.name() != GPUS) {
            require_string(review, entry);
        }
        Some((declared, meant))
    }

    /// Returns the count after the edits. None at all is a way to keep work off a pod.
    fn review_gpus(&self, review: &mut Review, entry: &Entry, mut count: f64) -> f64 {
        let limit = self.limits.iter().find(|limit| limit.kind != Accelerator::Npu);
        if let Some(limit) = limit.filter(|limit| count != 0.0 && count != limit.count) {
            let Limit { count: granted, grant, .. } = limit;
            let message = format!(
                "{} gets {grant}, but declares {count} GPU to Ray. Declare \"{granted}\"",
                self.name
            );
            let edit = review.replace(entry, quoted(&granted.to_string()));
            if review.report_change(entry.key.span.start, &message, edit) {
                count = *granted;
            }
        }
        require_string(review, entry);
        count
    }
}

fn apply(change: &Change, resources: &mut Resources) {
    let name = change.limit.kind.resource();
    resources.set(change.old_name.as_deref().unwrap_or(name), name, change.limit.count);
}

/// What the string was meant to declare, and what is wrong with its form. Where its meaning can't
/// be told, this reports what it can and returns nothing.
fn read_string(
    review: &mut Review,
    entry: &Entry,
    autoscales: bool,
) -> Option<(Resources, Option<String>)> {
    let value = &entry.value;
    review.mark_judged(value);
    let arrived = match value.text() {
        _ if value.is_null() => return Some((Resources::default(), None)),
        Some(text) if resources::is_filled_in_by_shell(text) => {
            if autoscales {
                let message = "the shell fills in this value, but the autoscaler reads it as it \
                               stands. Write the names and numbers out";
                review.report(entry.at(), message.to_owned(), None);
            }
            return None;
        }
        Some(text) => resources::delivered(value.plain().unwrap_or(text)),
        None => Err("Kubernetes wants a string here, and this is YAML structure".to_owned()),
    };
    let meant = Resources::meant_by(value);
    let (declared, problem) = match (arrived, meant) {
        (Ok(arrived), meant) => (meant.filter(|meant| *meant == arrived).unwrap_or(arrived), None),
        (Err(problem), Some(meant)) => (meant, Some(problem)),
        (Err(problem), None) => {
            let message = format!(r#"{problem}. Write it like "'{{\"NPU\": 1}}'""#);
            review.report(entry.at(), message, None);
            return None;
        }
    };
    if let Some(refusal) = declared.refusal() {
        review.report(entry.at(), refusal, None);
        return None;
    }
    Some((declared, problem))
}

/// Other parameters go through the same shell, and some of them are JSON too.
fn review_parameter(review: &mut Review, entry: &Entry) {
    require_string(review, entry);
    let is_json = |text: &str| {
        text.starts_with('{') && serde_json::from_str::<serde_json::Value>(text).is_ok()
    };
    let Some(text) = entry.value.text() else { return };
    let straight = curly::straighten(text);
    if let Outcome::Word(word) = shell::read(&straight)
        && COUNTS.contains(&entry.name())
        && !entry.value.is_null()
        && word.parse::<u64>().is_err()
    {
        let message = format!(
            "`ray start` refuses {word:?} for {}. Write a whole number, without a unit",
            entry.name()
        );
        review.report(entry.at(), message, None);
    }
    let problem = match shell::read(text) {
        _ if straight != text => curly::PROBLEM.to_owned(),
        _ if !is_json(text) || text == "{}" => return,
        Outcome::Broken(reason) => reason,
        Outcome::Word(_) | Outcome::Expands(_) => "the shell strips this JSON's quotes".to_owned(),
    };
    let value = quoted(&if is_json(&straight) { shell::quote(straight.trim()) } else { straight });
    review.mark_judged(&entry.value);
    let message = format!("{problem}. Write it as {value}");
    review.report(entry.at(), message, review.replace(entry, value));
}

fn require_string(review: &mut Review, entry: &Entry) {
    if let Some(text) = entry.value.text().filter(|_| is_typed(&entry.value)) {
        let message = format!("Kubernetes wants a string for {}. Put it in quotes", entry.name());
        review.report(entry.key.span.start, message, review.replace(entry, quoted(text)));
    }
}
