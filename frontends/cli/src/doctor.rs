//! `ray-ascend doctor`

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use ray_ascend::doctor::{Check, Report, Status};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How long the checks may take together [default: 10, or 60 with a cluster to inspect]
    #[arg(long, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    timeout: Option<u16>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(
    arguments: Arguments,
    examine: fn(Duration) -> Report,
) -> anyhow::Result<ExitCode> {
    let default_timeout = if ray_ascend::ray::Config::new().is_local() { 10 } else { 60 };
    let seconds = arguments.timeout.unwrap_or(default_timeout);
    let report = examine(Duration::from_secs(seconds.into()));
    let mut out = io::stdout().lock();
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        let width = report.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, status, detail, fix, .. } in &report.checks {
            let status = match status {
                Status::Ok => "ok",
                Status::Skipped => "-",
                Status::Warning => "warn",
                _ => "FAIL",
            };
            let fix = fix.iter().map(|fix| format!("Fix: {fix}"));
            let mut margin = format!("{status:4}  {name:width$}  ");
            for line in detail.lines().map(str::to_owned).chain(fix) {
                writeln!(out, "{margin}{line}")?;
                margin = " ".repeat(margin.len());
            }
        }
        writeln!(out, "\n{}", report.summary)?;
    }
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
