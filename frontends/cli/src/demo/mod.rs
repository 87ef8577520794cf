//! `ray-ascend demo`: a trainer's weights reach two workers' NPUs, and are checked there.

mod actors;
mod model;
mod resharding;

use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use ray_ascend::ray::{self, Ray};
use ray_ascend::{Group, Store, safetensors};
use serde_json::json;

use self::actors::{GROUP, Trainer, Worker};
use self::model::Fingerprint;
use crate::{ask_all, setup, simulation};

const WORKERS: u32 = 2;
const START_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A safetensors file, an index of shards, or a model's folder [default: a generated model]
    #[arg(long, value_name = "MODEL")]
    weights: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    arguments.weights.iter().try_for_each(safetensors::check)?;
    let file = arguments.weights.as_ref().map(path::absolute).transpose()?;
    let config = prepare()?;
    let stages = Stages { to_stderr: arguments.json };

    let ray = stages
        .time(if config.is_local() { "start Ray" } else { "connect to Ray" }, || config.init())?;
    let _store = stages.time("reach the datasystem", || Store::start(&ray))?;
    let (is_simulated, found) = sync_weights(&ray, file.clone(), &stages)?;

    let expected = Fingerprint::of_source(file)?;
    let (tensors, bytes, sha256) = (expected.layout.len(), expected.bytes, &expected.sha256);
    if arguments.json {
        let hashes: Vec<_> = found.iter().map(|one| &one.sha256).collect();
        let device = if is_simulated { "simulator" } else { "ascend" };
        let line = json!({"device": device, "tensors": tensors, "bytes": bytes, "sha256": hashes});
        println!("{line}");
    }
    if let Some(rank) = found.iter().position(|found| *found != expected) {
        let wrong = &found[rank].sha256;
        bail!("worker {rank} holds other weights than the source: sha256 {wrong} for {sha256}");
    }
    stages.say(&format!(
        "All {WORKERS} workers hold the {tensors} tensors ({bytes} bytes) exactly: sha256 {sha256}"
    ));
    Ok(ExitCode::SUCCESS)
}

/// Installs what is missing, and gives Ray's settings.
fn prepare() -> Result<ray::Config> {
    // A wrong address should not have to wait for a download.
    if let Some(address) =
        std::env::var("RAY_ADDRESS").ok().filter(|_| !ray::Config::new().is_local())
    {
        ray::extension::reach(address.trim())?;
    }
    setup::install_missing()?;
    let config = ray_ascend::config()?;
    Ok(if simulation::is_needed() { config.local_resource("NPU", WORKERS.into()) } else { config })
}

/// Whether the devices are simulated, and what each worker reads back from its own.
fn sync_weights(
    ray: &Ray,
    file: Option<PathBuf>,
    stages: &Stages,
) -> Result<(bool, Vec<Fingerprint>)> {
    let (trainer, workers, devices) = stages.time("start the actors", || -> Result<_> {
        // The file is on this node. If the node can't run the trainer, another may see it too.
        let here =
            ray.usable_nodes()?.into_iter().filter(|node| node.address == ray.node_address());
        let trainer =
            here.fold(Trainer::remote(), |trainer, node| trainer.on_node(&node)).spawn(ray)?;
        let workers = (0..WORKERS).map(|_| Worker::remote().resource("NPU", 1).spawn(ray));
        let workers = workers.collect::<Result<Vec<_>, _>>()?;
        trainer.ready().get_timeout(START_TIMEOUT)?;
        let devices = workers.iter().map(|worker| worker.describe().get_timeout(START_TIMEOUT));
        let devices = devices.collect::<Result<Vec<_>, _>>()?;
        Ok((trainer, workers, devices))
    })?;
    let is_simulated = devices.iter().any(|(_, is_simulated)| *is_simulated);
    let names: Vec<_> = devices.into_iter().map(|(name, _)| name).collect();
    stages.say(&format!("The workers use {}.", names.join(" and ")));
    if is_simulated {
        stages.say(
            "These NPUs are SIMULATED. The times of their stages say nothing about real ones.",
        );
    }

    let bytes = Some(stages.time("load the weights", || trainer.load(file).get())?);
    let weights = stages.rate("put them in the store", bytes, || {
        let weights = trainer.weights();
        ray.wait(std::slice::from_ref(&weights), 1, START_TIMEOUT).map(|_| weights)
    })?;
    let layout = stages.rate("get and upload them", bytes, || workers[0].upload(weights).get())?;

    let group = stages.time("form the HCCL group", || Group::create(ray, GROUP, &workers))?;
    stages.rate("broadcast them", bytes, || ask_all(&workers, |one| one.broadcast(&layout)))?;
    let sums = stages.time("all-reduce a check", || ask_all(&workers, |one| one.check()))?;
    let expected = actors::expected_check(WORKERS);
    ensure!(
        sums.iter().all(|sum| *sum == expected),
        "the all-reduce gave {sums:?}, not {expected:?}"
    );

    let read_back = || ask_all(&workers, |one| one.read_back());
    let found = stages.rate("read back and hash them", bytes, read_back)?;
    group.destroy()?;

    resharding::run(ray, &[trainer, Trainer::remote().spawn(ray)?], &workers, stages)?;
    Ok((is_simulated, found))
}

/// Prints each stage's time.
struct Stages {
    to_stderr: bool,
}

impl Stages {
    fn time<T, E>(&self, stage: &str, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.rate(stage, None, work)
    }

    /// Also prints the speed, for a stage that moves so many bytes.
    fn rate<T, E>(
        &self,
        stage: &str,
        bytes: Option<usize>,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let start = Instant::now();
        let output = work()?;
        let seconds = start.elapsed().as_secs_f64();
        let rate = bytes.map(|bytes| format!("  {:7.2} GB/s", bytes as f64 / seconds / 1e9));
        self.say(&format!("{stage:<24}{:9.1} ms{}", seconds * 1e3, rate.unwrap_or_default()));
        Ok(output)
    }

    fn say(&self, line: &str) {
        if self.to_stderr { eprintln!("{line}") } else { println!("{line}") }
    }
}
