//! The project's own chores.

mod aarch64;
mod bindings;
mod cann;
mod compare;
mod interop;
mod jobs;
mod package;
mod python;
mod real_model;
mod released;
mod sanitize;
mod shell;
mod sim;
mod speeds;
mod test;
mod tools;
mod vllm;
mod wheels;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, then run the linters and all but the slow tests
    Test(test::Options),
    /// Run the tests that `test` leaves out
    SlowTests,
    /// Run all of the Python package's tests, or some
    Python(python::Options),
    /// Run the tests of actors again, on the oldest supported Ray
    OldestRay,
    /// Run the tests of the crates with unsafe code under AddressSanitizer
    Sanitize,
    /// From x86_64, check the workspace for aarch64, and run its wheel and some tests under QEMU
    Aarch64,
    /// Regenerate the committed bindings from the C headers
    Bindings(bindings::Options),
    /// Write the simulator as a CANN folder, and print the variables that select it
    Sim(sim::Options),
    /// Check the transport against Python ray-ascend, which this installs with torch
    Interop,
    /// Time the transport beside Python ray-ascend, Ray's object store and memcpy
    Compare(compare::Options),
    /// Time objects, calls and collectives through Rust, C and Python, each beside its peer
    Speeds(speeds::Options),
    /// Package the last commit, and use it from a new crate, by `cargo install` and by pip
    Package,
    /// Build the Python package's wheels for x86_64 and aarch64, and print their paths
    Wheels,
    /// Run the demo and the Python example on real models, which this downloads
    RealModel,
    /// Check that each release's examples, manual and files still work
    Released,
    /// Install a real vLLM and this project's package, and print the path of their Python
    VllmPython(vllm::Options),
    /// Install the two releases of vLLM that `vllm` tests with
    InstallVllm,
    /// Test the Python package with the real vLLM and Megatron-Core, which this installs
    Vllm(vllm::TestOptions),
    /// Time an update of vLLM beside a gather and its `load_weights`
    CompareVllm,
}

fn main() -> anyhow::Result<()> {
    std::env::set_current_dir(shell::workspace())?;
    match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Python(options) => python::run(&options),
        Task::SlowTests => test::slow(),
        Task::OldestRay => test::on_oldest_ray(),
        Task::Sanitize => sanitize::run(),
        Task::Aarch64 => aarch64::run(),
        Task::Bindings(options) => bindings::run(&options),
        Task::Sim(options) => sim::run(&options),
        Task::Interop => interop::run(),
        Task::Compare(options) => compare::run(&options),
        Task::Speeds(options) => speeds::run(&options),
        Task::Package => package::run(),
        Task::Wheels => wheels::run(),
        Task::RealModel => real_model::run(),
        Task::Released => released::run(),
        Task::VllmPython(options) => vllm::print_python(&options),
        Task::InstallVllm => vllm::install(),
        Task::Vllm(options) => vllm::test(&options),
        Task::CompareVllm => vllm::compare(),
    }
}
