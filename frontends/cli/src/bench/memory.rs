//! How much private memory an actor takes. The store's memory is shared, and so does not count.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use deadline::Background;

const INTERVAL: Duration = Duration::from_millis(1);

/// Samples the process, since the kernel's own high-water mark includes shared memory.
pub(super) struct Gauge {
    baseline: usize,
    watcher: Option<Background<Result<usize>>>,
}

impl Gauge {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { baseline: private_bytes()?, watcher: None })
    }

    pub(super) fn watch(&mut self) -> Result<()> {
        self.watcher = Some(Background::start("memory", |stop| {
            let mut peak = private_bytes()?;
            while !stop.comes_within(INTERVAL) {
                peak = peak.max(private_bytes()?);
            }
            Ok(peak)
        })?);
        Ok(())
    }

    /// Ends the watch, and gives its peak above what the process had when the gauge was made.
    pub(super) fn growth(&mut self) -> Result<usize> {
        let watcher = self.watcher.take().context("memory was not being watched")?;
        let peak = watcher.finish().context("the memory watcher panicked")??;
        Ok(peak.saturating_sub(self.baseline))
    }
}

fn private_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    Ok(line.context("/proc/self/status has no RssAnon")?.trim().parse::<usize>()? << 10)
}
