//! A map of Ray resources, and the string in `rayStartParams` that must carry it to two readers.

use std::collections::BTreeMap;

use super::curly;
use super::review::quoted;
use super::shell::{self, Outcome};
use super::yaml::Node;

/// Names that `ray start` refuses in `--resources`, and the parameter that sets each.
const BUILT_IN: [(&str, &str); 4] = [
    ("CPU", "num-cpus"),
    ("GPU", "num-gpus"),
    ("memory", "memory"),
    ("object_store_memory", "object-store-memory"),
];

/// Names with their amounts, in the order they were written.
#[derive(Clone, Debug, Default)]
pub(super) struct Resources(pub(super) Vec<(String, f64)>);

impl PartialEq for Resources {
    fn eq(&self, other: &Self) -> bool {
        self.by_name() == other.by_name()
    }
}

impl Resources {
    /// What the writer of a string or a map meant, however it is quoted.
    pub(super) fn meant_by(node: &Node) -> Option<Self> {
        if let Some(text) = node.text() {
            return Self::from_loose_text(text);
        }
        let entries = node.entries().into_iter().map(|entry| match entry.value.is_null() {
            // To YAML, `{NPU:1}` is a key without a value.
            true => loose_entry(entry.name()),
            false => Some((entry.name().to_owned(), amount(entry.value.text()?)?)),
        });
        entries.collect::<Option<_>>().filter(|_| node.is_map()).map(Self)
    }

    fn from_loose_text(text: &str) -> Option<Self> {
        let text = curly::straighten(text).replace('：', ":").replace('，', ",");
        let text = text.trim_matches(|c: char| c.is_whitespace() || "'\"`\\".contains(c));
        let body = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text);
        // A comma ends an entry only after an amount: elsewhere it is part of a name.
        let (mut entries, mut start) = (Vec::new(), 0);
        for end in body.match_indices(',').map(|(at, _)| at).chain([body.len()]).take(1000) {
            if let Some(entry) = loose_entry(&body[start..end]) {
                entries.push(entry);
                start = (end + 1).min(body.len());
            }
        }
        body[start..].trim().is_empty().then_some(Self(entries))
    }

    pub(super) fn from_json(json: &str) -> Option<Self> {
        let map = serde_json::from_str::<BTreeMap<String, f64>>(json).ok()?;
        Some(Self(map.into_iter().collect()))
    }

    fn by_name(&self) -> BTreeMap<&str, f64> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount)).collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().rfind(|(other, _)| other == name).map(|&(_, amount)| amount)
    }

    /// Puts `name` and `amount` in the place of `old_name`, or at the end.
    pub(super) fn set(&mut self, old_name: &str, name: &str, amount: f64) {
        if self.get(old_name).is_none() {
            self.0.push((name.to_owned(), amount));
        }
        for entry in self.0.iter_mut().filter(|(other, _)| other == old_name) {
            *entry = (name.to_owned(), amount);
        }
    }

    pub(super) fn to_json(&self) -> String {
        let entries = self.0.iter().map(|(name, amount)| format!("{}: {amount}", quoted(name)));
        format!("{{{}}}", Vec::from_iter(entries).join(", "))
    }

    /// The value of `rayStartParams.resources` as a YAML and JSON string, if one can carry these.
    pub(super) fn to_parameter(&self) -> Option<String> {
        let value = shell::quote(&self.to_json());
        let arrives = delivered(&value).is_ok_and(|resources| resources == *self);
        (arrives && self.refusal().is_none()).then(|| quoted(&value))
    }

    /// Why `ray start` would refuse these in `--resources`, even well quoted.
    pub(super) fn refusal(&self) -> Option<String> {
        self.0.iter().find_map(|(name, amount)| {
            if let Some((_, parameter)) = BUILT_IN.iter().find(|(built_in, _)| built_in == name) {
                return Some(format!(
                    "`ray start` refuses {name} as a custom resource. Set `{parameter}` in \
                     rayStartParams instead"
                ));
            }
            (amount.fract() != 0.0 || *amount < 0.0).then(|| {
                format!("a node cannot have {amount} of {name}. Declare a whole number, 0 or more")
            })
        })
    }
}

pub(super) fn amount(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|amount: &f64| amount.is_finite())
}

fn loose_entry(text: &str) -> Option<(String, f64)> {
    let is_wrapping = |c: char| c.is_whitespace() || curly::is_quote(c) || "'\"\\".contains(c);
    let (name, number) = text.rsplit_once([':', '='])?;
    let name = name.trim_matches(is_wrapping);
    let is_one_name = !name.is_empty() && !name.contains(['"', '\\']) && !name.contains("':");
    Some((name.to_owned(), amount(number.trim_matches(is_wrapping))?)).filter(|_| is_one_name)
}

/// Whether the shell fills in parts of a value that is otherwise well quoted.
pub(super) fn is_filled_in_by_shell(value: &str) -> bool {
    matches!(shell::read(value), Outcome::Expands(word) if word.starts_with("{\"") || word.starts_with('$'))
}

/// What both `ray start` and the autoscaler get from a value, or why they don't.
pub(super) fn delivered(value: &str) -> Result<Resources, String> {
    if value.contains(curly::is_quote) {
        return Err(curly::PROBLEM.to_owned());
    }
    let word = match shell::read(value) {
        Outcome::Word(word) | Outcome::Expands(word) => word,
        Outcome::Broken(reason) => return Err(reason),
    };
    let started = Resources::from_json(&word).ok_or_else(|| {
        format!("after the shell, `ray start` gets `{word}`, which is not a JSON map of numbers")
    })?;
    let mut inner = value.chars();
    inner.next().and(inner.next_back());
    let scaled = serde_json::from_str::<BTreeMap<String, i64>>(&inner.as_str().replace('\\', ""));
    let scaled = scaled.map(|map| map.into_iter().map(|(name, count)| (name, count as f64)));
    match scaled.is_ok_and(|scaled| Resources(scaled.collect()) == started) {
        true => Ok(started),
        false => Err("the autoscaler cannot read this value: without its first and last \
                      character and its backslashes, it must be a JSON map of integers"
            .to_owned()),
    }
}
