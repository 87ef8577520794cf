//! Builds the Python package, and runs its tests.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Context, Result};
use sdk_loader::{PythonEnv, Wheels};

use crate::shell::{self, cargo, isolated, target};
use crate::tools;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Arguments of pytest, such as `-k weights`
    #[arg(allow_hyphen_values = true)]
    only: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    crate::test::install()?;
    let mut pytest = unoptimized(&environment()?)?;
    pytest.args(["-m", "pytest", "-p", "no:cacheprovider"]).args(&options.only);
    pytest.env("TESTS_BUILT", target()?.join("debug")).env("TESTS_TORCH_NPU", torch_npu()?);
    pytest.env("TESTS_TENSORDICT", tensordict()?);
    pytest.env("TESTS_SDKS", sdk_loader::home()?.join("sdk"));
    shell::run(&mut isolated(pytest))
}

/// Ray, torch and what the tests and the example use beside them. It is several gigabytes.
pub(crate) fn environment() -> Result<PythonEnv> {
    let (ray, datasystem) = (ray_sys::SDK.pinned, yr_datasystem_sys::SDK.pinned);
    let pins = [
        &format!("ray=={ray}"),
        &format!("ray-cpp=={ray}"),
        &format!("openyuanrong-datasystem=={datasystem}"),
        "torch==2.7.1",
        "numpy==2.4.6",
        "transformers==5.27.1",
        "pytest==9.2.0",
        "pytest-timeout==2.4.0",
    ];
    Ok(PythonEnv::install("python-tests", &pins, Wheels::Runnable, &tools::progress)?)
}

/// A folder of its own, since torch loads it wherever it can be imported, and fails without CANN.
fn torch_npu() -> Result<PathBuf> {
    // It asks for torch's CPU build, which PyPI lacks.
    let pins = ["torch-npu==2.7.1", "--no-deps"];
    let env = PythonEnv::install("torch-npu-2.7.1", &pins, Wheels::Runnable, &tools::progress)?;
    env.package("").context("torch-npu's environment has no packages")
}

/// A folder of its own, with what it needs beyond `environment`, whose torch it uses.
fn tensordict() -> Result<PathBuf> {
    let pins = [
        "tensordict==0.10.0",
        "cloudpickle==3.1.1",
        "importlib-metadata==8.7.0",
        "orjson==3.11.3",
        "pyvers==0.1.0",
        "zipp==3.23.0",
        "--no-deps",
    ];
    let env = PythonEnv::install("tensordict", &pins, Wheels::Runnable, &tools::progress)?;
    env.package("").context("tensordict's environment has no packages")
}

/// Builds the package, and gives the Python of `environment` that imports it.
pub(crate) fn unoptimized(environment: &PythonEnv) -> Result<Command> {
    // With the flags of `cargo xtask test`, so that its build is reused.
    let mut build = cargo("build --quiet --workspace --all-features --lib");
    shell::run(build.args(["--bin", "simulated-cann", "--example", "python_tests_peer"]))?;
    python(environment, &stage(&target()?.join("debug"))?)
}

pub(crate) fn optimized(environment: &PythonEnv) -> Result<Command> {
    shell::run(&mut cargo("build --release --package ray-ascend-python"))?;
    python(environment, &stage(&target()?.join("release"))?)
}

fn python(environment: &PythonEnv, staged: &Path) -> Result<Command> {
    let path = env::var_os("PATH").unwrap_or_default();
    let path = iter::once(environment.program("")).chain(env::split_paths(&path));
    let mut python = Command::new(environment.program("python"));
    python.env("PATH", env::join_paths(path)?).env("PYTHONPATH", staged).env_remove("RAY_ADDRESS");
    Ok(python)
}

/// Puts the package's two halves together as a wheel has them, and gives the folder to import from.
fn stage(built: &Path) -> Result<PathBuf> {
    let staged = built.join("python");
    let _ = fs::remove_dir_all(&staged);
    fs::create_dir_all(&staged)?;
    shell::run(Command::new("cp").args(["-r", "frontends/python/ray_ascend"]).arg(&staged))?;
    fs::copy(built.join("libray_ascend_python.so"), staged.join("ray_ascend/_core.abi3.so"))?;
    Ok(staged)
}
