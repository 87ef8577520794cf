//! The faults found so far, and the edits that mend them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::resources::Resources;
use super::source::{Edit, Edits};
use super::yaml::{Entry, Node};

#[derive(Default)]
pub(super) struct Review<'a> {
    pub(super) text: &'a str,
    /// Spans whose form may change, but not their meaning.
    off_limits: &'a [Range<usize>],
    judged: HashSet<Range<usize>>,
    pub(super) objects: usize,
    /// What aliases have added to the YAML inside strings, which shares one allowance.
    pub(super) expansion: usize,
    /// Each fault's offset and message, and whether the edits mend it.
    pub(super) faults: BTreeMap<(usize, String), bool>,
    pub(super) edits: Edits,
    /// What each group declares now, where that can be told.
    pub(super) declared: Vec<Option<Resources>>,
    /// What each group should declare after the edits.
    pub(super) meant: Vec<Option<Resources>>,
}

impl<'a> Review<'a> {
    pub(super) fn new(text: &'a str, off_limits: &'a [Range<usize>]) -> Self {
        Self { text, off_limits, ..Self::default() }
    }

    pub(super) fn report(&mut self, at: usize, message: String, edit: Option<Edit>) {
        self.faults.insert((at, message), edit.is_some());
        edit.into_iter().for_each(|edit| self.edits.add(edit));
    }

    /// Reports a fault whose edit changes what the manifest means. Tells whether the edit is made.
    pub(super) fn report_change(&mut self, at: usize, message: &str, edit: Option<Edit>) -> bool {
        let is_shared = |edit: &Edit| {
            let Range { start, end } = edit.range;
            self.off_limits.iter().any(|span| span.start <= start && end <= span.end)
        };
        if edit.as_ref().is_some_and(is_shared) {
            let advice = "Others share this part through an anchor, so give this one its own";
            self.report(at, format!("{message}. {advice}"), None);
            return false;
        }
        let is_made = edit.is_some();
        self.report(at, message.to_owned(), edit);
        is_made
    }

    /// Keeps the general rules away from a node that a rule of its own has read.
    pub(super) fn mark_judged(&mut self, node: &Node) {
        self.judged.insert(node.span.clone());
        for Entry { key, value } in node.entries() {
            self.judged.extend([key.span.clone(), value.span.clone()]);
        }
    }

    pub(super) fn has_judged(&self, node: &Node) -> bool {
        self.judged.contains(&node.span)
    }

    pub(super) fn without_edits(mut self) -> Self {
        self.faults.values_mut().for_each(|fixable| *fixable = false);
        Self { edits: Edits::default(), ..self }
    }

    /// Gives an entry a new value, which is YAML on one line.
    pub(super) fn replace(&self, entry: &Entry, text: String) -> Option<Edit> {
        let value = &entry.value;
        // Aliases of a string want it mended too, but those of a number or a map need its type.
        let is_string = value.text().is_some() && !is_typed(value) && !value.is_null();
        if value.span.is_empty() && value.alias.is_none() {
            let after_key = entry.key.site().end;
            let after_colon = after_key + self.text.get(after_key..)?.find(':')? + 1;
            return Some(Edit { range: after_colon..after_colon, text: format!(" {text}") });
        }
        let range = if is_string { value.span.clone() } else { value.site() };
        (is_string || !value.has_anchor).then_some(Edit { range, text })
    }

    /// Adds an entry to a map, in the map's own style. `value` is YAML on one line.
    pub(super) fn insert(&self, map: &Node, key: &str, value: &str) -> Option<Edit> {
        let keys = Vec::from_iter(map.own_entries().iter().map(|entry| entry.key.site().start));
        let entry = format!("{}: {value}", self.key_for(map, key));
        let insert = |at: usize, text| Some(Edit { range: at..at, text });
        let Some(&first) = keys.first() else {
            return insert(map.span.start + 1, entry).filter(|_| map.is_flow_map());
        };
        let comma = if map.is_flow_map() { "," } else { "" };
        if let Some((key, margin)) = keys.iter().find_map(|&key| Some((key, self.margin(key)?))) {
            insert(key, format!("{entry}{comma}{margin}"))
        } else if map.is_flow_map() {
            insert(first, format!("{entry}, "))
        } else {
            let dash = self.text[..first].trim_end_matches([' ', '-']).len();
            let margin = self.margin(dash)?;
            insert(first, format!("{entry}{margin}{:1$}", "", first - dash))
        }
    }

    /// The line break and the indentation before `at`, if nothing else is on its line.
    fn margin(&self, at: usize) -> Option<&str> {
        let before = self.text[..at].trim_end_matches([' ', '\t']);
        let before = ["\r\n", "\n", "\r"].iter().find_map(|end| before.strip_suffix(end))?;
        Some(&self.text[before.len()..at])
    }

    /// `key` as it is written in or below `map`: in JSON, it needs quotes.
    pub(super) fn key_for(&self, map: &Node, key: &str) -> String {
        let first = map.own_entries().first();
        let is_json = first.map_or_else(
            || {
                self.text[..map.span.start]
                    .trim_end()
                    .trim_end_matches(':')
                    .trim_end()
                    .ends_with('"')
            },
            |entry| entry.key.plain().is_none(),
        );
        if is_json { quoted(key) } else { key.to_owned() }
    }
}

/// Whether kubectl, which reads YAML 1.1, takes this scalar for a number or a boolean.
pub(super) fn is_typed(node: &Node) -> bool {
    node.plain().is_some_and(|text| {
        let booleans = ["true", "false", "yes", "no", "on", "off", "y", "n"];
        super::resources::amount(&text.replace('_', "")).is_some()
            || booleans.iter().any(|boolean| boolean.eq_ignore_ascii_case(text))
    })
}

/// `text` as a string of JSON, and so of YAML.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
