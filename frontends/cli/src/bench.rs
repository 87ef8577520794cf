//! The `bench` commands.

mod collective;
mod cpu;
mod memory;
mod plan;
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
    /// Work out the bytes and requests of each host for a publish and its pulls, from layouts alone
    Plan(plan::Arguments),
    /// Time and check the copy, the casts and the delta scan, beside their portable forms
    Cpu(cpu::Arguments),
}

pub(crate) fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Transport(arguments) => transport::run(arguments),
        Command::Collective(arguments) => collective::run(arguments),
        Command::Sync(arguments) => sync::run(arguments),
        Command::Plan(arguments) => plan::run(arguments),
        Command::Cpu(arguments) => cpu::run(arguments),
    }
}
