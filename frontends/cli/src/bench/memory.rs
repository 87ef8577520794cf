//! How much private memory an actor takes. The store's memory is shared, and so does not count.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

const INTERVAL: Duration = Duration::from_millis(1);

/// Samples the process, since the kernel's own high-water mark includes shared memory.
pub(super) struct Gauge {
    baseline: usize,
    watcher: Option<(Sender<()>, JoinHandle<Result<usize>>)>,
}

impl Gauge {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { baseline: private_bytes()?, watcher: None })
    }

    pub(super) fn watch(&mut self) {
        let (stop, stopped) = mpsc::channel();
        let watcher = thread::spawn(move || {
            let mut peak = private_bytes()?;
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(private_bytes()?);
            }
            Ok(peak)
        });
        self.watcher = Some((stop, watcher));
    }

    /// Ends the watch, and gives its peak above what the process had when the gauge was made.
    pub(super) fn growth(&mut self) -> Result<usize> {
        let (stop, watcher) = self.watcher.take().context("memory was not being watched")?;
        drop(stop);
        let peak = watcher.join().map_err(|_| anyhow!("the memory watcher panicked"))??;
        Ok(peak.saturating_sub(self.baseline))
    }
}

fn private_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    Ok(line.context("/proc/self/status has no RssAnon")?.trim().parse::<usize>()? << 10)
}
