//! The `bench` commands.

pub(crate) mod collective;
mod cpu;
mod memory;
mod plan;
pub(crate) mod sync;
mod transport;

use std::process::ExitCode;

use crate::children::Program;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Time and check CPU tensors from one actor to another, beside a memcpy
    Transport(transport::Arguments),
    #[command(flatten)]
    WithoutRay(WithoutRay),
}

#[derive(clap::Subcommand)]
pub(crate) enum WithoutRay {
    /// Time and check one collective, as the vendor's hccl_test does
    Collective(collective::Arguments),
    /// Time and check a weight sync from FSDP2 trainers to tensor-parallel workers
    Sync(sync::Arguments),
    /// Work out the bytes and requests of each host for a publish and its pulls, from layouts alone
    Plan(plan::Arguments),
    /// Time and check the copy, the casts and the delta scan, beside their portable forms
    Cpu(cpu::Arguments),
}

impl Command {
    pub(crate) fn run(&self, program: &Program) -> anyhow::Result<ExitCode> {
        match self {
            Self::Transport(arguments) => transport::run(arguments),
            Self::WithoutRay(command) => command.run(program),
        }
    }
}

impl WithoutRay {
    pub(crate) fn run(&self, program: &Program) -> anyhow::Result<ExitCode> {
        match self {
            Self::Collective(arguments) => collective::run(arguments),
            Self::Sync(arguments) => sync::run(arguments, program),
            Self::Plan(arguments) => plan::run(arguments),
            Self::Cpu(arguments) => cpu::run(arguments),
        }
    }
}
