use std::env::consts::ARCH;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{env, fs, thread};

use crate::{PATIENCE, wait_until};

const ROLE: &str = "TESTKIT_ROLE";
/// Tells a child's own lines from the test harness's.
const MARK: &str = "@testkit ";

/// A command that runs the test of this full name again, with `role` as its [`role`].
pub fn test_as(test: &str, role: &str) -> Command {
    // A program of another architecture needs the emulator that Cargo started this one with.
    let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", ARCH.to_uppercase());
    let runner = env::var(runner).unwrap_or_default();
    let mut words: Vec<OsString> = runner.split_whitespace().map(Into::into).collect();
    words.push(env::current_exe().unwrap().into());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command.args([test, "--exact", "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

/// `wrapper`, with `command`'s program and arguments at its end, and with `command`'s variables.
pub fn wrap(mut wrapper: Command, command: &Command) -> Command {
    wrapper.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapper.env(name, value),
            None => wrapper.env_remove(name),
        };
    }
    wrapper
}

/// What this process was started as by [`test_as`], if it was.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Sends a line to the parent's [`Process::hear`].
pub fn say(line: impl std::fmt::Display) {
    println!("\n{MARK}{line}");
}

/// The next line from the parent's [`Process::say`], or `None` once the parent is done.
pub fn hear() -> Option<String> {
    io::stdin().lines().next()?.ok()
}

/// Sends a signal to a process that the test started. It takes effect only later, so the test must
/// wait for that, as [`freeze`] and [`kill`] do.
pub fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: `kill` touches no memory.
    assert_eq!(unsafe { libc::kill(pid.cast_signed(), signal) }, 0, "process {pid} is gone");
}

/// Stops a process that the test started, and returns once every one of its threads has stopped.
#[track_caller]
pub fn freeze(pid: u32) {
    signal(pid, libc::SIGSTOP);
    wait_until("every thread has stopped", || threads(pid).iter().all(|one| one.state == 'T'));
}

/// Lets a [frozen](freeze) process go on. The kernel wakes its threads before this returns.
pub fn thaw(pid: u32) {
    signal(pid, libc::SIGCONT);
}

/// Kills a process that the test started, and returns once its files and sockets are closed.
#[track_caller]
pub fn kill(pid: u32) {
    signal(pid, libc::SIGKILL);
    wait_until("every thread has ended", || threads(pid).iter().all(|one| one.state == 'Z'));
}

/// One thread of a process, as the kernel describes it.
#[derive(Debug)]
pub struct Thread {
    /// The first 15 bytes of its name.
    pub name: String,
    /// From -20, which runs first, to 19.
    pub nice: i32,
    state: char,
}

/// The threads of a process. One that is gone has none.
pub fn threads(pid: u32) -> Vec<Thread> {
    let describe = |task: fs::DirEntry| {
        let stat = fs::read_to_string(task.path().join("stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let nice = fields.split(' ').nth(16)?.parse().ok()?;
        Some(Thread { name: name.to_owned(), nice, state: fields.chars().next()? })
    };
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    tasks.filter_map(describe).collect()
}

/// A child that talks in lines, and is killed when dropped.
#[derive(Debug)]
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    /// Starts `command`, and takes over its standard input and output.
    pub fn spawn(mut command: Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a line to the child's [`hear`].
    pub fn say(&mut self, line: impl std::fmt::Display) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// The next line of the child's standard output.
    #[track_caller]
    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the child ended, or printed nothing")
    }

    /// The next line from the child's [`say`].
    #[track_caller]
    pub fn hear(&mut self) -> String {
        loop {
            if let Some(said) = self.line().strip_prefix(MARK) {
                return said.to_owned();
            }
        }
    }

    /// Closes the child's input, and waits for it to end.
    #[track_caller]
    pub fn finish(mut self) -> ExitStatus {
        self.child.stdin.take();
        wait_until("the child ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Hides the settings of whoever runs the tests.
pub fn without_settings(mut command: Command) -> Command {
    let prefixes = [
        "ASCEND_",
        "HCCL_",
        "HIP_",
        "ROCR_",
        "YR_DS_",
        "RAY_ADDRESS",
        "RAY_AUTH",
        "RAY_ASCEND_SIM",
    ];
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}
