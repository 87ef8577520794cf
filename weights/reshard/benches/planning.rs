//! Times the plan of a large mixture-of-experts model, and of one with a ninth of the layers and a
//! quarter of the ranks. It prints a line of JSON for each.

use std::time::Instant;

use reshard::{Layout, Mixture, Planner, Result};

fn time(layers: usize, trainers: usize, workers: usize) -> Result<()> {
    let model = Mixture { layers };
    let sources = (0..trainers).map(|rank| model.trainer(rank, trainers));
    let targets = (0..workers).map(|rank| model.worker(rank, workers));
    let (sources, targets): (Vec<_>, Vec<_>) =
        (sources.collect::<Result<_>>()?, targets.collect::<Result<_>>()?);

    let (mut seconds, mut copies) = (f64::MAX, 0);
    for _ in 0..3 {
        let start = Instant::now();
        let planner = Planner::new(sources.iter().map(Layout::tensors))?;
        let plans =
            (0..).zip(&targets).map(|(rank, one)| Ok(planner.plan(one.tensors(), rank)?.len()));
        copies = plans.sum::<Result<usize>>()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    let row = serde_json::json!({
        "tensors": model.tensors(), "trainers": trainers, "workers": workers,
        "copies": copies, "seconds": seconds,
    });
    println!("{row}");
    Ok(())
}

fn main() -> Result<()> {
    time(7, 64, 32)?;
    time(61, 256, 128)
}
