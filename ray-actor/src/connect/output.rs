//! Copies what a job's worker processes print to the driver's standard error.
//!
//! A private cluster's log files are read directly. On another, `ship.py` collects the lines.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use deadline::Background;

use crate::failure;

const INTERVAL: Duration = Duration::from_millis(100);
/// Worker processes announce these to Ray's own log reader.
const MARKERS: [&str; 3] = [":job_id:", ":actor_name:", ":task_name:"];

/// Forwards the files in `logs`, and once more when the result is dropped.
pub(super) fn start_forwarding(logs: PathBuf) -> io::Result<Background> {
    let forwarder = Background::start("ray-output", move |stop| {
        let mut offsets = BTreeMap::new();
        let mut is_last = false;
        while !is_last {
            is_last = stop.comes_within(INTERVAL);
            for entry in fs::read_dir(&logs).into_iter().flatten().flatten() {
                if let Some(prefix) = prefix(&entry.file_name().to_string_lossy()) {
                    let offset = offsets.entry(entry.path()).or_insert(0);
                    let _ = forward(&entry.path(), &prefix, offset);
                }
            }
        }
    });
    forwarder.map_err(io::Error::other)
}

/// What goes before each line of this file, if it has any output.
fn prefix(file: &str) -> Option<String> {
    let is_collected = file == "output";
    is_collected.then(String::new).or_else(|| Some(format!("(pid={}) ", worker_pid(file)?)))
}

/// From `worker-<id>-<job>-<pid>.out` or `.err`.
fn worker_pid(file: &str) -> Option<u32> {
    let (stem, extension) = file.strip_prefix("worker-")?.rsplit_once('.')?;
    stem.rsplit('-').next().filter(|_| matches!(extension, "out" | "err"))?.parse().ok()
}

/// Forwards the whole lines after `offset`, and advances it.
fn forward(path: &Path, prefix: &str, offset: &mut u64) -> io::Result<()> {
    if path.metadata()?.len() == *offset {
        return Ok(());
    }
    let mut file = BufReader::new(File::open(path)?);
    file.seek(SeekFrom::Start(*offset))?;
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        *offset += line.len() as u64;
        let is_marker = MARKERS.iter().any(|marker| line.starts_with(marker.as_bytes()));
        // Ray logs each failed call, but its caller gets the error and may well handle it.
        if !is_marker && !String::from_utf8_lossy(&line).contains(failure::DETAILS) {
            io::stderr().write_all(&[prefix.as_bytes(), &line].concat())?;
        }
        line.clear();
    }
    Ok(())
}
