//! What bash makes of a `rayStartParams` value, which the operator pastes unquoted after `--name=`.

/// How a value comes through.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// As one argument, with this text.
    Word(String),
    /// As one argument, once the variables or commands in this text are replaced.
    Expands(String),
    /// Not as one argument, for this reason.
    Broken(String),
}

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

/// `text` as one word in which nothing is expanded.
pub(super) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
