//! Copies what a local cluster's workers print to the driver's standard error.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);
/// Python workers announce these to Ray's own log reader.
const MARKERS: [&str; 3] = [":job_id:", ":actor_name:", ":task_name:"];

#[derive(Debug)]
pub(super) struct Forwarder(Option<(Sender<()>, JoinHandle<()>)>);

impl Forwarder {
    pub(super) fn start(logs: PathBuf) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("ray-output".to_owned()).spawn(move || {
            let mut offsets = BTreeMap::new();
            let mut is_last = false;
            while !is_last {
                is_last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                for entry in fs::read_dir(&logs).into_iter().flatten().flatten() {
                    if let Some(pid) = worker_pid(&entry.file_name().to_string_lossy()) {
                        let offset = offsets.entry(entry.path()).or_insert(0);
                        let _ = forward(&entry.path(), pid, offset);
                    }
                }
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// From `worker-<id>-<job>-<pid>.out` or `.err`.
fn worker_pid(file: &str) -> Option<u32> {
    let (stem, extension) = file.strip_prefix("worker-")?.rsplit_once('.')?;
    stem.rsplit('-').next().filter(|_| matches!(extension, "out" | "err"))?.parse().ok()
}

/// Forwards the whole lines after `offset`, and advances it.
fn forward(path: &Path, pid: u32, offset: &mut u64) -> io::Result<()> {
    if path.metadata()?.len() == *offset {
        return Ok(());
    }
    let mut file = BufReader::new(File::open(path)?);
    file.seek(SeekFrom::Start(*offset))?;
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        *offset += line.len() as u64;
        if !MARKERS.iter().any(|marker| line.starts_with(marker.as_bytes())) {
            io::stderr().write_all(&[format!("(pid={pid}) ").as_bytes(), &line].concat())?;
        }
        line.clear();
    }
    Ok(())
}
