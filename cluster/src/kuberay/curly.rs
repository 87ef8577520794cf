//! Curly quotes, which forums and word processors put in the place of straight ones.

use std::borrow::Cow;

use super::review::{Review, quoted};
use super::source::Edit;
use super::yaml::Node;

const SINGLE: [char; 4] = ['‘', '’', '‚', '＇'];
const DOUBLE: [char; 4] = ['“', '”', '„', '＂'];

pub(super) const PROBLEM: &str = "curly quotes are not quotes to YAML, the shell or JSON";

pub(super) fn is_quote(character: char) -> bool {
    SINGLE.contains(&character) || DOUBLE.contains(&character)
}

pub(super) fn straighten(text: &str) -> String {
    text.replace(SINGLE, "'").replace(DOUBLE, "\"")
}

/// What stands between a first and a last character that are both curly quotes.
pub(super) fn inside(text: &str) -> Option<&str> {
    text.strip_prefix(is_quote)?.strip_suffix(is_quote)
}

/// `key: ‘{“NPU”: 1}’` is not YAML. Blanking such values, byte for byte, lets the rest be read.
/// Returns `None` if there is none.
pub(super) fn blank_values(text: &str) -> Option<String> {
    let blank_line = |line: &str| {
        let code = line.split(" #").next().unwrap_or(line);
        let (open, _) = code.match_indices(is_quote).find(|&(at, _)| {
            let before = &code[..at];
            before.ends_with([' ', '\t']) && before.trim_end().ends_with([':', '-'])
        })?;
        let (close, quote) = code.rmatch_indices(is_quote).next()?;
        let end = close + quote.len();
        Some([&line[..open], &"x".repeat(end - open), &line[end..]].concat())
    };
    let lines = text.split_inclusive(['\n', '\r']);
    let blanked = lines.map(|line| blank_line(line).map_or(Cow::Borrowed(line), Cow::Owned));
    Some(String::from_iter(blanked)).filter(|blanked| blanked != text)
}

/// Reports each scalar below `node` that curly quotes enclose, except in annotations and the
/// status, which hold prose.
pub(super) fn review(review: &mut Review, node: &Node) {
    if let Some(plain) = node.plain().filter(|_| !review.is_checked(node))
        && let Some(inner) = inside(plain)
    {
        let text = serde_json::from_str(&straighten(plain)).unwrap_or_else(|_| straighten(inner));
        let edit = Edit { range: node.span.clone(), text: quoted(&text) };
        let message = format!("{PROBLEM}, so they become part of this value. Use straight ones");
        review.report(node.span.start, message, Some(edit));
    }
    node.items().iter().for_each(|item| self::review(review, item));
    for entry in node.entries() {
        self::review(review, &entry.key);
        if !["annotations", "status"].contains(&entry.name()) {
            self::review(review, &entry.value);
        }
    }
}
