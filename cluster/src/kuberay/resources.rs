//! A map of Ray resources, and the string in `rayStartParams` that carries it to `ray start` and
//! to the autoscaler.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::curly;
use super::review::quoted;
use super::shell::{self, Outcome};
use super::yaml::{Node, number};

/// Names that `ray start` refuses in `--resources`, and the parameter that sets each.
const BUILT_IN: [(&str, &str); 4] = [
    ("CPU", "num-cpus"),
    ("GPU", "num-gpus"),
    ("memory", "memory"),
    ("object_store_memory", "object-store-memory"),
];

/// More names than this cannot fit into one argument of a command line.
pub(super) const MOST_NAMES: usize = shell::LONGEST_ARGUMENT / r#""a":1,"#.len();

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
    pub(super) fn intended_by(node: &Node) -> Option<Self> {
        if let Some(text) = node.text() {
            return Self::from_loose_text(text);
        }
        let entries = node.entries().into_iter().map(|entry| match entry.value.is_null() {
            // To YAML, `{NPU:1}` is a key without a value.
            true => loose_entry(entry.name()),
            false => Some((entry.name().to_owned(), number(entry.value.text()?)?)),
        });
        entries.collect::<Option<_>>().filter(|_| node.is_map()).map(Self)
    }

    fn from_loose_text(text: &str) -> Option<Self> {
        const MOST_COMMAS_IN_A_NAME: usize = 8;
        let text = curly::straighten(text).replace('：', ":").replace('，', ",");
        let text = text.trim_matches(|c: char| c.is_whitespace() || "'\"`\\".contains(c));
        let body = text.strip_prefix('{').and_then(|text| text.strip_suffix('}')).unwrap_or(text);
        // A comma ends an entry only after an amount: elsewhere it is part of a name.
        let (mut entries, mut start) = (Vec::new(), 0);
        for end in body.match_indices(',').map(|(at, _)| at).chain([body.len()]) {
            if let Some(entry) = loose_entry(&body[start..end]) {
                entries.push(entry);
                start = (end + 1).min(body.len());
            } else if body[start..end].matches(',').count() >= MOST_COMMAS_IN_A_NAME {
                return None;
            }
        }
        body[start..].trim().is_empty().then_some(Self(entries))
    }

    pub(super) fn from_json(json: &str) -> Option<Self> {
        let map = serde_json::from_str::<BTreeMap<String, f64>>(json).ok()?;
        Some(Self(map.into_iter().collect()))
    }

    pub(super) fn by_name(&self) -> BTreeMap<&str, f64> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount)).collect()
    }

    /// A hash that does not depend on the order of the names.
    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.by_name().iter().for_each(|(name, amount)| (name, amount.to_bits()).hash(&mut hasher));
        hasher.finish()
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
        let arrives = through_shell(&value, true).is_ok_and(|resources| resources == *self);
        (arrives && self.refusal().is_none()).then(|| quoted(&value))
    }

    /// The same, for a pod in which no shell reads the value.
    pub(super) fn to_bare_parameter(&self) -> Option<String> {
        let value = self.to_json().replace(": ", ":").replace(", ", ",");
        without_shell(&value).filter(|resources| resources == self).map(|_| quoted(&value))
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

pub(super) const TOO_LONG: &str = "no command line can carry this many resources. Declare fewer";

/// Whether a string or a map has more than any command line can carry.
pub(super) fn is_too_long(node: &Node) -> bool {
    node.text().is_some_and(|text| text.len() > shell::LONGEST_ARGUMENT)
        || node.own_entries().len() > MOST_NAMES
}

/// A Kubernetes quantity, such as `2`, `500m` or `8Gi`.
pub(super) fn quantity(text: &str) -> Option<f64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let power = |units: [&str; 6]| Some(units.iter().position(|other| *other == unit)? as i32 + 1);
    let factor = match unit {
        "" => 1.0,
        "m" => 0.001,
        _ if unit.ends_with('i') => 1024f64.powi(power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])?),
        _ => 1000f64.powi(power(["k", "M", "G", "T", "P", "E"])?),
    };
    Some(number(digits)? * factor)
}

fn loose_entry(text: &str) -> Option<(String, f64)> {
    let is_wrapping = |c: char| c.is_whitespace() || curly::is_quote(c) || "'\"\\".contains(c);
    let (name, amount) = text.rsplit_once([':', '='])?;
    let name = name.trim_matches(is_wrapping);
    let is_one_name = !name.is_empty() && !name.contains(['"', '\\']) && !name.contains("':");
    Some((name.to_owned(), number(amount.trim_matches(is_wrapping))?)).filter(|_| is_one_name)
}

/// Whether the shell fills in parts of a value that is otherwise well quoted.
pub(super) fn is_filled_in_by_shell(value: &str) -> bool {
    matches!(shell::read(value), Outcome::Expands(word) if word.starts_with("{\"") || word.starts_with('$'))
}

/// What `ray start` gets from a value that is only split at its spaces, if that works.
pub(super) fn without_shell(value: &str) -> Option<Resources> {
    Resources::from_json(value).filter(|_| !value.trim().contains(char::is_whitespace))
}

/// What `ray start` gets from a value through bash, or why it or the autoscaler cannot read it.
pub(super) fn through_shell(value: &str, autoscales: bool) -> Result<Resources, String> {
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
    if !autoscales {
        return Ok(started);
    }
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
