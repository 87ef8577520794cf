//! The clock of the benchmarks and the self-test.

use std::time::Instant;

/// How long `work` takes.
pub fn seconds<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// The middle one of some times, of which there must be at least one.
pub fn median(seconds: &[f64]) -> f64 {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
