//! Writes a simulated CANN folder.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{self, cargo};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to write it, from the workspace's root
    folder: PathBuf,
    /// `classic` is CANN 8.2's set of libraries; `split` is that of 8.5 and 9
    #[arg(long, default_value = "split", value_parser = ["classic", "split"])]
    layout: String,
    /// A function or a library to leave out, such as `libhcomm.so`
    #[arg(long, value_name = "NAME")]
    without: Vec<String>,
}

pub(crate) fn run(Options { folder, layout, without }: &Options) -> Result<()> {
    let mut install = cargo("run --quiet --package ascend-sim-cdylib --");
    shell::run(install.arg(folder).arg(layout).args(without))
}
