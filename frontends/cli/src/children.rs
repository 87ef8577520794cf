//! Copies of this command, which answer its questions.
//!
//! A question is a line of JSON on a child's input, and its answer a marked line of the output. A
//! child ends with its input, so none outlives the command.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{bench, selftest};

/// Tells an answer from what the vendors' libraries print.
const MARK: &str = "@ray-ascend ";
const TIME_TO_END: Duration = Duration::from_secs(30);
/// Of a child that has died, for the error.
const LAST_LINES: usize = 6;

/// The words that start this command again.
#[derive(Clone)]
pub(crate) struct Program {
    pub(crate) executable: OsString,
    pub(crate) is_python: bool,
}

/// What a child is there for.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Part {
    Sync,
    Selftest,
}

/// They are killed when this is dropped.
pub(crate) struct Children {
    children: Vec<Child>,
    /// Each child's answers, and at last what else it has printed.
    news: Receiver<(usize, Result<String, String>)>,
}

impl Program {
    pub(crate) fn child(&self, part: Part) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(self.is_python.then_some(["-m", "ray_ascend"]).into_iter().flatten());
        command.args(["child", ["sync", "selftest"][part as usize]]);
        command
    }
}

impl Part {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Sync => bench::sync::holder::serve(),
            Self::Selftest => selftest::rank::serve(),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Children {
    pub(crate) fn start(commands: impl IntoIterator<Item = Command>) -> Result<Self> {
        let (tell, news) = mpsc::channel();
        let mut started = Self { children: Vec::new(), news };
        for (place, mut command) in commands.into_iter().enumerate() {
            let ((output, writer), tell) = (io::pipe()?, tell.clone());
            command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
            let child = command.spawn();
            started.children.push(child.with_context(|| format!("cannot run {command:?}"))?);
            thread::spawn(move || {
                let mut others = VecDeque::new();
                for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                    let line = String::from_utf8_lossy(&line);
                    match line.strip_prefix(MARK) {
                        Some(answer) => _ = tell.send((place, Ok(answer.to_owned()))),
                        None => others.extend((!line.is_empty()).then(|| line.into_owned())),
                    }
                    others.drain(..others.len().saturating_sub(LAST_LINES));
                }
                let _ = tell.send((place, Err(Vec::from(others).join("\n"))));
            });
        }
        Ok(started)
    }

    pub(crate) fn all(&self) -> Range<usize> {
        0..self.children.len()
    }

    /// Asks some at once, each what `question` makes of its place. It fails as soon as one does, and
    /// the others are then of no more use.
    pub(crate) fn ask<Q: Serialize, A: DeserializeOwned>(
        &mut self,
        places: Range<usize>,
        timeout: Duration,
        question: impl Fn(usize) -> Q,
    ) -> Result<Vec<A>> {
        for place in places.clone() {
            let line = serde_json::to_string(&question(place))? + "\n";
            // One that has died says why below.
            let _ = self.children[place].stdin.as_ref().map(|mut it| it.write_all(line.as_bytes()));
        }
        let (give_up, mut answers) = (deadline::after(timeout), Vec::new());
        while answers.len() < places.len() {
            let left = give_up.saturating_duration_since(Instant::now());
            let Ok((place, news)) = self.news.recv_timeout(left) else {
                let is_silent = |place: &usize| answers.iter().all(|(other, _)| other != place);
                let silent = Vec::from_iter(places.filter(is_silent));
                bail!("the processes {silent:?} gave no answer in {} s", timeout.as_secs());
            };
            let answer: Result<A, String> = match news {
                Ok(answer) => serde_json::from_str(&answer)?,
                Err(words) => bail!("process {place} has ended, {}\n{words}", self.end_of(place)),
            };
            answers.push((place, answer.map_err(|error| anyhow!("in process {place}, {error}"))?));
        }
        answers.sort_by_key(|(place, _)| *place);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    /// Lets them end by themselves, and fails unless all do so well.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.children.iter_mut().for_each(|child| child.stdin = None);
        self.all().try_for_each(|place| {
            let end = self.end_of(place);
            let status = self.children[place].try_wait()?;
            ensure!(status.is_some_and(|status| status.success()), "process {place} ends {end}");
            Ok(())
        })
    }

    /// A process that is stuck in a driver may outlast even a kill, so this wait has a limit.
    fn end_of(&mut self, place: usize) -> String {
        let give_up = deadline::after(TIME_TO_END);
        while Instant::now() < give_up {
            if let Ok(Some(status)) = self.children[place].try_wait() {
                return format!("with {status}");
            }
            thread::sleep(Duration::from_millis(5));
        }
        format!("not within {TIME_TO_END:?}")
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        self.children.iter_mut().for_each(|child| _ = child.kill());
        self.all().for_each(|place| drop(self.end_of(place)));
    }
}

/// A child's side: it answers until its input ends.
pub(crate) fn serve<Q: DeserializeOwned, A: Serialize>(
    mut answer: impl FnMut(Q) -> Result<A>,
) -> Result<()> {
    let (pass_on, questions) = mpsc::channel();
    thread::spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| pass_on.send(line));
        drop(pass_on);
        // The command may be gone, while this process is stuck and holds a device.
        thread::sleep(TIME_TO_END);
        signal_hook::low_level::exit(1);
    });
    questions.into_iter().try_for_each(|line| {
        let answer = answer(serde_json::from_str(&line)?).map_err(|error| format!("{error:#}"));
        let line = format!("\n{MARK}{}\n", serde_json::to_string(&answer)?);
        Ok(io::stdout().write_all(line.as_bytes())?)
    })
}
