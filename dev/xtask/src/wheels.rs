//! Builds the Python package's wheels, and uses one as a machine with no compiler would.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use sdk_loader::{PythonEnv, Wheels};

use crate::jobs::Job;
use crate::{aarch64, python, real_model, shell, tools};

/// The newest that the datasystem's own library needs.
const GLIBCXX: u32 = 26;

/// For this machine, and from x86_64 for aarch64 too.
pub(crate) fn run() -> Result<()> {
    let (folder, mut builds) = (shell::target()?.join("wheels"), vec![shell::cargo("")]);
    if env::consts::ARCH == "x86_64" {
        builds.push(aarch64::cargo("")?);
    }
    for like in builds {
        println!("{}", build(&like, "release", &folder)?.display());
    }
    Ok(())
}

/// Gives the new wheel. It is built in the folder and with the variables of the command `like`.
pub(crate) fn build(like: &Command, profile: &str, folder: &Path) -> Result<PathBuf> {
    let maturin =
        PythonEnv::install("maturin", &["maturin==1.17.3"], Wheels::Runnable, &tools::progress)?;
    let (mut build, fresh) = (Command::new(maturin.program("maturin")), tempfile::tempdir()?);
    build.args(["build", "--quiet", "--locked", "--compatibility", "manylinux_2_34"]);
    build.args(["--profile", profile, "--out"]).arg(fresh.path());
    build.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell::run_yielding(build.current_dir(like.get_current_dir().unwrap_or(shell::workspace())))?;
    let built = shell::files_in(fresh.path())?.pop_first().context("maturin made no wheel")?;
    let wheel = folder.join(built.file_name().unwrap_or_default());
    fs::create_dir_all(folder)?;
    fs::copy(built, &wheel)?;
    Ok(wheel)
}

/// Gives a command a home of its own, no program on its path but the system's, and no compiler.
pub(crate) fn on_bare_machine(mut command: Command, home: &Path) -> Result<Command> {
    fs::create_dir_all(home)?;
    command.env("HOME", home).env_remove("RAY_ASCEND_HOME").env_remove("XDG_CACHE_HOME");
    command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("CXX", "no-such-compiler");
    command.env_remove("RAY_ADDRESS").current_dir(home);
    Ok(command)
}

/// Follows "On an Ascend machine" in a virtual `environment` that has the package.
pub(crate) fn use_installed(environment: &Path) -> Result<()> {
    const SCRIPT: &str = r#"
        "$0/ray-ascend" doctor
        "$0/ray-ascend" selftest --simulate
        "$0/ray-ascend" bench sync --tp 3 "$1"
        "$0/python" -c "from importlib.metadata import entry_points
assert entry_points(group='vllm.general_plugins')['ray_ascend'].load()"
        # Only now does it get Ray and torch.
        echo "$2" >"$(echo "$0"/../lib/*/site-packages)/others.pth"
        "$0/python" -c "$3""#;
    let readme = fs::read_to_string("README.md")?;
    let mut examples = readme.split("```").filter_map(|block| block.strip_prefix("python\n"));
    let example = examples.find(|code| code.contains("ray.init")).context("no example")?;
    let others = python::environment()?.package("").context("there are no packages")?;
    let (mut bash, home) = (Command::new("bash"), environment.join("home"));
    bash.args(["-ec", SCRIPT]).arg(environment.join("bin")).arg(real_model::smol_lm()?);
    bash.arg(others).arg(example).env("RAY_USAGE_STATS_ENABLED", "0");
    Job::new(format!("the package in {}", environment.display()), on_bare_machine(bash, &home)?)
        .run()?;
    check_bridges(&home)
}

/// Fails unless the carried bridges were unpacked in this home, and suit an old C++ library.
pub(crate) fn check_bridges(home: &Path) -> Result<()> {
    let folders = shell::files_in(&home.join(".cache/ray-ascend/bridges"))?;
    ensure!(folders.len() == 2, "the bridges are {folders:?}");
    for folder in folders {
        let library =
            folder.join(format!("{}.so", folder.file_name().unwrap_or_default().display()));
        let listed = shell::output(Command::new("readelf").arg("--version-info").arg(&library))?;
        let minor = |word: &str| word.strip_prefix("GLIBCXX_3.4.")?.parse::<u32>().ok();
        let newest = listed.split_whitespace().filter_map(minor).max();
        ensure!(newest <= Some(GLIBCXX), "{} needs GLIBCXX {newest:?}", library.display());
    }
    Ok(())
}
