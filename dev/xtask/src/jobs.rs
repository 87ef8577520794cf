//! Runs tests side by side. Most of them wait for servers, so one at a time leaves the cores idle.
//!
//! Each job takes a *slot*, which is a locked file. So all the chores that run at once on this
//! machine share the slots, and never load it so much that a test misses a deadline.

use std::fs::File;
use std::io::{self, Seek};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};
use ascend_tensor::cpu::in_parallel;

use crate::shell;

const SLOTS: usize = 2;

/// A command that runs [isolated](shell::isolated), and whose output is shown once it has ended.
pub(crate) struct Job {
    name: String,
    command: Command,
}

impl Job {
    pub(crate) fn new(name: impl Into<String>, command: Command) -> Self {
        Self { name: name.into(), command }
    }

    /// For a job that keeps the machine busy by itself.
    pub(crate) fn run_alone(self) -> Result<()> {
        let slots = (0..SLOTS).map(slot).collect::<io::Result<Vec<_>>>()?;
        slots.iter().try_for_each(File::lock)?;
        self.run_now()
    }

    pub(crate) fn run(self) -> Result<()> {
        loop {
            for number in 0..SLOTS {
                let slot = slot(number)?;
                if slot.try_lock().is_ok() {
                    return self.run_now();
                }
            }
            thread::sleep(Duration::from_millis(200));
        }
    }

    fn run_now(self) -> Result<()> {
        let (name, mut log, start) = (self.name, tempfile::tempfile()?, Instant::now());
        let mut command = shell::isolated(self.command);
        let status = command.stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
        let verdict = if status.success() { "passed" } else { "FAILED" };
        log.rewind()?;
        let mut output = io::stdout().lock();
        io::copy(&mut log, &mut output)?;
        println!("-- {name} {verdict} in {} s", start.elapsed().as_secs());
        ensure!(status.success(), "{name} failed");
        Ok(())
    }
}

/// Runs them all, in about their order, even after one has failed.
pub(crate) fn run_all(jobs: impl IntoIterator<Item = Job>) -> Result<()> {
    let errors = in_parallel(SLOTS, jobs, Job::run).into_iter().filter_map(Result::err);
    let failures = Vec::from_iter(errors.map(|error| error.to_string()));
    ensure!(failures.is_empty(), "{}", failures.join(", "));
    Ok(())
}

fn slot(number: usize) -> io::Result<File> {
    File::create(env::temp_dir().join(format!("ray-ascend-slot-{number}.lock")))
}
