//! Times our transport and weight sync beside their peers, and holds them to their targets.

mod chart;
mod lab;
mod sync;
mod targets;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs, path, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::lab::Lab;
use self::targets::{Check, Row};
use crate::shell::{self, cargo, isolated};
use crate::{interop, tools};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The rows to run; by default all
    rows: Vec<Row>,
    /// The Hugging Face folder for the sync's row [default: random values in Qwen2.5-0.5B's shapes]
    #[arg(long)]
    model: Option<PathBuf>,
    /// The tensor-parallel size for the sync's row
    #[arg(long, default_value_t = 2)]
    tp: u8,
    /// Set in the copy of this program that runs in private namespaces
    #[arg(long, hide = true)]
    prepared: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    // This program is `<target>/debug/xtask`.
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("cannot find cargo's target folder")?;
    let program = target.join("release/ray-ascend");
    if options.prepared {
        let rows = if options.rows.is_empty() { Row::value_variants() } else { &options.rows };
        let folder = target.join("compare");
        let model = options.model.clone().unwrap_or_else(|| folder.join("model"));
        let lab = Lab::new(program, rows.iter().filter_map(|row| row.shared_with_peers()));
        return compare(
            rows,
            lab,
            &sync::Case { model: path::absolute(model)?, tp: options.tp },
            &folder,
        );
    }
    tools::system_program("ip", "iproute2")?;
    interop::upstream()?;
    sync::safetensors()?;
    crate::python::python(&crate::python::optimized()?)?;
    shell::run(&mut cargo("build --release --package ray-ascend-cli"))?;
    shell::run(sync::planning_bench().arg("--no-run"))?;
    shell::run(Command::new(program).arg("setup"))?;
    let mut again = Command::new(&xtask);
    again.args(env::args_os().skip(1)).arg("--prepared");
    // Without bytecode, each of many Python processes would spend seconds on its imports.
    again.env("PYTHONDONTWRITEBYTECODE", "");
    shell::run(&mut isolated(again))
}

fn compare(rows: &[Row], mut lab: Lab, sync: &sync::Case, folder: &Path) -> Result<()> {
    let (start, machine) = (Instant::now(), machine()?);
    let mut checks = Vec::new();
    for row in rows {
        checks.extend(row.checks(&mut lab, sync)?);
    }
    let panels = rows.iter().filter_map(|row| row.panel(&mut lab).transpose());
    let panels = panels.collect::<Result<Vec<_>>>()?;

    let (table, seconds) = (targets::table(&checks), start.elapsed().as_secs());
    let report = format!("{table}\n{machine} The run took {seconds} s.\n");
    print!("{report}");
    fs::create_dir_all(folder)?;
    fs::write(folder.join("table.md"), report)?;
    fs::write(folder.join("chart.svg"), chart::draw(&panels))?;
    eprintln!("wrote table.md and chart.svg in {}", folder.display());
    ensure!(checks.iter().all(Check::is_met), "a target was missed");
    Ok(())
}

fn machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| line.strip_prefix("model name\t: "));
    let load = fs::read_to_string("/proc/loadavg")?;
    Ok(format!(
        "{} cores of {}; load average at the start: {}.",
        thread::available_parallelism()?,
        model.unwrap_or(env::consts::ARCH),
        load.split(' ').next().unwrap_or_default(),
    ))
}
