//! The `ray-ascend` program: it parses arguments, calls the library and prints.

mod bench;
mod demo;
mod doctor;
mod kuberay;
mod resources;
mod setup;
mod simulation;
mod store;

use std::process::ExitCode;

use clap::Parser;

/// HCCL collectives and zero-copy tensor transport for Rust workers on Ray and Ascend NPUs.
#[derive(Parser)]
#[command(name = "ray-ascend", version)]
enum Command {
    /// Install the SDKs and build the bridges to them; safe to repeat
    Setup,
    /// Sync a model's weights from a trainer to two workers' NPUs, and check every byte
    Demo(demo::Arguments),
    /// Measure speed, and check the results
    #[command(subcommand)]
    Bench(bench::Command),
    /// Run a datasystem worker, or move files through one
    #[command(subcommand)]
    Store(store::Command),
    /// Check that this machine is ready, and give each fault's fix
    Doctor(doctor::Arguments),
    /// Find this node's accelerators, and show how to declare them to Ray
    Resources(resources::Arguments),
    /// Check, mend or write KubeRay manifests
    #[command(subcommand)]
    Kuberay(kuberay::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Setup => setup::run(),
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Bench(command) => bench::run(&command),
        Command::Store(command) => store::run(command),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Resources(arguments) => resources::run(arguments),
        Command::Kuberay(command) => kuberay::run(command),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
