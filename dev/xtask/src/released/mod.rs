//! Checks that what was written for the release, or stored by it, still works.

mod c;
mod golden;
mod rust;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::shell::{self, isolated};
use crate::test;

const RELEASE: &str = "c350a9316454813050eacafe2c73acfa54687c4c";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check only these
    parts: Vec<Part>,
    /// Check nothing, and write the release's Rust API to dev/released
    #[arg(long, conflicts_with = "parts")]
    record: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// Every public Rust item
    Api,
    /// The Rust examples, and the code in the manual
    Examples,
    /// The C and C++ headers, examples and test programs
    C,
    /// The stored objects and handles
    Golden,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let release = unpack_release()?;
    if options.record {
        return rust::record_api(&release);
    }
    test::install()?;
    let parts = if options.parts.is_empty() { Part::value_variants() } else { &options.parts };
    let check = |part: &Part| {
        let outcome = match part {
            Part::Api => rust::check_api(),
            Part::Examples => rust::run_examples(&release),
            Part::C => c::check(&release),
            Part::Golden => golden::check(&release),
        };
        outcome.err().map(|error| format!("\n  {error:#}"))
    };
    let failures: String = parts.iter().filter_map(check).collect();
    ensure!(failures.is_empty(), "this breaks release {RELEASE:.7}:{failures}");
    Ok(())
}

/// A fresh folder with the release's files, from Git's history.
fn unpack_release() -> Result<PathBuf> {
    let git = |words: &str| {
        let mut git = Command::new("git");
        git.args(words.split(' '));
        git
    };
    let is_known = || shell::succeeds(&mut git(&format!("cat-file -e {RELEASE}")));
    let help = format!("commit {RELEASE} is not in this checkout. Use a clone with its history");
    if !is_known() {
        shell::run(&mut git("fetch --quiet --unshallow")).context(help.clone())?;
    }
    ensure!(is_known(), help);

    let folder = shell::workspace().canonicalize()?.join("target/released/tree");
    let archive = folder.with_extension("tar");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    shell::run(git(&format!("archive {RELEASE} --output")).arg(&archive))?;
    shell::run(Command::new("tar").arg("-xf").arg(archive).current_dir(&folder))?;
    Ok(folder)
}

/// Runs these of today's tests, as `cargo xtask test` builds them. A name that matches no test is
/// a failure, which it is not for Cargo.
fn run_tests(target: &str, names: &[&str], variables: &[(&str, &Path)]) -> Result<()> {
    let mut test = test::cargo_test(&format!("--workspace {target} -- --exact"));
    test.args(names).envs(variables.iter().copied());
    let report = isolated(test).stderr(std::process::Stdio::inherit()).output()?.stdout;
    let report = String::from_utf8_lossy(&report);
    print!("{report}");
    let passed = |name: &str| report.contains(&format!("test {name} ... ok"));
    let others: Vec<_> = names.iter().filter(|name| !passed(name)).collect();
    ensure!(others.is_empty(), "these tests failed or did not run: {others:?}");
    Ok(())
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}
