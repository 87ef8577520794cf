//! The faults found so far, and the edits that mend them.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::source::{Edit, Edits};
use super::strings::is_typed;
use super::yaml::{self, Entry, Node};

const MOST_FAULTS: usize = 200_000;

/// What the rules may use only so much of, so that time and memory follow the input's size.
#[derive(Clone, Copy)]
pub(super) enum Allowance {
    /// Groups, and the resources that each declares.
    Declarations,
    /// Comparisons of a request with a group.
    Comparisons,
    /// What aliases add to the YAML inside strings.
    Expansion,
}

#[derive(Default)]
pub(super) struct Review<'a> {
    pub(super) text: &'a str,
    /// The size of the text's tree.
    pub(super) nodes: usize,
    /// Sorted spans that aliases share. An edit there may change the spelling, but not the meaning.
    protected: Vec<Range<usize>>,
    checked: HashSet<Range<usize>>,
    used: [usize; 3],
    /// The first limit that the input has passed. From then on, the review is of no use.
    pub(super) exceeded: Option<String>,
    pub(super) objects: usize,
    /// Each fault's offset and message, and whether the edits mend it.
    pub(super) faults: BTreeMap<(usize, String), bool>,
    pub(super) edits: Edits,
    /// A hash of the resources that each group declares now, where that can be told.
    pub(super) declared: Vec<Option<u64>>,
    /// The same, of what each group should declare after the edits.
    pub(super) intended: Vec<Option<u64>>,
}

impl<'a> Review<'a> {
    pub(super) fn new(text: &'a str, protected: Vec<Range<usize>>, nodes: usize) -> Self {
        Self { text, protected, nodes, ..Self::default() }
    }

    pub(super) fn report(&mut self, at: usize, message: String, edit: Option<Edit>) {
        if self.faults.len() >= MOST_FAULTS {
            self.exceeded.get_or_insert_with(|| format!("over {MOST_FAULTS} faults"));
            return;
        }
        self.faults.insert((at, shorten(message)), edit.is_some());
        edit.into_iter().for_each(|edit| self.edits.add(edit));
    }

    /// Reports a fault whose edit changes what the manifest means. Tells whether the edit is made.
    pub(super) fn report_change(&mut self, at: usize, message: &str, edit: Option<Edit>) -> bool {
        let is_protected = |Edit { range, .. }: &Edit| {
            let after = self.protected.partition_point(|span| span.start <= range.start);
            self.protected[..after].last().is_some_and(|span| range.end <= span.end)
        };
        if edit.as_ref().is_some_and(is_protected) {
            let advice = "Others share this part through an anchor, so give this one its own";
            self.report(at, format!("{message}. {advice}"), None);
            return false;
        }
        let is_made = edit.is_some();
        self.report(at, message.to_owned(), edit);
        is_made
    }

    /// Uses up some of an allowance. Tells whether the review may go on.
    pub(super) fn spend(&mut self, allowance: Allowance, amount: usize) -> bool {
        let (most, what) = match allowance {
            Allowance::Declarations => (1_000_000, "groups and declared resources"),
            Allowance::Comparisons => (50_000_000, "pairs of a request and a group"),
            Allowance::Expansion => (yaml::MOST_EXPANSION, "nodes from aliases in serveConfigV2"),
        };
        self.used[allowance as usize] += amount;
        if self.used[allowance as usize] > most {
            self.exceeded.get_or_insert_with(|| format!("over {most} {what}"));
        }
        self.exceeded.is_none()
    }

    /// Notes that a rule has dealt with a node's curly quotes, so that they aren't reported twice.
    pub(super) fn mark_checked(&mut self, node: &Node) {
        let children = node.own_entries().iter().flat_map(|Entry { key, value }| [key, value]);
        let curly = children.chain([node]).filter(|node| node.plain() != node.text());
        self.checked.extend(curly.filter_map(|node| node.plain().map(|_| node.span.clone())));
    }

    pub(super) fn is_checked(&self, node: &Node) -> bool {
        self.checked.contains(&node.span)
    }

    pub(super) fn without_edits(mut self) -> Self {
        self.faults.values_mut().for_each(|fixable| *fixable = false);
        Self { edits: Edits::default(), ..self }
    }

    /// Gives an entry a new value, which is YAML on one line.
    pub(super) fn replace(&self, entry: &Entry, text: String) -> Option<Edit> {
        let value = &entry.value;
        // A string is replaced at its anchor, which mends its aliases too. A number or a map
        // that has an anchor must stay, since its aliases may need that type.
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
            // The map's only key shares its line with the dash of a list.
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
        let before = self.text[..map.span.start].trim_end().trim_end_matches(':');
        let is_json = match map.own_entries().first() {
            Some(first) => first.key.plain().is_none(),
            None => before.trim_end().ends_with('"'),
        };
        if is_json { quoted(key) } else { key.to_owned() }
    }
}

/// Cuts the middle out of a message that quotes a long piece of the input.
pub(super) fn shorten(message: impl AsRef<str>) -> String {
    const KEPT_AT_EACH_END: usize = 250;
    let message = message.as_ref();
    let mut boundaries = message.char_indices().map(|(at, _)| at);
    match (boundaries.nth(KEPT_AT_EACH_END), boundaries.nth_back(KEPT_AT_EACH_END)) {
        (Some(start), Some(end)) => format!("{}…{}", &message[..start], &message[end..]),
        _ => message.to_owned(),
    }
}

/// `text` as a string of JSON, and so of YAML.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
