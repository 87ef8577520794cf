//! The `ray-ascend` program: it parses arguments, calls the library and prints.

mod bench;
mod resources;
mod setup;
mod store;

use std::process::ExitCode;

use clap::Parser;

/// HCCL collectives and zero-copy tensor transport for Rust workers on Ray and Ascend NPUs.
#[derive(Parser)]
#[command(name = "ray-ascend", version)]
enum Command {
    /// Install the SDKs and build the bridges to them; safe to repeat
    Setup,
    /// Measure speed, and check the results
    #[command(subcommand)]
    Bench(bench::Command),
    /// Run a datasystem worker, or move files through one
    #[command(subcommand)]
    Store(store::Command),
    /// Find this node's accelerators, and show how to declare them to Ray
    Resources(resources::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Setup => setup::run(),
        Command::Bench(command) => bench::run(&command),
        Command::Store(command) => store::run(command),
        Command::Resources(arguments) => resources::run(arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
