//! The values in `rayStartParams`, and whether each reaches `ray start` as it was meant.

use super::resources::{self, Resources};
use super::review::{Review, quoted};
use super::shell::{self, Outcome};
use super::yaml::Entry;
use super::{curly, strings};

pub(super) const PARAMETERS: &str = "rayStartParams";
pub(super) const RESOURCES: &str = "resources";
pub(super) const COUNTS: [&str; 4] = ["num-cpus", "num-gpus", "memory", "object-store-memory"];
const SHELL_SYNTAX: [char; 5] = ['$', '`', '\'', '"', '\\'];

/// How the values reach `ray start` once the manifest is mended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// Through a shell, which takes a layer of quotes away.
    Shell,
    /// Split at spaces, and otherwise as they are.
    Bare,
    /// Either way or not at all, so any change might stop the pod.
    Unknown,
}

/// Whether a value was written for a shell, and is split or misread without one.
pub(super) fn needs_shell(entry: &Entry) -> bool {
    let text = entry.value.text().unwrap_or_default().trim();
    // Kubernetes itself fills in `$(NAME)`.
    let is_variable = text.starts_with('$') && !text.starts_with("$(");
    let is_split = text.contains(char::is_whitespace) && !has_only_more_flags(text);
    let is_quoted = curly::straighten(text).starts_with(['\'', '"']) || text.contains("\\\"");
    match entry.name() {
        RESOURCES => !entry.value.is_null() && resources::without_shell(text).is_none(),
        _ => is_variable || is_split || is_quoted,
    }
}

/// Whether a value arrives whole without a shell, which might change it in a way we cannot undo.
pub(super) fn needs_no_shell(entry: &Entry) -> bool {
    let text = entry.value.text().unwrap_or_default();
    !needs_shell(entry) && !is_json(text) && text.replace("$(", "").contains(SHELL_SYNTAX)
}

fn is_json(text: &str) -> bool {
    text.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// People pass further flags by writing them after a value.
fn has_only_more_flags(text: &str) -> bool {
    text.split_whitespace().nth(1).is_some_and(|second| second.starts_with("--"))
}

/// What the `resources` string was meant to declare. Where that can't be told, or `ray start`
/// would refuse it, this reports what it can and returns nothing.
pub(super) fn read_resources(
    review: &mut Review,
    entry: &Entry,
    autoscales: bool,
) -> Option<Resources> {
    let value = &entry.value;
    review.mark_checked(value);
    let problem = match value.text() {
        _ if value.is_null() => return Some(Resources::default()),
        _ if resources::is_too_long(value) => resources::TOO_LONG.to_owned(),
        Some(text) if resources::is_filled_in_by_shell(text) && !autoscales => return None,
        Some(text) if resources::is_filled_in_by_shell(text) => {
            "the shell fills in this value, but the autoscaler reads it as it stands. Write the \
             names and numbers out"
                .to_owned()
        }
        _ => {
            let declared = match (through_shell(entry, false), Resources::intended_by(value)) {
                // Only the looser reading keeps the names in their order.
                (Ok(arrived), Some(intended)) if intended == arrived => Ok(intended),
                (Ok(declared), _) | (Err(_), Some(declared)) => Ok(declared),
                (Err(problem), None) => {
                    Err(format!(r#"{problem}. Write it like "'{{\"NPU\": 1}}'""#))
                }
            };
            match declared.map(|declared| (declared.refusal(), declared)) {
                Ok((None, declared)) => return Some(declared),
                Ok((Some(problem), _)) | Err(problem) => problem,
            }
        }
    };
    review.report(entry.at(), problem, None);
    None
}

/// What is wrong with the way that the `resources` string is written.
pub(super) fn quoting_problem(entry: &Entry, route: Route, autoscales: bool) -> Option<String> {
    let works_bare = route != Route::Shell && !autoscales && !needs_shell(entry);
    through_shell(entry, autoscales).err().filter(|_| !works_bare && !entry.value.is_null())
}

fn through_shell(entry: &Entry, autoscales: bool) -> Result<Resources, String> {
    match entry.value.plain().or(entry.value.text()) {
        Some(text) => resources::through_shell(text, autoscales),
        None => Err("Kubernetes wants a string here, and this is YAML structure".to_owned()),
    }
}

/// Checks any parameter but `resources`.
pub(super) fn review(review: &mut Review, entry: &Entry, route: Route) {
    let name = entry.name();
    strings::require(review, name, &entry.value);
    let Some(text) = entry.value.text() else {
        let message = format!("Kubernetes wants a string for {name}, and this is YAML structure");
        return review.report(entry.at(), format!("{message}. Put it in quotes"), None);
    };
    if text.len() > shell::LONGEST_ARGUMENT {
        let message = format!("no command line can carry this {name}. Make it shorter");
        return review.report(entry.at(), message, None);
    }
    let straight = curly::straighten(text);
    if let Outcome::Word(word) = shell::read(&straight)
        && COUNTS.contains(&name)
        && !entry.value.is_null()
        && word.parse::<u64>().is_err()
    {
        let message = format!(
            "`ray start` refuses {word:?} for {name}. Write a whole number, without a unit"
        );
        review.report(entry.at(), message, None);
    }

    let is_json = is_json(&straight);
    // Without running a substitution, we cannot tell how the shell splits it.
    let is_predictable = is_json || !straight.contains(['$', '`']) && !has_only_more_flags(text);
    let (problem, needs_quotes) = match shell::read(text) {
        _ if straight != text => (curly::PROBLEM.to_owned(), is_json && route != Route::Bare),
        _ if route != Route::Shell && !needs_shell(entry) => return,
        Outcome::Broken(reason) if is_predictable && !is_json && text.contains(SHELL_SYNTAX) => {
            return review.report(entry.at(), format!("{reason}. Quote it as one word"), None);
        }
        Outcome::Broken(reason) if is_predictable => (reason, true),
        _ if is_json && text != "{}" => ("the shell strips this JSON's quotes".to_owned(), true),
        _ => return,
    };
    let value = quoted(&if needs_quotes { shell::quote(straight.trim()) } else { straight });
    review.mark_checked(&entry.value);
    let message = format!("{problem}. Write it as {value}");
    let edit = review.replace(entry, value).filter(|_| route != Route::Unknown);
    review.report(entry.at(), message, edit);
}
