//! `ray-ascend bench cpu`: this processor's vector loops, beside portable Rust.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use ray_ascend_weights::internals::{Loop, ROUTINES};
use serde::Serialize;

use crate::timing::median;

const RUNS: usize = 11;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The MiB that each loop reads. Keep it well above the processor's cache
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..=4096))]
    size_mb: u16,
    /// Print a line of JSON for each routine
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    routine: &'static str,
    vector_s: f64,
    portable_s: f64,
    correct: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let source = weights(usize::from(arguments.size_mb) << 20);
    let mut all_correct = true;
    for (routine, portable, vector) in ROUTINES {
        let row = measure(routine, [vector, portable], &source);
        all_correct &= row.correct;
        if arguments.json {
            println!("{}", serde_json::to_string(&row)?);
            continue;
        }
        let [vector, portable] = [row.vector_s, row.portable_s].map(|seconds| seconds * 1e3);
        let verdict = if row.correct { "correct" } else { "WRONG BYTES" };
        let ratio = vector / portable;
        println!(
            "{routine:<17} {vector:8.2} ms ({ratio:.2} x portable), portable {portable:8.2} ms, {verdict}"
        );
    }
    Ok(if all_correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Float32 values, whose second half repeats the first but for one in a hundred.
fn weights(bytes: usize) -> Vec<u8> {
    let half = bytes / 8;
    let value =
        |at: usize| (at % half) as f32 * 1e-6 + f32::from(at >= half && at.is_multiple_of(100));
    (0..2 * half).flat_map(|at| value(at).to_ne_bytes()).collect()
}

/// The two loops take turns, on one thread.
fn measure(routine: &'static str, loops: [Loop; 2], source: &[u8]) -> Row {
    let mut sides = loops.map(|run| (run, vec![1; source.len()], Vec::new()));
    for _ in 0..RUNS {
        for (run, target, times) in &mut sides {
            let start = Instant::now();
            run(black_box(source), black_box(target));
            times.push(start.elapsed().as_secs_f64());
        }
    }
    let correct = sides[0].1 == sides[1].1;
    let [vector_s, portable_s] = sides.map(|(_, _, times)| median(&times));
    Row { routine, vector_s, portable_s, correct }
}
