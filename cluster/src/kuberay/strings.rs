//! Values that Kubernetes takes only as strings, though YAML lets them be numbers or booleans.

use super::review::{Review, quoted};
use super::source::Edit;
use super::yaml::{Node, number};

/// Whether kubectl, which reads YAML 1.1, takes this scalar for a number or a boolean.
pub(super) fn is_typed(node: &Node) -> bool {
    node.plain().is_some_and(|text| {
        let booleans = ["true", "false", "yes", "no", "on", "off", "y", "n"];
        let digits = text.replace('_', "");
        let in_base = |prefix, base| u64::from_str_radix(digits.strip_prefix(prefix)?, base).ok();
        let is_number = number(&digits).is_some()
            || in_base("0x", 16).or(in_base("0o", 8)).or(in_base("0b", 2)).is_some();
        is_number && !text.starts_with('_')
            || booleans.iter().any(|boolean| boolean.eq_ignore_ascii_case(text))
    })
}

/// Reports `value` if it is a number or a boolean. `name` tells what it is the value of.
pub(super) fn require(review: &mut Review, name: &str, value: &Node) {
    if let Some(text) = value.text().filter(|_| is_typed(value)) {
        // An alias of this value may stand where a number is needed.
        let edit = (!value.has_anchor).then(|| Edit { range: value.site(), text: quoted(text) });
        let message = format!("Kubernetes wants a string for {name}. Put it in quotes");
        review.report(value.site().start, message, edit);
    }
}

/// Checks the fields below `node` that people often give a bare number or boolean.
pub(super) fn review(review: &mut Review, node: &Node) {
    node.items().iter().for_each(|item| self::review(review, item));
    for entry in node.entries() {
        let (name, value) = (entry.name(), &entry.value);
        match name {
            "status" => continue,
            "rayVersion" | "groupName" | "name" | "namespace" | "value" => {
                let named = node.text_at(&["name"]).filter(|_| name == "value");
                require(review, named.unwrap_or(name), value);
            }
            "command" | "args" | "values" => {
                let name = format!("each item of {name}");
                value.items().iter().for_each(|item| require(review, &name, item));
            }
            "labels" | "annotations" | "nodeSelector" | "matchLabels" | "metadata" => {
                // An object's `metadata` has numbers, but a RayJob's field of that name is a map
                // of strings.
                let is_strings = name != "metadata" || node.entry("entrypoint").is_some();
                for entry in value.entries().into_iter().filter(|_| is_strings) {
                    require(review, entry.name(), &entry.value);
                }
            }
            _ => {}
        }
        self::review(review, value);
    }
}
