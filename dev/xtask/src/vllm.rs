//! Installs a real vLLM that runs on the CPU, and tests and times our back end with it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sdk_loader::{PythonEnv, Wheels};

use crate::jobs::{self, Job};
use crate::shell::{self, isolated};
use crate::{python, real_model, tools};

const TESTS: &str = "frontends/python/tests/frameworks";

/// A release of vLLM.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Release {
    #[default]
    #[value(name = "0.35")]
    Current,
    /// That of vllm-ascend's last final release
    #[value(name = "0.23")]
    Old,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, value_enum, default_value_t)]
    release: Release,
}

#[derive(clap::Args)]
pub(crate) struct TestOptions {
    /// For the arguments of pytest
    #[arg(long, value_enum, default_value_t)]
    release: Release,
    /// Arguments of pytest, such as `-k experts`
    #[arg(allow_hyphen_values = true)]
    only: Vec<String>,
}

impl Release {
    /// Its environment, without our package. It is six gigabytes.
    fn install(self) -> Result<PythonEnv> {
        let (version, own) = match self {
            Self::Current => {
                ("0.35.0", ["torch==2.14.0", "torchvision==0.29.2", "transformers==5.25.1"])
            }
            Self::Old => {
                ("0.23.0", ["torch==2.11.0", "torchvision==0.26.0", "transformers==5.5.3"])
            }
        };
        let ray = format!("ray=={}", ray_sys::SDK.pinned);
        let datasystem = format!("openyuanrong-datasystem=={}", yr_datasystem_sys::SDK.pinned);
        let for_tests =
            [&ray, &datasystem, "megatron-core==0.16.1", "pytest==9.2.0", "pytest-timeout==2.4.0"];
        let for_vllm = ["numba==0.65.0", "setuptools==78.1.1", "setuptools-scm", "setuptools-rust"];
        let pins = [&own[..], &for_tests, &for_vllm].concat();
        let name = format!("vllm-{version}");
        let environment = PythonEnv::install(&name, &pins, Wheels::Runnable, &tools::progress)?;
        let mut finish = Command::new(environment.program("python"));
        shell::run_yielding(finish.args(["dev/xtask/python/install_vllm.py", version]))?;
        Ok(environment)
    }
}

/// Prints the path of a Python that has vLLM and an optimized build of our package.
pub(crate) fn print_python(options: &Options) -> Result<()> {
    println!("{}", with_our_package(options.release)?.display());
    Ok(())
}

fn with_our_package(release: Release) -> Result<PathBuf> {
    let python = release.install()?.program("python");
    let install = ["-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", "."];
    shell::run(Command::new(&python).args(install))?;
    Ok(python)
}

/// Installs all that [`test`] needs but our own build.
pub(crate) fn install() -> Result<()> {
    Release::Current.install().and(Release::Old.install()).map(drop)
}

pub(crate) fn test(options: &TestOptions) -> Result<()> {
    let (staged, model) = (python::unoptimized()?, real_model::smol_lm()?);
    let pytest = |release: Release, path: &Path| -> Result<Command> {
        let mut pytest = python::in_environment(&release.install()?, &staged)?;
        pytest.args(["-m", "pytest", "-p", "no:cacheprovider", "--timeout", "900"]).arg(path);
        pytest.env("TESTS_BUILT", shell::target()?.join("debug")).env("TESTS_MODEL", &model);
        Ok(pytest)
    };
    // The others need what the old release lacks.
    let updates = Path::new(TESTS).join("test_updates.py");
    if !options.only.is_empty() {
        let mut some = match options.release {
            Release::Current => pytest(Release::Current, Path::new(TESTS))?,
            Release::Old => pytest(Release::Old, &updates)?,
        };
        some.args(&options.only);
        return shell::run(&mut isolated(some));
    }
    let mut jobs = Vec::new();
    for file in python::test_files(Path::new(TESTS))? {
        jobs.push(Job::new(file.display().to_string(), pytest(Release::Current, &file)?));
    }
    jobs.push(Job::new("updates of vLLM 0.23", pytest(Release::Old, &updates)?));
    // Its environment is the one that has a current torch.
    let mut on_npu = python::pytest_in(&Release::Current.install()?, "2.14.0", &staged)?;
    on_npu.arg("frontends/python/tests/test_torch_npu.py");
    jobs.push(Job::new("torch_npu 2.14", on_npu));
    jobs::run_all(jobs)
}

/// Times an update of a real model beside a gather and vLLM's `load_weights`.
pub(crate) fn compare() -> Result<()> {
    let mut bench = Command::new(with_our_package(Release::Current)?);
    bench.arg("dev/xtask/python/vllm_peers.py").arg(real_model::smol_lm()?);
    shell::run(&mut isolated(bench))
}
