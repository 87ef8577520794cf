//! The `ray-ascend` command: it parses arguments, calls the library and prints.
//!
//! The program and the Python package both run it from here, and `cargo bench` shares its
//! [`timing`] and [`workload`]. This library promises no stable API.

mod bench;
mod children;
mod demo;
mod doctor;
mod kuberay;
mod resources;
mod selftest;
mod setup;
mod simulation;
mod store;
pub mod timing;
mod weights;
pub mod workload;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use ray_ascend::doctor::{examine, examine_for_python};
use ray_ascend::ray::{self, ObjectRef, Value};

use crate::children::{Part, Program};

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
    /// Check that this machine is ready, and give each fault's fix
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Common(Common),
}

/// HCCL collectives and zero-copy tensor transport on Ray and Ascend NPUs.
#[derive(Parser)]
#[command(name = "ray-ascend", bin_name = "ray-ascend", version)]
#[command(
    after_help = "This is the Python package's command. `demo` and `bench transport` run Rust \
                  actors, and come with `cargo install ray-ascend-cli`."
)]
enum PythonCommand {
    /// Install the datasystem unless it is there, and build the bridge to it; safe to repeat
    Setup {
        /// Also install what Rust actors need: Ray with ray-cpp, and the bridge to it
        #[arg(long)]
        rust_actors: bool,
    },
    /// Measure speed, and check the results
    #[command(subcommand)]
    Bench(bench::WithoutRay),
    /// Check that this machine is ready for Python programs, and give each fault's fix
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Common(Common),
}

#[derive(Subcommand)]
enum Common {
    /// Run every collective and every route on this machine's NPUs, and write a report
    Selftest(selftest::Arguments),
    /// Run a datasystem worker, or move files through one
    #[command(subcommand)]
    Store(store::Command),
    /// See, save, withdraw or publish the weights in a store
    #[command(subcommand)]
    Weights(weights::Command),
    /// Find this node's accelerators, and show how to declare them to Ray
    Resources(resources::Arguments),
    /// Check, mend or write KubeRay manifests
    #[command(subcommand)]
    Kuberay(kuberay::Command),
    #[command(hide = true)]
    Child { part: Part },
}

/// Runs the program, with this process's arguments.
pub fn run() -> ExitCode {
    let executable = std::env::current_exe().unwrap_or_else(|_| "ray-ascend".into()).into();
    let program = Program { executable, is_python: false };
    report(match Command::parse() {
        Command::Setup => setup::run(),
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Bench(command) => command.run(&program),
        Command::Doctor(arguments) => doctor::run(arguments, examine),
        Command::Common(command) => command.run(&program),
    })
}

/// Runs the Python package's command. Like [`run`], it exits on misuse and after printing help.
pub fn run_for_python(python: OsString, arguments: Vec<OsString>) -> u8 {
    let program = Program { executable: python, is_python: true };
    let code = report(match PythonCommand::parse_from(arguments) {
        PythonCommand::Setup { rust_actors: true } => setup::run(),
        PythonCommand::Setup { rust_actors: false } => setup::run_for_python(),
        PythonCommand::Doctor(arguments) => doctor::run(arguments, examine_for_python),
        PythonCommand::Bench(command) => command.run(&program),
        PythonCommand::Common(command) => command.run(&program),
    });
    // An `ExitCode` does not give its number.
    (0..=u8::MAX).find(|&number| code == number.into()).unwrap_or(1)
}

impl Common {
    fn run(self, program: &Program) -> Result<ExitCode> {
        match self {
            Self::Selftest(arguments) => selftest::run(&arguments, program),
            Self::Child { part } => part.run(),
            Self::Store(command) => store::run(command),
            Self::Weights(command) => weights::run(command),
            Self::Resources(arguments) => resources::run(arguments),
            Self::Kuberay(command) => kuberay::run(command),
        }
    }
}

/// Makes a call for each of some actors at once, and waits for all the results.
fn ask_all<A, T: Value>(
    actors: impl IntoIterator<Item = A>,
    call: impl Fn(A) -> ObjectRef<T>,
) -> ray::Result<Vec<T>> {
    Vec::from_iter(actors.into_iter().map(call)).iter().map(ObjectRef::get).collect()
}

fn report(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
