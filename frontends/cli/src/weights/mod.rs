//! `ray-ascend weights`.

mod list;
mod save;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use ray_ascend::DType;
use ray_ascend::safetensors::Checkpoint;
use ray_ascend::weights::{
    self, Layout, Listing, PublishOptions, Published, Publisher, PullOptions,
};
use ray_ascend::yr::Client;
use serde_json::json;

/// The store is the one that YR_DS_WORKER_HOST and YR_DS_WORKER_PORT name, or else this host's.
#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show each name's versions, and the ranks that an unfinished one lacks
    List {
        /// Only the weights of this name
        name: Option<String>,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the tensors of a version
    Show {
        #[command(flatten)]
        which: Which,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a version as a Hugging Face checkpoint
    Save(save::Arguments),
    /// Delete every version of a name
    Withdraw { name: String },
    /// Publish a checkpoint, so that workers can start before any trainer has
    Publish {
        /// A safetensors file, a model.safetensors.index.json, or the folder of either
        model: PathBuf,
        /// What trainers and workers know the weights by
        #[arg(long, default_value = "policy")]
        name: String,
        #[arg(long, value_name = "N", default_value_t = 0)]
        version: u64,
        /// Cast to float32, bfloat16 or float16
        #[arg(long)]
        dtype: Option<DType>,
        /// Publish even if the name has versions, as the start of a new run
        #[arg(long)]
        replace: bool,
    },
}

#[derive(Args)]
pub(crate) struct Which {
    /// What trainers and workers know the weights by
    name: String,
    /// [default: the newest]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Cast to float32, bfloat16 or float16
    #[arg(long)]
    dtype: Option<DType>,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let client = Client::find()?;
    match command {
        Command::List { name, json } => list::run(&client, name.as_deref(), json)?,
        Command::Show { which, json } => show(&which.find(&client)?, json)?,
        Command::Save(arguments) => save::run(&client, &arguments)?,
        Command::Withdraw { name } => {
            // Even with no whole version, it may have left records.
            let known = listing(&client, &name);
            weights::withdraw(&client, &name)?;
            known?;
        }
        Command::Publish { model, name, version, dtype, replace } => {
            let newest = weights::newest(&client, &name).ok().flatten().filter(|_| !replace);
            ensure!(
                newest.is_none(),
                "{name:?} has version {} already, which its workers would lose. Give another --name, \
                 or --replace",
                newest.unwrap_or_default()
            );
            publish(&client, &model, &name, version, dtype)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Fails if nothing has that name.
fn listing(client: &Client, name: &str) -> Result<Listing> {
    let listing = Listing::of(client, name)?;
    ensure!(
        !listing.is_empty(),
        "nothing is published as {name:?}. The store at {} has {:?}",
        client.worker().address(),
        Vec::from_iter(weights::list(client)?.into_iter().map(|one| one.name))
    );
    Ok(listing)
}

impl Which {
    fn find(&self, client: &Client) -> Result<Published> {
        let whole =
            Vec::from_iter(listing(client, &self.name)?.versions.iter().map(|one| one.version));
        let mut options = PullOptions::new().wait(Duration::ZERO);
        if let Some(version) = self.version {
            ensure!(
                whole.contains(&version),
                "{:?} has no version {version}. Give one of {whole:?}",
                self.name
            );
            options = options.version(version);
        }
        if let Some(dtype) = self.dtype {
            options = options.cast(dtype);
        }
        Ok(Published::find(client, &self.name, &options)?)
    }
}

fn show(published: &Published, as_json: bool) -> Result<()> {
    let mut out = io::stdout().lock();
    if as_json {
        let tensors = published.tensors().map(
            |(name, dtype, shape)| json!({"name": name, "dtype": dtype.name(), "shape": shape}),
        );
        return Ok(writeln!(
            out,
            "{}",
            json!({"version": published.version(), "tensors": Vec::from_iter(tensors)})
        )?);
    }
    let width = published.tensors().map(|(name, ..)| name.len()).max().unwrap_or(0);
    writeln!(out, "version {}, {} tensors", published.version(), published.tensors().len())?;
    for (name, dtype, shape) in published.tensors() {
        writeln!(out, "{name:width$}  {:8}  {shape:?}", dtype.name())?;
    }
    Ok(())
}

fn publish(
    client: &Client,
    model: &Path,
    name: &str,
    version: u64,
    dtype: Option<DType>,
) -> Result<()> {
    let checkpoint = Checkpoint::open(model)?;
    // SAFETY: as in `store put`.
    let tensors = unsafe { checkpoint.map() }?;
    let bytes = HumanBytes(tensors.values().map(|tensor| tensor.byte_len() as u64).sum());
    let bar = progress(ProgressBar::new_spinner(), "{spinner} {msg} {elapsed}")?;
    bar.set_message(format!("publishing {bytes}"));
    let mut options = PublishOptions::new(0, 1);
    if let Some(dtype) = dtype {
        options = options.cast(dtype);
    }
    Publisher::new(name, Layout::new()).publish(client, version, &tensors, &options)?;
    if let Err(error) = checkpoint.check_unchanged() {
        weights::withdraw(client, name)?;
        return Err(error.into());
    }
    drop(bar);
    Ok(writeln!(
        io::stdout(),
        "published {} tensors as version {version} of {name:?}",
        tensors.len()
    )?)
}

/// It shows only on a terminal.
fn progress(bar: ProgressBar, template: &str) -> Result<ProgressBar> {
    deadline::log::by(|line| eprintln!("{line}"));
    let bar = bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    Ok(bar)
}
