//! What a run prints.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::episode::{Episode, Fault};
use crate::judge::{Judge, Tally};

/// Prints its summary when it is dropped, so also after a failure.
pub(crate) struct Report<'a> {
    run: String,
    start: Instant,
    judge: &'a Judge,
    /// For each episode, the time of its recovery and its number.
    recoveries: BTreeMap<Fault, Vec<(Duration, u64)>>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(run: String, judge: &'a Judge) -> Self {
        Self { run, start: Instant::now(), judge, recoveries: BTreeMap::new() }
    }

    pub(crate) fn begin(&self, number: u64, episode: &Episode) {
        println!("{}, episode {number} at {:.0?}: {episode:?}", self.run, self.start.elapsed());
    }

    pub(crate) fn end(&mut self, number: u64, episode: &Episode, recovery: Duration) {
        self.recoveries.entry(episode.fault).or_default().push((recovery, number));
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        let (run, Tally { calls, failures, slowest }) = (&self.run, self.judge.tally());
        for (fault, all) in &self.recoveries {
            let (count, (took, number)) = (all.len(), all.iter().max().unwrap());
            println!("{run}: {count} of {fault:?}, slowest recovery {took:.1?} (episode {number})");
        }
        if let Some((took, number)) = self.recoveries.values().flatten().max() {
            println!("{run}: the slowest recovery of all took {took:.1?} (episode {number})");
        }
        println!("{run}: {calls} calls, of which {failures} failed");
        println!("{run}: the slowest call that needed no victim took {slowest:.1?}");
        for complaint in self.judge.complaints() {
            println!("{run}: BROKEN: {complaint}");
        }
    }
}
