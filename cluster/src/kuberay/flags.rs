//! The flags that a pod's own script gives to `ray`.

use super::shell::{self, Outcome};
use super::yaml;

/// The flags of a command.
#[derive(Default)]
pub(super) struct Flags {
    /// Each name without its dashes, and its value with the shell's quotes.
    values: Vec<(String, String)>,
    /// Whether a variable may bring more.
    is_partial: bool,
}

impl Flags {
    pub(super) fn read(words: &[&str]) -> Self {
        let mut flags = Self::default();
        for &word in words.iter().take_while(|&&word| word != "--" && !word.contains('>')) {
            let unquoted = match shell::read(word) {
                Outcome::Word(text) if !word.starts_with('-') => match text.split_once('=') {
                    Some((name, value)) => format!("{name}={}", shell::quote(value)),
                    None => text,
                },
                _ => word.to_owned(),
            };
            match (unquoted.strip_prefix("--"), flags.values.last_mut()) {
                (Some(flag), _) => {
                    let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
                    flags.values.push((name.to_owned(), value.to_owned()));
                }
                (None, Some((name, value))) if value.is_empty() && takes_value(name) => {
                    word.clone_into(value);
                }
                _ if word.trim_start_matches('"').starts_with('$') => flags.is_partial = true,
                // The shell has split this value. Keep the pieces, so that the fault can be named.
                (None, Some((_, value))) if !word.starts_with('-') => value.extend([" ", word]),
                (None, _) => {}
            }
        }
        flags
    }

    /// The value of a flag with the shell's quotes, unless a variable may supply a part of it.
    pub(super) fn get(&self, name: &str) -> Flag<'_> {
        match self.values.iter().rfind(|(other, _)| other == name) {
            Some((_, value)) if value.is_empty() || value.contains(['$', '`']) => Flag::Unknown,
            Some((_, value)) => Flag::Given(value),
            None if self.is_partial => Flag::Unknown,
            None => Flag::Absent,
        }
    }
}

fn takes_value(name: &str) -> bool {
    let is_switch = ["no-", "enable-", "disable-"].iter().any(|start| name.starts_with(start));
    !is_switch && !["head", "block", "verbose"].contains(&name)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flag<'a> {
    Given(&'a str),
    Absent,
    Unknown,
}

impl Flag<'_> {
    pub(super) fn number(self) -> Option<f64> {
        let Self::Given(value) = self else { return None };
        yaml::number(value.trim_matches(['\'', '"']))
    }
}
