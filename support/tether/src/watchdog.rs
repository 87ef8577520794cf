use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// The running `watchdog.sh`. Dropping it waits until it has cleaned up.
#[derive(Debug)]
pub(crate) struct Watchdog {
    announcements: PipeWriter,
    finished: PipeReader,
}

impl Watchdog {
    pub(crate) fn start(folder: &Path) -> io::Result<Self> {
        let (input, announcements) = io::pipe()?;
        let (finished, output) = io::pipe()?;
        let mut shell = shell_in_own_session(include_str!("watchdog.sh"), folder.as_os_str());
        // The caller's PATH may lack `sleep` and `rm`.
        let path = std::env::var("PATH").unwrap_or_default();
        shell.env_clear().env("PATH", format!("/usr/bin:/bin:{path}")).current_dir("/");
        shell.stdin(input).stdout(output).stderr(Stdio::null()).status()?;
        Ok(Self { announcements, finished })
    }

    /// The pipe on which a server announces its session.
    pub(crate) fn announcements(&self) -> io::Result<PipeWriter> {
        self.announcements.try_clone()
    }

    /// Has it end what is left of the last session announced, and forget that id.
    pub(crate) fn end_session(&mut self) -> io::Result<()> {
        self.announcements.write_all(b"\n")
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Said outright, since a forked child may keep the pipe open.
        let _ = self.announcements.write_all(b"end\n");
        let _ = io::copy(&mut self.finished, &mut io::sink());
    }
}

/// A shell out of reach of the terminal's Ctrl-C, with `argument` as its `$1`.
pub(crate) fn shell_in_own_session(script: &str, argument: &OsStr) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, "ray-ascend-tether"]).arg(argument);
    // SAFETY: `setsid` has no preconditions.
    let new_session = || match unsafe { libc::setsid() } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    };
    // SAFETY: the closure makes one async-signal-safe call.
    unsafe { shell.pre_exec(new_session) };
    shell
}
