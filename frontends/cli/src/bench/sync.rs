//! `ray-ascend bench sync`: a model from FSDP2 trainers to vLLM's layout, beside a memcpy.

pub(crate) mod holder;
mod model;

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fmt, hint};

use anyhow::Result;
use ray_ascend::yr::Worker;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::holder::Order;
use self::model::{Model, Rank};
use crate::children::{Children, Part, Program};
use crate::timing::median;
use crate::{setup, simulation};

/// For one order, which may be to read a very large model.
const PATIENCE: Duration = Duration::from_secs(3600);
/// The first carries the file's values. Memory is watched during these, which takes time.
const WARM_UPS: u32 = 2;
const TIMED: u32 = 5;

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub(crate) struct Arguments {
    /// A Llama or Qwen2 model's Hugging Face folder, or a safetensors file or index in one
    model: PathBuf,
    /// How many trainers share the model's rows
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    trainers: u8,
    /// How many tensor-parallel workers receive it, in bfloat16
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    tp: u8,
    /// Where both sides' tensors are
    #[arg(long, default_value = "cpu")]
    device: Place,
    /// By the best route, or by HCCL first
    #[arg(long, default_value = "yr")]
    via: Via,
    /// Change this share of the elements before each sync, such as 0.01, and send deltas
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    changed: Option<f64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
enum Place {
    Cpu,
    Npu,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
enum Via {
    Yr,
    Hccl,
}

#[derive(Default, Serialize)]
struct Report {
    median_s: f64,
    first_s: f64,
    memcpy_s: f64,
    /// What all the workers hold, and what they read for one timed sync.
    held_bytes: usize,
    sent_bytes: u64,
    /// The most private memory that any one process needed beyond its tensors.
    extra_bytes: usize,
    /// How often the workers were planned for during the timed syncs.
    plans: u64,
    /// Of each worker's tensors after the first sync, joined in name order.
    sha256: Vec<String>,
    correct: bool,
    simulated: bool,
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("give a number from 0 to 1, such as 0.01 for one element in a hundred")
}

pub(crate) fn run(arguments: &Arguments, program: &Program) -> Result<ExitCode> {
    if arguments.changed.is_some() && arguments.via == Via::Hccl {
        let problem = "--changed sends deltas, which go through the store. Leave out --via hccl\n";
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, problem).exit();
    }
    // A model that doesn't suit should not have to wait for the store.
    Model::open(&arguments.model)?.layout(Rank::Worker { rank: 0, size: arguments.tp.into() })?;
    setup::install_datasystem()?;
    if arguments.needs_npus() {
        simulation::unless_there_is_an_npu(simulation::MOST_DEVICES);
    }
    let mut report = measure(program, arguments)?;
    report.memcpy_s = time_memcpy(report.held_bytes);
    if arguments.json {
        println!("{}", serde_json::to_string(&report)?);
    } else {
        println!("{report}");
    }
    Ok(if report.correct { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Arguments {
    fn needs_npus(&self) -> bool {
        self.device == Place::Npu || self.via == Via::Hccl
    }

    /// Of the process at this place. The trainers come first.
    fn rank(&self, place: usize) -> Rank {
        match place.checked_sub(self.trainers.into()) {
            None => Rank::Trainer { rank: place, size: self.trainers.into() },
            Some(rank) => Rank::Worker { rank, size: self.tp.into() },
        }
    }
}

fn measure(program: &Program, arguments: &Arguments) -> Result<Report> {
    let (store, trainers) = (Worker::start()?, 0..usize::from(arguments.trainers));
    let workers = trainers.end..trainers.end + usize::from(arguments.tp);
    let all = 0..workers.end;
    let mut holders = Children::start(all.clone().map(|_| program.child(Part::Sync)))?;
    let load = |place| Order::Load(arguments.clone(), place, store.address());
    let held: Vec<usize> = holders.ask(all.clone(), PATIENCE, load)?;

    let held_bytes = held[workers.clone()].iter().sum();
    let simulated = arguments.needs_npus() && ray_ascend::tensor::is_simulated();
    let mut report = Report { held_bytes, simulated, correct: true, ..Report::default() };
    // Both sides of a send call at once, and a pull follows its publish.
    let turns = if arguments.changed.is_some() { vec![&trainers, &workers] } else { vec![&all] };
    let (mut before, mut times) = ([0; 2], Vec::new());
    for step in 0..WARM_UPS + TIMED {
        ask::<()>(&mut holders, &trainers, Order::Train(step))?;
        if step < WARM_UPS {
            ask::<()>(&mut holders, &all, Order::WatchMemory)?;
        }
        let start = Instant::now();
        for places in &turns {
            ask::<()>(&mut holders, places, Order::Sync(step))?;
        }
        let seconds = start.elapsed().as_secs_f64();
        if step < WARM_UPS {
            let peaks = ask(&mut holders, &all, Order::ExtraMemory)?;
            report.extra_bytes = peaks.into_iter().fold(report.extra_bytes, usize::max);
            before = totals(&mut holders, &workers)?;
        } else {
            times.push(seconds);
        }
        let hashes = ask(&mut holders, &workers, Order::HashAsFirst(step))?;
        if step == 0 {
            (report.first_s, report.sha256) = (seconds, hashes);
        } else {
            report.correct &= hashes == report.sha256;
        }
    }
    let [bytes, plans] = totals(&mut holders, &workers)?;
    (report.sent_bytes, report.plans) = ((bytes - before[0]) / u64::from(TIMED), plans - before[1]);
    holders.finish()?;
    Ok(Report { median_s: median(&times), ..report })
}

/// The bytes that the workers have read, and the plans that they have had.
fn totals(holders: &mut Children, workers: &Range<usize>) -> Result<[u64; 2]> {
    let each: Vec<[u64; 2]> = ask(holders, workers, Order::Totals)?;
    Ok([0, 1].map(|figure| each.iter().map(|one| one[figure]).sum()))
}

fn ask<T: DeserializeOwned>(
    holders: &mut Children,
    places: &Range<usize>,
    order: Order,
) -> Result<Vec<T>> {
    holders.ask(places.clone(), PATIENCE, |_| &order)
}

/// One thread's copy between two resident buffers.
fn time_memcpy(bytes: usize) -> f64 {
    let source = vec![1u8; bytes];
    let mut target = source.clone();
    let time = |_| {
        let start = Instant::now();
        hint::black_box(&mut target).copy_from_slice(hint::black_box(&source));
        start.elapsed().as_secs_f64()
    };
    median(&Vec::from_iter((0..WARM_UPS + TIMED).map(time))[WARM_UPS as usize..])
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, first, memcpy] =
            [self.median_s, self.first_s, self.memcpy_s].map(|seconds| seconds * 1e3);
        let [held, sent, extra] =
            [self.held_bytes as f64, self.sent_bytes as f64, self.extra_bytes as f64]
                .map(|bytes| bytes / f64::from(1 << 20));
        if self.simulated {
            writeln!(f, "The NPUs are SIMULATED. These times say nothing about real ones.")?;
        }
        writeln!(
            f,
            "median {median:.1} ms ({:.2} x memcpy), first {first:.1} ms, memcpy {memcpy:.1} ms",
            median / memcpy
        )?;
        writeln!(f, "the workers read {sent:.1} MiB for the {held:.1} MiB that they hold")?;
        writeln!(f, "no process needed over {extra:.1} MiB beyond its tensors")?;
        for (rank, hash) in self.sha256.iter().enumerate() {
            writeln!(f, "worker {rank}: sha256 {hash}")?;
        }
        f.write_str(if self.correct { "correct" } else { "WRONG BYTES" })
    }
}
