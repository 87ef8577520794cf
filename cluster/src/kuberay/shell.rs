//! What bash makes of a script, and of a `rayStartParams` value that the operator pastes into one.

use std::ops::Range;

/// Linux passes no longer argument to a program, and a pod's whole script is one argument.
pub(super) const LONGEST_ARGUMENT: usize = 128 << 10;

/// How a value reaches the program.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// As one argument, with this text.
    Word(String),
    /// As one argument, once the variables or commands in this text are replaced.
    Expands(String),
    /// Not as one argument, for this reason.
    Broken(String),
}

/// Reads a value as it stands, unquoted, after `--name=`.
pub(super) fn read(value: &str) -> Outcome {
    let broken = |reason: &str| Outcome::Broken(format!("the shell {reason}"));
    let mut words = vec![String::new()];
    let (mut quote, mut open_braces, mut repeats, mut expands) = (None, 0, false, false);
    let mut characters = value.trim_end_matches([' ', '\t']).chars().peekable();
    while let Some(mut character) = characters.next() {
        let next = characters.peek().copied();
        match (quote, character) {
            (Some(open), _) if open == character => {
                quote = None;
                continue;
            }
            (Some('\''), _) => {}
            (None, '\'' | '"') => {
                quote = Some(character);
                continue;
            }
            (_, '\\') if quote.is_none() || next.is_some_and(|next| "$`\"\\\n".contains(next)) => {
                match characters.next() {
                    Some('\n') => continue,
                    Some(escaped) => character = escaped,
                    None => return broken("joins this value to the next flag"),
                }
            }
            (_, '`') => expands = true,
            (_, '$') => {
                expands |= next.is_some_and(|next| {
                    next.is_ascii_alphanumeric() || "_{([@*#?$!-".contains(next)
                });
            }
            (Some(_), _) => {}
            (None, '\n') => return broken("ends the command at this value's line break"),
            (None, ' ' | '\t') => {
                while characters.next_if(|next| [' ', '\t'].contains(next)).is_some() {}
                words.push(String::new());
                continue;
            }
            (None, '(' | ')') if expands => {}
            (None, ';' | '&' | '|' | '<' | '>' | '(' | ')') => {
                return broken(&format!("reads the `{character}` in this value as an operator"));
            }
            (None, '{') => open_braces += 1,
            (None, '}') => open_braces -= 1,
            (None, ',') => repeats |= open_braces > 0,
            (None, _) => {}
        }
        words.last_mut().into_iter().for_each(|word| word.push(character));
    }
    match words.as_slice() {
        _ if quote.is_some() => broken("finds no end to a quote in this value"),
        [_, extra] => broken(&format!(
            "splits this value, and `ray start` fails with \"Got unexpected extra argument ({extra})\""
        )),
        [_, _, ..] => broken("splits this value, and `ray start` fails on the extra arguments"),
        _ if repeats => broken("expands this value's braces into several flags, none of them JSON"),
        _ if expands => Outcome::Expands(words.concat()),
        _ => Outcome::Word(words.concat()),
    }
}

/// Cuts a script into its simple commands, each as the spans of its words with their quotes.
///
/// Comments and operators are left out, so `a && b` gives two commands.
pub(super) fn commands(script: &str) -> Vec<Vec<Range<usize>>> {
    let mut commands = vec![Vec::<Range<usize>>::new()];
    // The characters that will end the open quotes and substitutions, innermost last.
    let mut closers = Vec::new();
    let mut characters = script.char_indices().peekable();
    while let Some((at, character)) = characters.next() {
        let Some(words) = commands.last_mut() else { break };
        let word = words.last_mut().filter(|word| word.end == at);
        match (closers.last(), character) {
            (Some(&closer), _) if closer == character => _ = closers.pop(),
            (Some('\''), _) => {}
            (_, '\\') if characters.next().is_some_and(|(_, next)| next == '\n') => continue,
            (_, '$') if characters.next_if(|&(_, next)| next == '(').is_some() => closers.push(')'),
            (Some('"'), _) => {}
            (_, '\'' | '"' | '`') => closers.push(character),
            (Some(_), _) => {}
            (None, '#') if word.is_none() => {
                while characters.next_if(|&(_, next)| next != '\n').is_some() {}
                continue;
            }
            (None, ' ' | '\t') => continue,
            (None, '&') if script[..at].ends_with('>') => {}
            (None, '\n' | ';' | '&' | '|' | '(' | ')') => {
                commands.push(Vec::new());
                continue;
            }
            (None, _) => {}
        }
        let end = characters.peek().map_or(script.len(), |&(next, _)| next);
        match word {
            Some(word) => word.end = end,
            None => words.push(at..end),
        }
    }
    commands.retain(|words| !words.is_empty());
    commands
}

/// `text` as one word in which nothing is expanded.
pub(super) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
