//! The `bench` commands.

mod collective;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time and check one collective, as the vendor's hccl_test does
    Collective(collective::Arguments),
}

pub(crate) fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Collective(arguments) => collective::run(arguments),
    }
}
