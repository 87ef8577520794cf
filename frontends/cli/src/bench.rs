//! The `bench` commands.

mod collective;
mod memory;
mod sync;
mod transport;

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time and check CPU tensors from one actor to another, beside a memcpy
    Transport(transport::Arguments),
    /// Time and check one collective, as the vendor's hccl_test does
    Collective(collective::Arguments),
    /// Time and check a weight sync from FSDP2 trainers to tensor-parallel workers
    Sync(sync::Arguments),
}

pub(crate) fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Transport(arguments) => transport::run(arguments),
        Command::Collective(arguments) => collective::run(arguments),
        Command::Sync(arguments) => sync::run(arguments),
    }
}
