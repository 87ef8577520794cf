//! What the checks have found: a line for each, and one file for a bug report.

use std::env::consts::ARCH;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result};
use ray_ascend::doctor::hide_secrets;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// From the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outcome {
    Passed,
    /// This machine lacks it, and the product does without.
    Skipped,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) result: Outcome,
    detail: String,
    gb_per_s: Option<f64>,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    finding: Finding,
    seconds: f64,
}

#[derive(Serialize)]
pub(super) struct Report {
    simulated: bool,
    version: &'static str,
    machine: String,
    checks: Vec<Entry>,
    pub(super) doctor: Value,
    #[serde(skip)]
    is_json: bool,
}

impl Finding {
    pub(super) fn passed() -> Self {
        Self { result: Outcome::Passed, detail: String::new(), gb_per_s: None }
    }

    pub(super) fn skipped(reason: impl AsRef<str>) -> Self {
        Self { result: Outcome::Skipped, ..Self::passed().with(reason) }
    }

    pub(super) fn failed(reason: impl AsRef<str>) -> Self {
        Self { result: Outcome::Failed, ..Self::passed().with(reason) }
    }

    pub(super) fn moved(bytes: usize, seconds: f64) -> Self {
        Self { gb_per_s: Some(bytes as f64 / seconds / 1e9), ..Self::passed() }
    }

    /// Adds a line, unless it has that.
    pub(super) fn with(mut self, line: impl AsRef<str>) -> Self {
        if !self.detail.contains(line.as_ref()) {
            self.detail = format!("{}\n{}", self.detail, line.as_ref()).trim().to_owned();
        }
        self
    }

    /// Of two ranks: the worse result, and the lower speed.
    pub(super) fn and(self, other: Self) -> Self {
        let gb_per_s = self.gb_per_s.into_iter().chain(other.gb_per_s).reduce(f64::min);
        Self { result: self.result.max(other.result), gb_per_s, ..self }.with(other.detail)
    }
}

impl Report {
    pub(super) fn begin(simulated: bool, is_json: bool) -> Self {
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let machine = format!("{ARCH}, Linux {}", kernel.trim());
        let (version, checks, doctor) = (env!("CARGO_PKG_VERSION"), Vec::new(), Value::Null);
        let report = Self { simulated, version, machine, checks, doctor, is_json };
        if simulated {
            report.say("The NPUs are SIMULATED. Nothing here says anything about real ones.");
        }
        report
    }

    /// A reader that has gone is no reason to lose the report.
    fn say(&self, line: &str) {
        let _ = match self.is_json {
            true => writeln!(io::stderr(), "{line}"),
            false => writeln!(io::stdout(), "{line}"),
        };
    }

    pub(super) fn add(&mut self, name: &str, start: Instant, finding: Result<Finding>) -> Outcome {
        let mut finding = finding.unwrap_or_else(|error| Finding::failed(format!("{error:#}")));
        finding.detail = hide_secrets(&finding.detail);
        let (result, seconds) = (finding.result, start.elapsed().as_secs_f64());
        let word = ["passed", "skipped", "FAILED"][result as usize];
        let speed = finding.gb_per_s.map(|speed| format!("{speed:8.2} GB/s")).unwrap_or_default();
        let detail = String::from_iter(finding.detail.lines().map(|line| ["\n\t ", line].concat()));
        self.say(&format!("{word:7}  {name:48}{seconds:5.1} s{speed}{detail}"));
        self.checks.push(Entry { name: name.to_owned(), finding, seconds });
        result
    }

    pub(super) fn end(self, file: Option<&Path>) -> Result<ExitCode> {
        let count = |result| self.checks.iter().filter(|one| one.finding.result == result).count();
        let [passed, skipped, failed] =
            [Outcome::Passed, Outcome::Skipped, Outcome::Failed].map(count);
        let json = serde_json::to_string_pretty(&self)? + "\n";
        if self.is_json {
            io::stdout().write_all(json.as_bytes())?;
        }
        self.say(&format!("\n{passed} passed, {skipped} skipped, {failed} failed."));
        let file = file.map_or_else(new_file, |file| Ok(file.to_owned()))?;
        let advice = || format!("cannot write {}. Give another --report", file.display());
        fs::write(&file, json).with_context(advice)?;
        self.say(&format!("The report is {}", file.display()));
        Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// A container's first folder is often read-only.
fn new_file() -> Result<PathBuf> {
    let mut file = tempfile::Builder::new();
    file.prefix("ray-ascend-selftest-").suffix(".json");
    Ok(env::current_dir()
        .and_then(|here| file.tempfile_in(here))
        .or_else(|_| file.tempfile())?
        .keep()?
        .1)
}
