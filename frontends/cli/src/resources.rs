//! `ray-ascend resources`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use ray_ascend::accelerators::Inventory;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Read DIR/dev and DIR/sys instead of this machine's
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Print only Ray's resource map
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let node = arguments.sysroot.map_or_else(Inventory::detect, Inventory::detect_in)?;
    for note in node.notes() {
        eprintln!("note: {note}");
    }
    let mut out = io::stdout().lock();
    if arguments.json {
        writeln!(out, "{}", node.resources_json())?;
    } else if node.iter().next().is_none() {
        writeln!(out, "No accelerator was found. CPU transport works, and Ray needs no flag.")?;
    } else {
        for (kind, count) in node.iter() {
            writeln!(out, "Found {count} x {kind}")?;
        }
        writeln!(out, "\nRay resources:\n  {}", node.resources_json())?;
        writeln!(out, "\nFlags for `ray start`:\n  {}", node.ray_start_flags())?;
        for (kind, count) in node.iter() {
            let [torch, scaling] = kind.ray_train_arguments(count);
            writeln!(out, "\nRay Train's TorchTrainer on {kind}s:\n  {torch},\n  {scaling},")?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
