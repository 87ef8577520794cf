//! Builds the Python package, and runs its tests.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use anyhow::{Context, Result};
use sdk_loader::{PythonEnv, Wheels};

use crate::jobs::{self, Job};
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
    if options.only.is_empty() {
        return jobs::run_all(jobs(true)?.into_iter().chain(jobs(false)?));
    }
    let mut pytest = pytest(&unoptimized()?)?;
    pytest.args(&options.only);
    shell::run(&mut isolated(pytest))
}

/// A job for each file of tests that is slow, or for each that is not. In one process, the clients
/// of earlier tests' stores would hold up each new connection.
pub(crate) fn jobs(slow: bool) -> Result<Vec<Job>> {
    let (staged, mut jobs) = (unoptimized()?, Vec::new());
    for file in test_files(Path::new("frontends/python/tests"))? {
        if fs::read_to_string(&file)?.contains("pytest.mark.slow") == slow {
            let mut pytest = pytest(&staged)?;
            pytest.arg(&file);
            jobs.push(Job::new(file.display().to_string(), pytest));
        }
    }
    Ok(jobs)
}

pub(crate) fn test_files(folder: &Path) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    let is_test = |name: &OsStr| name.to_string_lossy().starts_with("test_");
    Ok(shell::files_in(folder)?
        .into_iter()
        .filter(move |file| file.file_name().is_some_and(is_test)))
}

fn pytest(staged: &Path) -> Result<Command> {
    pytest_in(&environment()?, "2.7.1", staged)
}

/// `torch` is that environment's version of it.
pub(crate) fn pytest_in(environment: &PythonEnv, torch: &str, staged: &Path) -> Result<Command> {
    let mut pytest = in_environment(environment, staged)?;
    pytest.args(["-m", "pytest", "-p", "no:cacheprovider"]);
    pytest.env("TESTS_BUILT", target()?.join("debug")).env("TESTS_TORCH_NPU", torch_npu(torch)?);
    pytest
        .env("TESTS_TENSORDICT", rollout_packages()?)
        .env("TESTS_SDKS", sdk_loader::home()?.join("sdk"));
    Ok(pytest)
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
fn torch_npu(version: &str) -> Result<PathBuf> {
    // It asks for torch's CPU build, which PyPI lacks.
    let pins = [&format!("torch-npu=={version}"), "--no-deps"];
    let env = PythonEnv::install(
        &format!("torch-npu-{version}"),
        &pins,
        Wheels::Runnable,
        &tools::progress,
    )?;
    env.package("").context("torch-npu's environment has no packages")
}

/// tensordict and TransferQueue, in a folder of their own with what they need beyond `environment`.
pub(crate) fn rollout_packages() -> Result<PathBuf> {
    let pins = [
        "TransferQueue==0.1.11",
        "msgspec==0.23.0",
        "omegaconf==2.4.0",
        "prometheus-client==0.27.0",
        "psutil==7.2.2",
        "pyzmq==27.3.0",
        "tensordict==0.10.0",
        "cloudpickle==3.1.1",
        "importlib-metadata==8.7.0",
        "orjson==3.11.3",
        "pyvers==0.1.0",
        "zipp==3.23.0",
        "--no-deps",
    ];
    let env = PythonEnv::install("rollouts", &pins, Wheels::Runnable, &tools::progress)?;
    env.package("").context("the rollouts' environment has no packages")
}

/// Builds the package, and gives the folder to import it from.
pub(crate) fn unoptimized() -> Result<PathBuf> {
    // With the flags of `cargo xtask test`, so that its build is reused.
    let mut build = cargo("build --quiet --workspace --all-features --lib");
    shell::run(build.args([
        "--bin",
        "simulated-cann",
        "--example",
        "python_tests_peer",
        "--example",
        "candle_worker",
    ]))?;
    stage(&target()?.join("debug"))
}

pub(crate) fn optimized() -> Result<PathBuf> {
    shell::run(&mut cargo("build --release --package ray-ascend-python"))?;
    stage(&target()?.join("release"))
}

/// The Python of [`environment`], which imports the package from `staged`.
pub(crate) fn python(staged: &Path) -> Result<Command> {
    in_environment(&environment()?, staged)
}

pub(crate) fn in_environment(environment: &PythonEnv, staged: &Path) -> Result<Command> {
    let path = env::var_os("PATH").unwrap_or_default();
    let path = iter::once(environment.program("")).chain(env::split_paths(&path));
    let mut python = Command::new(environment.program("python"));
    python.env("PATH", env::join_paths(path)?).env("PYTHONPATH", staged).env_remove("RAY_ADDRESS");
    Ok(python)
}

/// Joins the package's two halves as a wheel has them. Links let other chores use it meanwhile.
pub(crate) fn stage(built: &Path) -> Result<PathBuf> {
    let (staged, source) = (built.join("python"), Path::new("frontends/python/ray_ascend"));
    fs::create_dir_all(staged.join("ray_ascend"))?;
    let native = (built.join("libray_ascend_python.so"), "_core.abi3.so".into());
    let sources = shell::files_in(&source.canonicalize()?)?.into_iter();
    let sources = sources.filter_map(|file| Some((file.clone(), file.file_name()?.to_owned())));
    for (file, name) in sources.chain([native]) {
        match symlink(file, staged.join("ray_ascend").join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => (),
            linked => linked?,
        }
    }
    list_entry_points(&staged.join("ray_ascend_rs-0.dist-info"))?;
    Ok(staged)
}

/// Writes what pip would, for vLLM to find its plug-in by.
fn list_entry_points(folder: &Path) -> Result<()> {
    let project = fs::read_to_string("pyproject.toml")?;
    let (_, rest) = project.split_once("[project.entry-points.").context("no entry point")?;
    let section = rest.split("\n\n").next().unwrap_or_default().replace('"', "");
    let metadata = "Metadata-Version: 2.1\nName: ray-ascend-rs\nVersion: 0\n".to_owned();
    fs::create_dir_all(folder)?;
    for (name, text) in [("METADATA", metadata), ("entry_points.txt", format!("[{section}\n"))] {
        // Another chore's tests may be reading it.
        if fs::read_to_string(folder.join(name)).ok().as_ref() != Some(&text) {
            fs::write(folder.join(name), text)?;
        }
    }
    Ok(())
}
