//! `ray-ascend bench sync`: a model from FSDP2 trainers to vLLM's layout, beside a memcpy.

mod actors;
mod model;

use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{fmt, hint};

use anyhow::Result;
use ray_ascend::ray::{ObjectRef, Ray, Value};
use ray_ascend::{DType, Store, Transport, WeightSync};
use serde::Serialize;

use self::actors::{Holder, HolderHandle, WEIGHTS};
use self::model::{Model, Rank};
use super::memory::Gauge;
use crate::simulation;

/// The first carries the file's values. Memory is watched during these, which takes time.
const WARM_UPS: u32 = 2;
const TIMED: u32 = 5;

#[derive(clap::Args)]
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
    via: Route,
    /// Change this share of the elements before each sync, such as 0.01, and send deltas
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    changed: Option<f64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Place {
    Cpu,
    Npu,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Route {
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

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.changed.is_some() && arguments.via == Route::Hccl {
        let problem = "--changed sends deltas, which go through the store. Leave out --via hccl\n";
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, problem).exit();
    }
    let path = path::absolute(&arguments.model)?;
    // A model that doesn't suit should not have to wait for Ray.
    Model::open(&path)?.layout(Rank::Worker { rank: 0, size: arguments.tp.into() })?;

    let mut config = ray_ascend::config()?;
    if arguments.needs_npus() && simulation::is_needed() {
        config =
            config.local_resource("NPU", f64::from(arguments.trainers) + f64::from(arguments.tp));
    }
    let mut report = measure(&config.init()?, path, arguments)?;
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
        self.device == Place::Npu || self.via == Route::Hccl
    }

    fn spawn(&self, ray: &Ray, path: PathBuf) -> Result<Vec<HolderHandle>> {
        let (trainers, workers) = (self.trainers.into(), self.tp.into());
        let ranks = (0..trainers).map(|rank| Rank::Trainer { rank, size: trainers });
        let ranks = ranks.chain((0..workers).map(|rank| Rank::Worker { rank, size: workers }));
        let spawn = |rank| {
            let holder = Holder::remote(&path, rank, self.needs_npus(), self.device == Place::Npu);
            // The files are on this node.
            let holder = holder.resource(format!("node:{}", ray.node_address()), 0.001);
            Ok(if self.needs_npus() { holder.resource("NPU", 1) } else { holder }.spawn(ray)?)
        };
        ranks.map(spawn).collect()
    }
}

fn measure(ray: &Ray, path: PathBuf, arguments: &Arguments) -> Result<Report> {
    let _store = (arguments.via == Route::Yr).then(|| Store::start(ray)).transpose()?;
    let actors = arguments.spawn(ray, path)?;
    let (trainers, workers) = actors.split_at(arguments.trainers.into());
    let simulated = ask(&actors, HolderHandle::is_simulated)?.contains(&true);
    let transport = if arguments.via == Route::Hccl { Transport::Hccl } else { Transport::Yr };
    let sync = WeightSync::new(WEIGHTS)
        .via(transport)
        .cast(DType::BF16)
        .deltas(arguments.changed.is_some());

    let held_bytes = ask(workers, HolderHandle::byte_len)?.into_iter().sum();
    let mut report = Report { held_bytes, simulated, correct: true, ..Report::default() };
    let (share, mut own_memory, mut times) =
        (arguments.changed.unwrap_or(1.0), Gauge::new()?, Vec::new());
    let mut before = totals(workers)?;
    for step in 0..WARM_UPS + TIMED {
        ask(trainers, |trainer| trainer.train(step, share))?;
        if step < WARM_UPS {
            ask(&actors, HolderHandle::watch_memory)?;
            own_memory.watch();
        }
        let start = Instant::now();
        sync.send_from(ray, trainers, workers)?;
        let seconds = start.elapsed().as_secs_f64();
        if step < WARM_UPS {
            let peaks =
                ask(&actors, HolderHandle::extra_memory)?.into_iter().chain([own_memory.growth()?]);
            report.extra_bytes = peaks.fold(report.extra_bytes, usize::max);
            before = totals(workers)?;
        } else {
            times.push(seconds);
        }
        let hashes = ask(workers, |worker| worker.hash_as_first(step, share))?;
        if step == 0 {
            (report.first_s, report.sha256) = (seconds, hashes);
        } else {
            report.correct &= hashes == report.sha256;
        }
    }
    let after = totals(workers)?;
    (report.sent_bytes, report.plans) =
        ((after.0 - before.0) / u64::from(TIMED), after.1 - before.1);
    actors.iter().try_for_each(|actor| actor.kill())?;
    Ok(Report { median_s: median(times), ..report })
}

/// The bytes that the workers have read, and the plans that they have had.
fn totals(workers: &[HolderHandle]) -> Result<(u64, u64)> {
    let stats = ask(workers, HolderHandle::stats)?;
    Ok((stats.iter().map(|one| one.bytes_read).sum(), stats.iter().map(|one| one.plans).sum()))
}

fn ask<T: Value>(
    actors: &[HolderHandle],
    call: impl Fn(&HolderHandle) -> ObjectRef<T>,
) -> Result<Vec<T>> {
    let answers: Vec<_> = actors.iter().map(call).collect();
    Ok(answers.iter().map(ObjectRef::get).collect::<Result<_, _>>()?)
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
    median((0..WARM_UPS + TIMED).map(time).collect::<Vec<_>>().split_off(WARM_UPS as usize))
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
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
