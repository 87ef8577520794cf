//! `ray-ascend setup`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish};

pub(crate) fn run() -> Result<ExitCode> {
    install_missing()?;
    eprintln!("Ray and the datasystem are ready.");
    Ok(ExitCode::SUCCESS)
}

/// A Python program brings its own Ray.
pub(crate) fn run_for_python() -> Result<ExitCode> {
    install_datasystem()?;
    eprintln!(
        "The datasystem is ready. For Rust actors, also run `ray-ascend setup --rust-actors`."
    );
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn install_datasystem() -> Result<()> {
    Ok(with_progress(|progress| ray_ascend::yr::setup(progress)).map(drop)?)
}

pub(crate) fn install_missing() -> Result<()> {
    Ok(with_progress(|progress| ray_ascend::setup(progress))?)
}

/// Prints each step, and on a terminal the installer's latest line below it.
fn with_progress<T>(install: impl FnOnce(&dyn Fn(&str)) -> T) -> T {
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    let progress = |line: &str| {
        if ["Installing", "Building", "Successfully", "Note"]
            .iter()
            .any(|step| line.starts_with(step))
        {
            spinner.suspend(|| eprintln!("{line}"));
        }
        spinner.set_message(line.trim().chars().take(76).collect::<String>());
    };
    install(&progress)
}
