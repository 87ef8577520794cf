//! How a pod starts Ray, which decides what becomes of its `rayStartParams`.
//!
//! The operator builds a `ray start` line from the parameters, and puts it in the variable
//! `KUBERAY_GEN_RAY_START_CMD`. It also joins the first container's `command` and `args` with
//! spaces, appends `&&` and that line, and gives it all to bash. It leaves the container's command
//! alone instead if that has the words `ray start`, or if an annotation says so.

use std::ops::Range;

use super::flags::Flags;
use super::review::Review;
use super::shell;
use super::source::Edit;
use super::yaml::Node;

pub(super) const VARIABLE: &str = "KUBERAY_GEN_RAY_START_CMD";
const OVERWRITE: &str = "ray.io/overwrite-container-cmd";
const KEYWORDS: [&str; 8] = ["if", "then", "elif", "else", "do", "{", "!", "time"];
/// Programs that run the rest of their arguments as a command.
const WRAPPERS: [&str; 9] =
    ["exec", "env", "nohup", "setsid", "nice", "numactl", "taskset", "tini", "dumb-init"];
/// Programs that cannot start Ray.
const INERT: [&str; 11] =
    ["echo", "printf", "sleep", "tail", "ulimit", "export", "cd", "mkdir", "set", "pip", "true"];

pub(super) enum Start {
    /// A shell reads the operator's line.
    Shell,
    /// The command expands the variable bare, which splits it at spaces and keeps its quotes.
    Bare { at: usize, to_shell: Option<Edit> },
    /// The command has a `ray start` of its own, and the operator's line is not used.
    Own { at: usize, flags: Flags },
    /// The manifest does not tell, as when a script in the image starts Ray.
    Unknown,
}

/// Whether an object's or a pod's annotations tell the operator to leave the command alone.
pub(super) fn is_overwritten(owner: &Node) -> bool {
    let setting = owner.text_at(&["metadata", "annotations", OVERWRITE]);
    setting.is_some_and(|setting| setting.eq_ignore_ascii_case("true"))
}

/// The items of a container's `command` and `args`.
pub(super) fn words(container: &Node) -> impl Iterator<Item = (&Node, &str)> {
    let items = container.items_at(&["command"]).iter().chain(container.items_at(&["args"]));
    items.filter_map(|item| Some((item, item.text()?)))
}

/// What a container runs if its command is left alone, as a script of a length that Linux allows.
///
/// That is the item that `is_script` picks, or else a shell's last argument, or else all the items.
pub(super) fn script(container: &Node, is_script: impl Fn(&str) -> bool) -> Option<String> {
    let items = || words(container).map(|(_, text)| text);
    let is_for_shell = items().next().is_some_and(is_shell) && items().any(is_script_flag);
    let script = match items().find(|text| is_script(text)) {
        Some(script) => script.to_owned(),
        None if is_for_shell => items().last()?.to_owned(),
        None => String::from_iter(items().map(|text| shell::quote(text) + " ")),
    };
    (script.len() <= shell::LONGEST_ARGUMENT).then_some(script)
}

/// Tells how `container` starts Ray, and reports a command that cannot.
pub(super) fn review(review: &mut Review, container: &Node, is_overwritten: bool) -> Start {
    let Some((first, _)) = words(container).next() else {
        return if is_overwritten { Start::Unknown } else { Start::Shell };
    };
    let joined = String::from_iter(words(container).flat_map(|(_, text)| [" ", text, " "]));
    let is_kept = is_overwritten || joined.contains("ray start");
    let is_about_ray = |text: &str| text.contains(VARIABLE) || text.contains("ray start");
    let about_ray = words(container).find(|(_, text)| is_about_ray(text));
    let node = about_ray.or_else(|| words(container).last()).map_or(first, |(node, _)| node);
    let script = if is_kept { script(container, is_about_ray) } else { Some(joined) };
    let Some(script) = script.filter(|script| script.len() <= shell::LONGEST_ARGUMENT) else {
        return Start::Unknown;
    };

    let (at, commands) = (node.span.start, Command::all_in(&script));
    let starts = commands.iter().filter_map(|command| command.start(review, node));
    // If the operator appends its line, that runs after whatever we cannot follow.
    let mut starts = starts.filter(|start| is_kept || !matches!(start, Start::Unknown));
    let is_one_word =
        |command: &Command| command.words.first() == Some(&&*format!("\"${VARIABLE}\""));
    let problem = match (starts.next(), starts.next()) {
        _ if is_kept && commands.iter().any(is_one_word) => format!(
            "in quotes, ${VARIABLE} is taken for one program's name, so Ray never starts. Put \
             `eval` before it"
        ),
        _ if !is_kept && commands.first().is_some_and(Command::cuts_a_compound) => format!(
            "the operator joins `command` and `args` without quotes, which breaks this script. \
             Set the annotation {OVERWRITE} to \"true\", and end with eval \"${VARIABLE}\""
        ),
        (Some(start), None) => return start,
        (Some(Start::Shell), Some(Start::Shell)) => return Start::Shell,
        (Some(_), _) => return Start::Unknown,
        (None, _) if is_kept && commands.iter().all(Command::is_inert) => format!(
            "the operator adds no `ray start` to a command that {}, and this one does not start \
             Ray. End it with eval \"${VARIABLE}\"",
            if is_overwritten { "its annotation overwrites" } else { "mentions those words" }
        ),
        (None, _) if is_kept => return Start::Unknown,
        (None, _) => match obstacle_to_appending(&script, &commands) {
            Some(obstacle) => format!(
                "the operator appends `&& ray start` to this command, but it {obstacle}, so Ray \
                 never starts. Remove that ending"
            ),
            None => return Start::Shell,
        },
    };
    review.report(at, problem, None);
    // Once a person has mended the command, a shell will most likely read the parameters.
    Start::Shell
}

/// Why bash would not reach a command that follows `script` and `&&`.
fn obstacle_to_appending(script: &str, commands: &[Command]) -> Option<&'static str> {
    let last = commands.last()?;
    let ending = script[last.end..].trim_matches([' ', '\t']);
    match last.words[..] {
        _ if ending.ends_with('\n') => Some("ends with a line break, as a `|` block does"),
        _ if ending.contains('#') => Some("ends with a comment"),
        _ if ending.ends_with([';', '&', '|']) => Some("ends with an operator"),
        ["sleep", "infinity"] | ["tail", "-f", _] => Some("ends by waiting for ever"),
        _ => None,
    }
}

fn is_shell(program: &str) -> bool {
    matches!(program.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh" | "ash"))
}

/// Whether this is a shell's `-c`, perhaps among other letters.
fn is_script_flag(word: &str) -> bool {
    word.starts_with('-') && !word.starts_with("--") && word.contains('c')
}

/// One simple command of a script.
pub(super) struct Command<'a> {
    /// Its words with their quotes, from the program on.
    words: Vec<&'a str>,
    /// Where it ends in the script.
    end: usize,
}

impl<'a> Command<'a> {
    pub(super) fn all_in(script: &'a str) -> Vec<Self> {
        let is_assignment = |word: &str| {
            let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || c == '_');
            word.split_once('=').is_some_and(|(name, _)| is_name(name) && !word.contains(VARIABLE))
        };
        let command = |spans: Vec<Range<usize>>| {
            let end = spans.last().map_or(0, |span| span.end);
            let words = spans.into_iter().map(|span| &script[span]);
            let words = words.skip_while(|word| KEYWORDS.contains(word) || is_assignment(word));
            Self { words: words.collect(), end }
        };
        shell::commands(script).into_iter().map(command).collect()
    }

    fn is_inert(&self) -> bool {
        match self.words[..] {
            ["source" | ".", file] => file.ends_with("set_env.sh"),
            [program, ..] => INERT.contains(&program) && !self.words.concat().contains(VARIABLE),
            [] => true,
        }
    }

    /// Whether this is a shell whose script, having lost its quotes, is cut off after a keyword.
    fn cuts_a_compound(&self) -> bool {
        let first_of_script = self.words.iter().skip(1).find(|word| !word.starts_with('-'));
        self.words.first().is_some_and(|program| is_shell(program))
            && first_of_script.is_some_and(|word| ["if", "for", "while", "until"].contains(word))
    }

    fn is_wrapped(&self) -> bool {
        let program = self.words.first().and_then(|program| program.rsplit('/').next());
        program.is_some_and(|program| WRAPPERS.contains(&program))
    }

    /// The flags, if this runs `ray` with these subcommands.
    pub(super) fn ray_flags(&self, subcommands: &[&str]) -> Option<Flags> {
        let mut words = self.words.iter().map(|word| word.trim_matches(['\'', '"']));
        let ray = words.position(|word| word.rsplit('/').next() == Some("ray"))?;
        let is_run = ray == 0 || self.is_wrapped();
        (is_run && words.take(subcommands.len()).eq(subcommands.iter().copied()))
            .then(|| Flags::read(&self.words[ray + 1 + subcommands.len()..]))
    }

    /// How this starts Ray, if it does. `node` is the item of the manifest that holds it.
    fn start(&self, review: &Review, node: &Node) -> Option<Start> {
        let at = node.span.start;
        if let Some(flags) = self.ray_flags(&["start"]) {
            return Some(Start::Own { at, flags });
        }
        let position = self.words.iter().position(|word| word.contains(VARIABLE))?;
        let (before, word, after) =
            (&self.words[..position], self.words[position], &self.words[position + 1..]);
        let is_bare = |word| [format!("${VARIABLE}"), format!("${{{VARIABLE}}}")].contains(&word);
        let is_run = before.is_empty() || self.is_wrapped();
        let is_evaluated = match before {
            ["eval", ..] => true,
            [.., program, flag] | [.., program, flag, "--"] if is_shell(program) => {
                is_script_flag(flag)
            }
            _ => false,
        };
        if after
            .iter()
            .any(|word| word.starts_with("--resources") || word.starts_with("--num-gpus"))
        {
            Some(Start::Unknown)
        } else if is_evaluated && word.contains("$(") {
            // Kubernetes pastes the line between the script's quotes, which may pair with its own.
            Some(Start::Unknown)
        } else if is_evaluated || is_run && word == format!("$({VARIABLE})") {
            Some(Start::Shell)
        } else if is_run && is_bare(word.to_owned()) {
            // `eval` is the shell's own, so a wrapper cannot run it.
            let reader = match before {
                [] if !after.concat().contains(['\'', '"', '\\', '$']) => Some("eval"),
                [_, ..] if after.iter().all(|word| word.contains('>')) => Some("bash -c"),
                _ => None,
            };
            let written = &review.text[node.span.clone()];
            let quote = if written.starts_with('"') { "\\\"" } else { "\"" };
            let place = written.find(word).filter(|_| written.matches(VARIABLE).count() == 1);
            let to_shell = place.zip(reader).map(|(place, reader)| Edit {
                range: at + place..at + place + word.len(),
                text: format!("{reader} {quote}{word}{quote}"),
            });
            Some(Start::Bare { at: at + written.rfind(word).unwrap_or(0), to_shell })
        } else {
            // Printing the line starts nothing, but a file or a pipe may carry it to a shell.
            (!["echo", "printf"].contains(&self.words[0])).then_some(Start::Unknown)
        }
    }
}
