//! The resources that a RayJob asks for to run its entrypoint.

use super::capacity::{Capacity, Shortfall};
use super::command::{self, Command};
use super::curly;
use super::flags::Flag;
use super::group::CPU;
use super::kinds::GPU;
use super::resources::{self, Resources};
use super::review::{Review, quoted};
use super::yaml::{Entry, Node};

/// The resources that have a field of their own, and a flag of their own in `ray job submit`.
const COUNTS: [(&str, &str, &str); 2] = [
    (CPU, "entrypointNumCpus", "entrypoint-num-cpus"),
    (GPU, "entrypointNumGpus", "entrypoint-num-gpus"),
];

/// `capacity` is `None` where the manifest does not tell what the cluster has.
pub(super) fn review(review: &mut Review, job: &Node, capacity: Option<&Capacity>) {
    let is_set = |entry: &&Entry| !entry.value.is_null() && entry.value.text() != Some("");
    let entry = job.entry("entrypointResources").filter(is_set);
    let custom = entry.and_then(|entry| read_custom(review, entry));

    let mut asked = custom.clone().unwrap_or_default();
    for (name, field, _) in COUNTS {
        job.number_at(&[field]).into_iter().for_each(|count| asked.set(name, name, count));
    }
    let shortfalls = capacity.map(|all| all.in_one_pod(review, &asked)).unwrap_or_default();
    let mut renamed = custom.clone().unwrap_or_default();
    for Shortfall { name, declared_as, .. } in &shortfalls {
        if let Some((new_name, amount)) = declared_as.zip(renamed.get(name)) {
            renamed.set(name, new_name, amount);
        }
    }
    for Shortfall { name, declared_as, message } in shortfalls {
        let field = COUNTS.iter().find(|count| count.0 == name).and_then(|c| job.entry(c.1));
        let at = field.or(entry).map_or(job.span.start, Entry::at);
        let edit = declared_as.and_then(|_| review.replace(entry?, quoted(&renamed.to_json())));
        review.report_change(at, &message, edit);
    }
    if let Some((entry, custom)) = entry.zip(custom)
        && as_json(entry).is_none()
    {
        let value = quoted(&custom.to_json());
        let message = format!("{}. Write it as {value}", form_problem(entry));
        review.report(entry.at(), message, review.replace(entry, value));
    }

    let submitter = job.items_at(&["submitterPodTemplate", "spec", "containers"]).first();
    if let Some((submitter, capacity)) = submitter.zip(capacity) {
        review_submitter(review, submitter, capacity);
    }
}

/// What `entrypointResources` was meant to ask for. If that can't be told, this reports it.
fn read_custom(review: &mut Review, entry: &Entry) -> Option<Resources> {
    review.mark_checked(&entry.value);
    let custom = Some(&entry.value)
        .filter(|value| !resources::is_too_long(value))
        .and_then(|value| Resources::intended_by(value).or_else(|| as_json(entry)));
    if custom.is_none() {
        let message = format!(r#"{}. Write it like '{{"NPU": 1}}'"#, form_problem(entry));
        review.report(entry.at(), message, None);
    }
    custom
}

/// The value must be plain JSON, since the operator quotes it for the shell by itself.
fn as_json(entry: &Entry) -> Option<Resources> {
    entry.value.plain().or(entry.value.text()).and_then(Resources::from_json)
}

fn form_problem(entry: &Entry) -> &'static str {
    match entry.value.text() {
        Some(text) if text.contains(curly::is_quote) => curly::PROBLEM,
        _ => "entrypointResources must be a string that holds only a short JSON map of numbers",
    }
}

/// A submitter's own `ray job submit` can ask for resources too.
fn review_submitter(review: &mut Review, container: &Node, capacity: &Capacity) {
    let Some((first, _)) = command::words(container).next() else { return };
    let script = command::script(container, |text| text.contains("ray job submit"));
    let commands = script.as_deref().map(Command::all_in).unwrap_or_default();
    for flags in commands.iter().filter_map(|command| command.ray_flags(&["job", "submit"])) {
        let mut asked = match flags.get("entrypoint-resources") {
            Flag::Given(value) => resources::through_shell(value, false).unwrap_or_default(),
            Flag::Absent | Flag::Unknown => Resources::default(),
        };
        for (name, _, flag) in COUNTS {
            flags.get(flag).number().into_iter().for_each(|count| asked.set(name, name, count));
        }
        for Shortfall { message, .. } in capacity.in_one_pod(review, &asked) {
            review.report(first.span.start, message, None);
        }
    }
}
