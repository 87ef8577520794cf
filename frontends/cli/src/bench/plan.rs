//! `ray-ascend bench plan`: what a publish and its pulls would move, from layouts alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ray_ascend::DType;
use ray_ascend::weights::{Layout, LayoutError, ModelConfig};
use ray_ascend_weights::internals::{Forecast, Mixture, Traffic};

const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A Llama or Qwen model's folder, or its config.json, for FSDP2 trainers and vLLM's workers.
    /// Without one, a mixture of experts with a trillion parameters
    model: Option<PathBuf>,
    /// How many trainers there are
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    trainers: u16,
    /// How many workers there are
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    workers: u16,
    /// How many tensor-parallel workers make one replica of the model
    #[arg(long, default_value_t = 8, requires = "model", value_parser = clap::value_parser!(u16).range(1..))]
    tp: u16,
    /// How many layers the mixture of experts has
    #[arg(long, default_value_t = 61, conflicts_with = "model", value_parser = clap::value_parser!(u8).range(1..))]
    layers: u8,
    /// How many trainers or workers share a host
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    per_host: u16,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (trainers, workers) = (usize::from(arguments.trainers), usize::from(arguments.workers));
    let (trainers, workers) = match arguments.model.as_deref().map(config).transpose()? {
        Some(model) => {
            let (checkpoint, tp) = (model.checkpoint(), usize::from(arguments.tp));
            let shards = each(trainers, |rank| Layout::fsdp2(checkpoint.clone(), rank, trainers))?;
            (shards, each(workers, |rank| model.vllm(rank % tp, tp))?)
        }
        None => {
            let model = Mixture { layers: arguments.layers.into() };
            let shards = each(trainers, |rank| model.trainer(rank, trainers))?;
            (shards, each(workers, |rank| model.worker(rank, workers))?)
        }
    };
    let forecast = Forecast::new(&trainers, &workers, DType::BF16, arguments.per_host.into())?;
    match arguments.json {
        true => println!("{}", serde_json::to_string(&forecast)?),
        false => print(&forecast),
    }
    Ok(ExitCode::SUCCESS)
}

fn config(path: &Path) -> Result<ModelConfig> {
    let file = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let read = || -> Result<_> { Ok(ModelConfig::from_json(&fs::read_to_string(&file)?)?) };
    read().with_context(|| format!("cannot use {} as a model's config", file.display()))
}

fn each(
    ranks: usize,
    layout: impl Fn(usize) -> Result<Layout, LayoutError>,
) -> Result<Vec<Layout>, LayoutError> {
    (0..ranks).map(layout).collect()
}

fn print(Forecast { workers, worker_hosts, trainer_hosts }: &Forecast) {
    println!("Calculated for bfloat16, from the second version on. Nothing was moved or timed.\n");
    println!("{:<14} {:>12} {:>12} {:>9}", "Host", "Holds, MiB", "Moves, MiB", "Requests");
    for (role, hosts) in [("trainers", trainer_hosts), ("workers", worker_hosts)] {
        for (number, Traffic { held_bytes, moved_bytes, requests, .. }) in hosts.iter().enumerate()
        {
            let (name, held, moved) =
                (format!("{role} {number}"), *held_bytes as f64 / MIB, *moved_bytes as f64 / MIB);
            println!("{name:<14} {held:>12.1} {moved:>12.1} {requests:>9}");
        }
    }
    let figures = |figure: fn(&Traffic) -> f64| workers.iter().map(figure);
    let most = |figure| figures(figure).fold(0.0, f64::max);
    println!(
        "\nA worker fetches at most {:.3} times what it holds, in requests that average at least \
         {:.1} MiB.\nIt reads at most {:.2} MiB of records for each version, and {:.1} MiB of \
         indexes when a layout changes.",
        most(|one| one.moved_bytes as f64 / one.held_bytes as f64),
        figures(|one| one.moved_bytes as f64 / one.requests as f64 / MIB).fold(f64::MAX, f64::min),
        most(|one| one.record_bytes as f64 / MIB),
        most(|one| one.index_bytes as f64 / MIB),
    );
}
