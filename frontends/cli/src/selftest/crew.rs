//! The children that make the checks, and the NPUs that each may see.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use ray_ascend::tensor::VisibleDevices;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

use super::checks::Npu;
use super::link::Link;
use super::rank::{Question, Seat};
use super::report::Finding;
use crate::children::{Children, Part, Program};

const VISIBLE: &str = sdk_loader::devices::NPU.visible_variable;

/// Who makes a group's checks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cast {
    One,
    /// Each sees only its own NPU, as under Ray. They share it if there is only one.
    Two,
    /// One on each NPU, and each sees them all, as under torchrun.
    All,
    Python,
    OnePerHost,
}

/// What all crews share.
pub(super) struct Stage<'a> {
    program: &'a Program,
    given: Option<VisibleDevices>,
    /// The physical ids, once they have been found.
    pub(super) devices: Vec<u32>,
    /// Or why there is none.
    pub(super) store: Result<SocketAddr, String>,
    folder: TempDir,
}

pub(super) struct Crew {
    children: Children,
    seats: Vec<Seat>,
}

impl<'a> Stage<'a> {
    pub(super) fn new(program: &'a Program, given: Option<VisibleDevices>) -> Result<Self> {
        let (devices, store) = (Vec::new(), Err(String::new()));
        Ok(Self { program, given, devices, store, folder: tempfile::tempdir()? })
    }

    /// Opening an NPU takes seconds, so each has a child.
    pub(super) fn survey(&self, time: Duration) -> Result<Vec<Npu>> {
        let ids: Vec<Vec<u32>> = self.ask(&[Question::List], time / 2)?;
        self.ask(&Vec::from_iter(ids.concat().into_iter().map(Question::Survey)), time / 2)
    }

    /// Gives the whole of `doctor`'s report too.
    pub(super) fn examine(&self, time: Duration) -> Result<(Finding, Value)> {
        self.ask(&[Question::Examine(time / 2)], time)?.pop().context("there is no answer")
    }

    /// Asks a new child each question.
    fn ask<A: DeserializeOwned>(&self, questions: &[Question], time: Duration) -> Result<Vec<A>> {
        let commands = questions.iter().map(|_| self.confine(self.program.child(Part::Selftest)));
        let mut children = Children::start(commands)?;
        let answers = children.ask(children.all(), time, |place| &questions[place])?;
        // How a process ends is left to the checks.
        let _ = children.finish();
        Ok(answers)
    }

    /// Keeps a child from other NPUs, and from the clusters that the environment names.
    fn confine(&self, mut command: Command) -> Command {
        command.envs(self.given.as_ref().map(|given| (VISIBLE, given.to_string())));
        for name in ["RAY_ADDRESS", "YR_DS_WORKER_HOST", "YR_DS_WORKER_PORT", "YR_DS_ETCD_ADDRESS"]
        {
            command.env_remove(name);
        }
        command
    }

    pub(super) fn crew(&self, cast: Cast, link: Option<&Link>) -> Result<Crew> {
        let (count, size) = match cast {
            Cast::One | Cast::Python => (1, 1),
            Cast::Two => (2, 2),
            Cast::All => (self.devices.len(), self.devices.len()),
            Cast::OnePerHost => (1, 2),
        };
        let (first, meeting) = match link {
            Some(link) => (link.side, link.childrens_meeting()),
            None => (0, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?),
        };
        let seat = |place: usize| Seat {
            rank: first + place,
            size,
            npu: self.devices[place % self.devices.len()],
            meeting,
            store: self.store.clone(),
            folder: self.folder.path().to_owned(),
        };
        let seats = Vec::from_iter((0..count).map(seat));
        let command = |seat: &Seat| {
            let mut command = self.confine(match cast {
                Cast::Python => self.python(),
                _ => self.program.child(Part::Selftest),
            });
            command.envs((cast != Cast::All).then(|| (VISIBLE, seat.npu.to_string())));
            command
        };
        Ok(Crew { children: Children::start(seats.iter().map(command))?, seats })
    }

    fn python(&self) -> Command {
        let Program { executable, is_python } = self.program;
        let mut python = Command::new(if *is_python { &**executable } else { "python3".as_ref() });
        python.args(["-c", include_str!("checks/with_torch.py")]);
        python
    }
}

impl Crew {
    pub(super) fn check(&mut self, name: &str, time: Duration) -> Result<Finding> {
        let question = |place: usize| Question::Check(name.to_owned(), self.seats[place].clone());
        let findings: Vec<Finding> = self.children.ask(self.children.all(), time, question)?;
        findings.into_iter().reduce(Finding::and).context("the crew is empty")
    }

    pub(super) fn finish(self) -> Result<()> {
        self.children.finish()
    }
}
