//! The `resources` map that newer operators take on a group, in place of parameters.

use super::devices::Mismatch;
use super::group::CPU;
use super::kinds::GPU;
use super::parameters::Route;
use super::resources::{self, Resources, quantity};
use super::review::{Review, quoted};
use super::source::Edit;
use super::yaml::{Entry, Node};

/// The name under which Ray gets an entry of a group's `resources` map.
fn name_in_ray(entry: &Entry) -> &str {
    if entry.name().to_ascii_lowercase().ends_with("gpu") { GPU } else { entry.name() }
}

fn is_built_in(entry: &Entry) -> bool {
    [CPU, "memory"].iter().any(|name| name.eq_ignore_ascii_case(entry.name()))
}

/// Whether the operator puts an entry of the map into `--resources`.
pub(super) fn is_custom(entry: &Entry) -> bool {
    !is_built_in(entry) && name_in_ray(entry) != GPU
}

/// The accelerators and custom resources in a group's `resources` map.
pub(super) fn read(review: &mut Review, map: &Node) -> Option<Resources> {
    if resources::is_too_long(map) {
        review.report(map.span.start, resources::TOO_LONG.to_owned(), None);
        return None;
    }
    let mut declared = Resources::default();
    for entry in map.entries() {
        match entry.value.text().and_then(quantity) {
            Some(_) if is_built_in(entry) => {}
            Some(amount) => declared.0.push((name_in_ray(entry).to_owned(), amount)),
            None => {
                let message = format!(
                    "a group's `resources` takes a quantity for {}, such as \"1\". A container's \
                     limits belong in the template",
                    entry.name()
                );
                review.report(entry.at(), message, None);
            }
        }
    }
    Some(declared)
}

/// Reports the mismatches of a group's `resources` map. Returns what it will declare.
pub(super) fn mend(
    review: &mut Review,
    map: &Node,
    declared: &Resources,
    mismatches: &[Mismatch],
    route: Route,
) -> Resources {
    let mut intended = declared.clone();
    for mismatch in mismatches {
        let is_old = |entry: &&Entry| Some(name_in_ray(entry)) == mismatch.old_name.as_deref();
        let entry = map.entries().into_iter().find(is_old);
        let remedy = mismatch.remedy.filter(|_| route != Route::Unknown);
        let edit = remedy.and_then(|(name, count)| {
            let count = quoted(&count.to_string());
            match entry {
                Some(entry) if name_in_ray(entry) == name => review.replace(entry, count),
                Some(Entry { key, value }) => Some(Edit {
                    range: key.site().start..value.site().end,
                    text: format!("{}: {count}", review.key_for(map, name)),
                }),
                None => review.insert(map, name, &count),
            }
        });
        let at = mismatch.at.or(entry.map(|entry| entry.key.span.start));
        if review.report_change(at.unwrap_or(map.span.start), &mismatch.message, edit) {
            mismatch.apply(&mut intended);
        }
    }
    intended
}
