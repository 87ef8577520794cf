use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::Progress;

const LINES_KEPT: usize = 20;

/// Runs a tool to its end and returns its last lines. The error is a clause that says what failed.
pub(crate) fn run(mut command: Command, progress: Progress) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    let cannot_run = |error: io::Error| format!("`{program}` cannot be run: {error}");

    let (output, writer) = io::pipe().map_err(cannot_run)?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().map_err(cannot_run)?).stderr(writer);
    let end_with_caller = || {
        // SAFETY: `prctl` with these arguments touches no memory.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: the closure makes one async-signal-safe call.
    let mut child = unsafe { command.pre_exec(end_with_caller) }.spawn().map_err(cannot_run)?;
    // The command holds the pipe's other end, which must close for the loop to finish.
    drop(command);

    let mut last_lines = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        progress(&line);
        if last_lines.len() == LINES_KEPT {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }
    let text = last_lines.make_contiguous().join("\n");
    match child.wait().map_err(cannot_run)? {
        status if status.success() => Ok(text),
        status => Err(format!("`{program}` ended with {status}:\n{text}")),
    }
}
